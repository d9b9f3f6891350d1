"""Chooses the back end that runs a bundle."""

import logging

from tsubu_runtime import probes
from tsubu_runtime.backends import Backend, backend_class
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import BackendError, RequestError
from tsubu_runtime.manifest import BACKENDS, Target

logger = logging.getLogger("tsubu")


def find_target(bundle: Bundle, name: str) -> Target:
    """The back end's first target at a precision that this machine has."""
    if name not in BACKENDS:
        raise RequestError(f"there is no back end {name!r}; choose from auto, {', '.join(BACKENDS)}")
    support = backend_class(name).detect()
    built = [target for target in bundle.manifest.targets if target.backend == name]
    for target in built:
        if target.precision in support.precisions or target.engine:  # an engine explains its own mismatch
            return target
    lacking = f"no {' or '.join(support.precisions)} files" if built else "no files"
    raise BackendError(f"{bundle.folder} has {lacking} for {name}; run `tsubu-export build --backend {name}` here")


def backends_of(bundle: Bundle) -> list[str]:
    """Fastest first."""
    return list(dict.fromkeys(target.backend for target in bundle.manifest.targets))


def choose_backend(bundle: Bundle, name: str) -> Backend:
    """A back end that is named runs or fails. `auto` takes the fastest that works, and warns of each that it skips."""
    if name != "auto":
        return _open(bundle, find_target(bundle, name))
    failures: list[str] = []
    for candidate in backends_of(bundle):
        try:
            backend = _open(bundle, find_target(bundle, candidate))
        except BackendError as error:
            failures.append(f"{candidate}: {error}")
            continue
        for failure in failures:
            logger.warning("using %s, not %s", backend.name, failure)
        logger.info("running on %s", backend.fingerprint)
        return backend
    raise BackendError(f"no back end can run {bundle.folder}. {' | '.join(failures)}")


def _open(bundle: Bundle, target: Target) -> Backend:
    backend = backend_class(target.backend)(bundle, target)
    try:
        probes.check_once(bundle, target, backend)
    except BaseException:
        backend.close()
        raise
    return backend
