"""Turns whatever a library raises into tsubu's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tsubu_runtime.errors import BackendError, OutOfMemory, TsubuError

_MORE_MEMORY = "free some, or raise this process's limit"

# Their exceptions share no narrower base than `Exception`, and tell of memory only in words. A thread needs a stack,
# and the last two are how oneDNN tells of a kernel that it had no memory to make.
_NO_MEMORY = re.compile(
    r"bad_alloc|(failed to|cannot|can't) alloc|out of memory|failed to (map segment|read external data)"
    r"|can't start new thread|pthread_create|resource temporarily unavailable"
    r"|future_error: broken promise|could not create a primitive(?! desc)",
    re.IGNORECASE,
)


def lacks_memory(error: BaseException | None) -> bool:
    """Also when a library has wrapped the failure in one of its own."""
    if error is None:
        return False
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error))) or lacks_memory(error.__cause__)


def too_little_memory() -> OutOfMemory:
    return OutOfMemory(f"there is too little memory; {_MORE_MEMORY}")


@contextmanager
def reporting(library: str, doing: str, remedy: str = "`tsubu-export doctor` checks the install") -> Iterator[None]:
    try:
        yield
    except TsubuError:
        raise
    except Exception as error:
        if lacks_memory(error):
            raise OutOfMemory(f"{library} has too little memory to {doing}; {_MORE_MEMORY}") from error
        said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise BackendError(f"{library} can't {doing}: {said}. {remedy}") from error


@contextmanager
def reporting_memory() -> Iterator[None]:
    """For tsubu's own work, in which a caller's code may run and raise as it likes."""
    try:
        yield
    except MemoryError as error:
        raise too_little_memory() from error


@contextmanager
def suggesting_fewer(pictures: int) -> Iterator[None]:
    """Adds the remedy that only a call for several pictures has."""
    try:
        yield
    except OutOfMemory as error:
        if pictures > 1 and str(error).endswith(_MORE_MEMORY):
            error.args = (f"{error}, or make fewer pictures at once",)
        raise
