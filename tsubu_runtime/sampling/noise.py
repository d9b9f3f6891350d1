"""`torch.randn` under a CUDA generator, without torch or a GPU, so that a seed gives the card's picture anywhere."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tsubu_runtime.bundle.manifest import Manifest

_FACTORS = np.array([[0xCD9E8D57], [0xD2511F53]], np.uint64)
_KEY_STEP = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)


def randn(seed: int, shape: tuple[int, ...], through: type = np.float64) -> np.ndarray:
    """Element i is the first Box-Muller output of Philox4x32-10 on subsequence i.

    Through double precision, the logarithm and the sine are rounded alike in every host and on every processor.
    """
    c0, c1 = _philox(seed, math.prod(shape))
    unit, turn = np.float32(2.0**-32), np.float32(2 * math.pi * 2.0**-32)
    logarithm = np.log(c0.astype(np.float32) * unit + unit / 2, dtype=through).astype(np.float32)
    sine = np.sin(c1.astype(np.float32) * turn + turn / 2, dtype=through).astype(np.float32)
    return (np.sqrt(-2 * logarithm) * sine).reshape(shape)


def _philox(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first two of each subsequence's four words. It works in place, as a GPU waits for it."""
    even, odd = np.zeros((2, 2, count), np.uint32)  # words 0 and 2, and words 1 and 3
    even[1] = np.arange(count)
    key, products = np.array([[seed % 2**32], [seed >> 32]], np.uint32), np.empty((2, count), "<u8")
    low, high = np.moveaxis(products[..., None].view("<u4"), -1, 0)
    for _ in range(10):
        np.multiply(even[::-1], _FACTORS, out=products)
        np.bitwise_xor(high, odd, out=even)
        even ^= key
        odd[:] = low
        key += _KEY_STEP
    return even[0], odd[0]


def generator(manifest: Manifest) -> Callable[[int, tuple[int, ...]], np.ndarray]:
    """Format 1 keeps the last bits that NumPy's FP32 functions gave it, since BF16 magnifies any change."""
    return partial(randn, through=np.float32) if manifest.format == 1 else randn
