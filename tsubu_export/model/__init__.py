"""The tsubuDiT network in plain PyTorch. Its parameter names are the roles that a release fills."""
