"""A fork copies the libraries' state, but not their threads. Whatever waits for those in the child waits for ever."""

import ctypes
import os
import sys
import weakref

from tsubu_runtime.errors import BackendError

REMEDY = 'open each Pipeline in the process that uses it: no `gunicorn --preload`, and "spawn" for multiprocessing'

_engines: weakref.WeakSet[object] = weakref.WeakSet()
_started_in: dict[str, int] = {}


def never_free_in_a_child(engines: object) -> None:
    _engines.add(engines)


def note_start(library: str) -> None:
    """For a library with threads of its own, which outlive all that it has loaded."""
    _started_in[library] = os.getpid()


def require_own(library: str) -> None:
    if _started_in.get(library, os.getpid()) != os.getpid():
        raise BackendError(f"{library} was started before this process forked, and can't run in it; {REMEDY}")


def _let_the_child_exit() -> None:
    for engines in _engines:  # a reference that even the interpreter's shutdown doesn't drop
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engines))
    if _started_in:  # after Python's own shutdown, leave before the libraries' destructors join their threads
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_let_the_child_exit)
