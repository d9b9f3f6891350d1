"""`torch.randn` under a CUDA generator, without torch or a GPU, so that a seed gives the card's picture anywhere."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tsubu_runtime.bundle.manifest import Manifest

_LOW = 0xFFFFFFFF


def randn(seed: int, shape: tuple[int, ...], through: type = np.float64) -> np.ndarray:
    """Element i is the first Box-Muller output of Philox4x32-10 on subsequence i.

    Through double precision, the logarithm and the sine are rounded alike in every host and on every processor.
    """
    c2: np.ndarray = np.arange(math.prod(shape), dtype=np.uint64)
    c0 = c1 = c3 = np.zeros_like(c2)
    k0, k1 = seed & _LOW, seed >> 32
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & _LOW, (first >> 32) ^ c3 ^ k1, first & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    unit, turn = np.float32(2.0**-32), np.float32(2 * math.pi * 2.0**-32)
    logarithm = np.log(c0.astype(np.float32) * unit + unit / 2, dtype=through).astype(np.float32)
    sine = np.sin(c1.astype(np.float32) * turn + turn / 2, dtype=through).astype(np.float32)
    return (np.sqrt(-2 * logarithm) * sine).reshape(shape)


def generator(manifest: Manifest) -> Callable[[int, tuple[int, ...]], np.ndarray]:
    """Format 1 keeps the last bits that NumPy's FP32 functions gave it, since BF16 magnifies any change."""
    return partial(randn, through=np.float32) if manifest.format == 1 else randn
