"""GPU architectures as users type them."""

import re

from tsubu_export.errors import BuildError


def parse_archs(text: str) -> list[str]:
    """From a list such as sm86,sm89."""
    archs = [arch.strip() for arch in text.strip().rstrip(",").split(",")]
    for arch in archs:
        if not re.fullmatch(r"sm\d{2,3}", arch):
            raise BuildError(f"{arch!r} is not a GPU architecture; write its compute capability, such as sm89")
    return list(dict.fromkeys(archs))
