"""What can happen to a file that is in use."""

from pathlib import Path

import numpy as np

HARMS = {
    "cut": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: np.memmap(path, np.uint8, "r+").fill(60),
    "deleted": Path.unlink,
}
