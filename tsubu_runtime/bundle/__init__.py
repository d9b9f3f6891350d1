"""A bundle on disk: its manifest, its checked files and its tokenizer."""
