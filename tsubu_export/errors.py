"""Failures of the export side."""

from tsubu_runtime.errors import TsubuError


class ReleaseError(TsubuError):
    """A release can't be found, fails its hashes, or can't be read in exactly one way."""


class BuildError(TsubuError):
    """A bundle can't be built or published as asked."""


class VerificationError(TsubuError):
    """A built stage disagrees with the PyTorch reference."""
