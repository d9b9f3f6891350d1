"""Proof that the files of a bundle compute what FP32 PyTorch does."""
