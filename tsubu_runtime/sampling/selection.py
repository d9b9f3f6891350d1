"""Chooses the back end that runs a bundle."""

import logging

from tsubu_runtime.backends import Backend, backend_class
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.hub import NotCached
from tsubu_runtime.bundle.manifest import BACKENDS, Target
from tsubu_runtime.bundle.remedies import add_here, build_here
from tsubu_runtime.errors import BackendError, RequestError, TsubuError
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
    engines = [target.engine for target in built if target.engine]
    # A build replaces the back end's graphs, or the engines that its library made for its architecture.
    rivals = [e for e in engines if (e.library, e.gpu_arch) == (support.library.rpartition(" ")[0], support.gpu_arch)]
    remedy = (build_here if rivals or (built and not engines) else add_here)(bundle.folder, bundle.manifest, name)
    if engines:
        toolchains = dict.fromkeys(f"{engine.library} {engine.version} on {engine.gpu_arch}" for engine in engines)
        raise BackendError(
            f"the engines are for {', '.join(toolchains)}, "
            f"and this machine has {support.library} on {support.gpu_arch} ({support.device}). {remedy}"
        )
    lacking = f"no {' or '.join(support.precisions)} files" if built else "no files"
    raise BackendError(f"{bundle.name} has {lacking} for {name}. {remedy}")


def backends_of(bundle: Bundle) -> list[str]:
    """Fastest first."""
    return list(dict.fromkeys(target.backend for target in bundle.manifest.targets))


def choose_backend(bundle: Bundle, name: str, threads: int | None = None) -> Backend:
    """A back end that is named runs or fails. `auto` takes the fastest that works, and warns of each that it skips."""
    if name != "auto":
        return _open(bundle, name, threads)
    failures: list[str] = []
    kind: type[TsubuError] = BackendError
    for candidate in backends_of(bundle):
        try:
            backend = _open(bundle, candidate, threads)
        except (BackendError, NotCached) as error:
            failures.append(f"{candidate}: {error}")
            kind = type(error)
            continue
        for failure in failures:
            logger.warning("using %s, not %s", backend.name, failure)
        logger.info("running on %s", backend.fingerprint)
        return backend
    raise kind(f"no back end can run {bundle.name}. {' | '.join(failures)}")


def _open(bundle: Bundle, name: str, threads: int | None) -> Backend:
    with reporting(f"the {name} back end", "start"):
        target = find_target(bundle, name)
        bundle.prepare(target)
        backend = backend_class(target.backend)(bundle, target, threads)
        try:
            probes.check_once(backend)
            backend.vet = probes.check_once
        except BaseException:
            backend.close()
            raise
    return backend
