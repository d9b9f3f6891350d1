"""Makes sure that each row with a `name` can have the file of that name."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from tsubu_runtime.cli.jobs.order import Order
from tsubu_runtime.cli.jobs.rows import Row
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.errors import RequestError


class Names:
    """It keeps eight bytes for each name, and reads the rows again if any of those clash."""

    def __init__(self, order: Order) -> None:
        self._order, self._hashes = order, array("q")

    def add(self, names: Iterable[str | None]) -> None:
        self._hashes.extend(map(hash, map(_folded, filter(None, names))))

    def require_distinct(self) -> None:
        hashes, seen = np.sort(self._hashes), dict[str, Row]()
        for name, row in self._rows(hashes[1:][hashes[1:] == hashes[:-1]]):
            if (first := seen.setdefault(name, row)) is not row:
                assert self._order.file
                raise RequestError(
                    f"{self._order.place(row)}the name {row.name!r} is also that of "
                    f"{self._order.file.unit} {first.number}; give each its own, whatever their letter case"
                )

    def require_folder(self, destination: Destination) -> None:
        if self._hashes and destination.file:
            raise RequestError(f"the rows name their files, so -o must be a folder, not {destination.file}")

    def require_free(self, destination: Destination) -> None:
        if not self._hashes:
            return
        ending = r"-\d+\.png" if self._order.copies > 1 else r"\.png"
        files = (re.fullmatch(f"(.*){ending}", name) for name in destination.pictures())
        taken = {_folded(file[1]): file[0] for file in files if file}
        for name, row in self._rows(np.intersect1d(self._hashes, array("q", map(hash, taken)))):
            if name in taken:
                raise RequestError(
                    f"{self._order.place(row)}{destination.folder / taken[name]} is there already; "
                    "add --resume to finish the run that made it, or choose another folder with -o"
                )

    def _rows(self, hashes: np.ndarray) -> Iterator[tuple[str, Row]]:
        wanted = set(hashes.tolist())
        for row in self._order.rows() if wanted else ():
            if row.name and hash(name := _folded(row.name)) in wanted:
                yield name, row


def _folded(name: str) -> str:
    """Some file systems see no difference beyond this, and a data set gets copied to them."""
    return unicodedata.normalize("NFC", name).lower()
