"""Lets trained weights prove how they are read: only the right reading denoises."""
