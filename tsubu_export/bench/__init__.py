"""Prompt to pixels, timed beside two PyTorch peers in one run."""
