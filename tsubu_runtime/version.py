"""The version, apart from the package's front, which imports every layer."""

__version__ = "0.1.0"
