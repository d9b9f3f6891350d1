"""Bundles side by side, on the same prompts and seeds. It needs nothing of the `export` extra."""
