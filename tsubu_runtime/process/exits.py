"""A command's last moments. Taking loaded engines apart takes half a second, and the system frees them anyway."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

_kept: ContextVar[ExitStack | None] = ContextVar("kept", default=None)


@contextmanager
def abrupt_exit() -> Iterator[None]:
    """Within it, a `sys.exit` that reports success ends the process at once: nothing is freed, and no handler runs."""
    with ExitStack() as kept:
        before = _kept.set(kept)
        kept.callback(_kept.reset, before)
        try:
            yield
        except SystemExit as end:
            if end.code:
                raise
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)


def closed_unless_exiting[Resource](resource: AbstractContextManager[Resource]) -> AbstractContextManager[Resource]:
    """For what holds only memory. Within `abrupt_exit`, only a failure closes it."""
    kept = _kept.get()
    return resource if kept is None else nullcontext(kept.enter_context(resource))
