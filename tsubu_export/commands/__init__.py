"""The subcommands of `tsubu-export`. They import PyTorch only once they run."""
