"""Checks a back end against the PyTorch results stored in its bundle."""

import contextlib
import hashlib

import numpy as np
import platformdirs

from tsubu_runtime.backends import Backend
from tsubu_runtime.bundle import Bundle
from tsubu_runtime.errors import BackendError
from tsubu_runtime.manifest import Target


def distance(result: np.ndarray, reference: np.ndarray) -> float:
    """Relative L2 distance of the worst item on the first axis, so that a batch can't hide one wrong item."""
    if result.shape != reference.shape or not np.isfinite(result).all():
        return float("inf")
    wanted = reference.reshape(len(reference), -1).astype(np.float64)
    error = np.linalg.norm(result.reshape(wanted.shape) - wanted, axis=1)
    return float((error / np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)).max())


def check_once(bundle: Bundle, target: Target, backend: Backend) -> None:
    """Runs the probes, unless the build or an earlier load has passed them in the same setting."""
    if backend.fingerprint in target.verified_on:
        return
    setting = backend.fingerprint + bundle.manifest.model_dump_json()
    receipt = platformdirs.user_cache_path("tsubu") / "verified" / hashlib.sha256(setting.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if receipt.exists():
            return
    for probe in bundle.manifest.probes:
        results = backend.run(probe.stage, bundle.tables(probe.inputs))
        for name, limit in probe.limits[backend.precision].items():
            if (found := distance(results[name], bundle.table(probe.outputs[name]))) > limit:
                raise BackendError(
                    f"the {probe.stage} stage is wrong on {backend.fingerprint}: its {name} ({probe.label}) is "
                    f"{found:.1e} from PyTorch's, past the limit of {limit:.1e}. Run `tsubu-export build` on this "
                    "machine, or choose another back end"
                )
    with contextlib.suppress(OSError):  # with no writable cache, the next load checks again
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
