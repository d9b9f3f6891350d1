"""Chooses the back end that runs a bundle."""

import logging

from tsubu_runtime.backends import Backend, backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.manifest import BACKENDS, Target
from tsubu_runtime.bundle.remedies import build_here
from tsubu_runtime.errors import BackendError, RequestError
from tsubu_runtime.process.failures import reporting
from tsubu_runtime.sampling import probes

logger = logging.getLogger("tsubu")


def find_target(bundle: Bundle, name: str) -> Target:
    """The back end's first target that this machine can run."""
    if name not in BACKENDS:
        raise RequestError(f"there is no back end {name!r}; choose from auto, {', '.join(BACKENDS)}", "backend")
    support = backend_class(name).detect()
    built = [target for target in bundle.manifest.targets if target.backend == name]
    for target in built:
        if support.runs(target):
            return target
    if toolchains := [f"{t.engine.library} {t.engine.version} on {t.engine.gpu_arch}" for t in built if t.engine]:
        raise BackendError(
            f"the engines are for {', '.join(dict.fromkeys(toolchains))}, and this machine has {support.library} on "
            f"{support.gpu_arch} ({support.device}). {build_here(bundle.folder, bundle.manifest, name)}"
        )
    lacking = f"no {' or '.join(support.precisions)} files" if built else "no files"
    raise BackendError(f"{bundle.folder} has {lacking} for {name}. {build_here(bundle.folder, bundle.manifest, name)}")


def backends_of(bundle: Bundle) -> list[str]:
    """Fastest first."""
    return list(dict.fromkeys(target.backend for target in bundle.manifest.targets))


def choose_backend(bundle: Bundle, name: str, threads: int | None = None) -> Backend:
    """A back end that is named runs or fails. `auto` takes the fastest that works, and warns of each that it skips."""
    if name != "auto":
        return _open(bundle, name, threads)
    failures: list[str] = []
    kind = BackendError
    for candidate in backends_of(bundle):
        try:
            backend = _open(bundle, candidate, threads)
        except BackendError as error:
            failures.append(f"{candidate}: {error}")
            kind = type(error)
            continue
        for failure in failures:
            logger.warning("using %s, not %s", backend.name, failure)
        logger.info("running on %s", backend.fingerprint)
        return backend
    raise kind(f"no back end can run {bundle.folder}. {' | '.join(failures)}")


def _open(bundle: Bundle, name: str, threads: int | None) -> Backend:
    with reporting(f"the {name} back end", "start"):
        target = find_target(bundle, name)
        backend = backend_class(target.backend)(bundle, target, threads)
        try:
            probes.check_once(bundle, target, backend)
        except BaseException:
            backend.close()
            raise
    return backend
