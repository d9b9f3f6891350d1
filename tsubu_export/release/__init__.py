"""From the place where a release is kept to its loaded PyTorch models."""

from tsubu_export.release.options import ReleaseOptions
from tsubu_export.release.release import Release, open_release

__all__ = ["Release", "ReleaseOptions", "open_release"]
