"""Turns whatever a library raises into tsubu's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tsubu_runtime.errors import BackendError, OutOfMemory, TsubuError
from tsubu_runtime.remedies import MORE_MEMORY

# Their exceptions share no narrower base than `Exception`, and tell of memory only in words. A thread needs a stack.
_NO_MEMORY = re.compile(
    r"bad_alloc|(failed to|cannot|can't) alloc|out of memory|failed to (map segment|read external data)"
    r"|can't start new thread|pthread_create|resource temporarily unavailable",
    re.IGNORECASE,
)


@contextmanager
def reporting(library: str, doing: str, remedy: str = "`tsubu-export doctor` checks the install") -> Iterator[None]:
    try:
        yield
    except TsubuError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise OutOfMemory(f"{library} has too little memory to {doing}; {MORE_MEMORY}") from error
        said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise BackendError(f"{library} can't {doing}: {said}. {remedy}") from error


@contextmanager
def reporting_memory() -> Iterator[None]:
    """For tsubu's own work, in which a caller's code may run and raise as it likes."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory(f"there is too little memory; {MORE_MEMORY}") from error
