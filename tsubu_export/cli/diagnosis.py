"""What this machine can run, and what stands in the way. Needs no torch."""

import platform
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from tsubu_runtime.backends import Support, backend_class, libraries
from tsubu_runtime.backends.cuda import REINSTALL
from tsubu_runtime.backends.device import Gpu, find_gpu
from tsubu_runtime.bundle.manifest import BACKENDS, BackendName
from tsubu_runtime.errors import BackendError

_SHOWN = re.compile(
    r"tsubu|torch|transformers|diffusers|polygraphy|openvino|cuda-bindings|onnxruntime.*|tensorrt.*"
    r"|nvidia-(cuda-runtime|cublas|cudnn)(-cu\d+)?"
)
# Other packages named onnxruntime-* are add-ons with folders of their own.
_RUNTIMES = re.compile(r"onnxruntime(-(gpu|directml|openvino|qnn|rocm|migraphx|training|webgpu))?")


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    system: str
    gpu: Gpu | None
    no_gpu: str | None
    """Why none was found."""
    backends: dict[BackendName, Support]
    unavailable: dict[BackendName, str]
    packages: dict[str, str]
    problems: list[Problem]


def diagnose() -> Diagnosis:
    gpu, no_gpu, backends, unavailable = None, None, {}, {}
    try:
        gpu = find_gpu()
    except BackendError as error:
        no_gpu = str(error)
    for name in BACKENDS:
        try:
            backends[name] = backend_class(name).detect()
        except BackendError as error:
            unavailable[name] = str(error)
    installed = libraries.packages()
    problems = list(clashes(installed))
    if not backends.keys() & {"tensorrt", "cuda"}:
        if gpu:
            remedy = f"For cuda: {unavailable['cuda']}. For tensorrt: {unavailable['tensorrt']}"
            problems.append(Problem(f"no back end can use the {gpu.name}", remedy))
        elif shutil.which("nvidia-smi"):
            problems.append(Problem("an NVIDIA driver is installed, but tsubu reaches no GPU", no_gpu or ""))
    if not backends:
        problems.append(Problem("no back end can run", "install tsubu's `cpu` extra, or `gpu` or `rtx` for a GPU"))
    shown = {name: installed[name] for name in sorted(installed) if _SHOWN.fullmatch(name)}
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return Diagnosis(system, gpu, no_gpu, backends, unavailable, shown, problems)


def clashes(installed: dict[str, str]) -> Iterator[Problem]:
    """Packages that pip installs side by side without complaint, and that break each other."""

    def matching(pattern: str | re.Pattern[str]) -> list[str]:
        return sorted(name for name in installed if re.fullmatch(pattern, name))

    def overwriting(names: list[str], then: str) -> Iterator[Problem]:
        if len(names) > 1:
            cause = f"{' and '.join(names)} overwrite each other's files"
            yield Problem(cause, f"run `pip uninstall -y {' '.join(names)}`, then {then}")

    yield from overwriting(matching(_RUNTIMES), "install tsubu's `gpu` extra or its `cpu` extra, not both")
    yield from overwriting(matching(r"nvidia-cudnn-cu\d+"), "install tsubu's `gpu` extra and a torch for the same CUDA")
    for library in ("tensorrt", "tensorrt-rtx"):
        yield from overwriting(matching(rf"{library}-cu\d+-libs"), f"reinstall {library} for one CUDA version")
    if "onnxruntime-gpu" in installed and len(matching(_RUNTIMES)) == 1:
        try:
            major = (libraries.onnxruntime("gpu").cuda_version or "").split(".")[0]
        except BackendError as error:
            yield Problem(str(error), REINSTALL)
            return
        cudnn = matching(r"nvidia-cudnn-cu\d+")
        if not major:
            yield Problem("onnxruntime-gpu's files were replaced by the CPU package's", REINSTALL)
        elif cudnn and f"nvidia-cudnn-cu{major}" not in cudnn:
            yield Problem(
                f"onnxruntime-gpu is built for CUDA {major}, but its cuDNN is {cudnn[0]}",
                f"run `pip uninstall -y {cudnn[0]}`, then install tsubu's `gpu` extra and a torch for CUDA {major}",
            )
