"""Ctrl-C while a library loads, or calls back into Python."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

INTERRUPTED = 130
"""A command's exit status."""


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Holds Ctrl-C back until the block ends, and sets the event meanwhile so that the block can end early.

    Otherwise Python raises `KeyboardInterrupt` in the library's next callback, and the library drops it.
    """
    pressed = threading.Event()
    if not _interruptible():
        yield pressed  # nothing would be raised here
        return
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """For a command's imports. Nothing needs saving yet, and a library would garble or drop a `KeyboardInterrupt`."""
    if not _interruptible():
        yield
        return
    before = signal.signal(signal.SIGINT, _leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _leave(*_: object) -> NoReturn:
    try:
        os.write(2, b"interrupted\n")
    finally:
        os._exit(INTERRUPTED)


def _interruptible() -> bool:
    return threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT))
