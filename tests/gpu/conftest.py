"""Tests that take `gpu` run on the fake GPU everywhere, and on a real card where there is one."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.gpu import fake_gpu
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_runtime import BackendError, Pipeline
from tsubu_runtime.backends import backend_class, cuda, device, libraries
from tsubu_runtime.bundle.folder import Bundle


@dataclass(frozen=True)
class Setup:
    backend: str
    folder: Path
    driver: fake_gpu.Driver | None = None
    library: object = None

    def open(self):
        return Pipeline(self.folder, self.backend)


@contextmanager
def faking(backend, folder=None):
    driver = fake_gpu.Driver()
    onnxruntime = fake_gpu.OnnxRuntime(driver)
    library = fake_gpu.TensorRt(driver, Bundle(folder)) if backend == "tensorrt" else onnxruntime
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "cuda_driver", lambda: driver)
        patch.setattr(libraries, "onnxruntime", lambda extra="cpu": onnxruntime)
        patch.setattr(device, "_primary_context", device._primary_context.__wrapped__)
        patch.setattr(cuda, "CDLL", onnxruntime.load_library)
        if backend == "tensorrt":
            patch.setattr(libraries, "tensorrt", lambda: library)
        yield Setup(backend, folder, driver, library)


@pytest.fixture(scope="session")
def rtx():
    try:
        name = libraries.tensorrt().__name__
    except BackendError as error:
        pytest.skip(str(error))
    if name != "tensorrt_rtx":
        pytest.skip("this process uses TensorRT, so it can't load TensorRT-RTX")


@pytest.fixture(scope="session")
def options(tiny_release, tmp_path_factory):
    return lambda **changes: replace(BuildOptions(tiny_release, tmp_path_factory.mktemp("gpu"), max_batch=3), **changes)


@pytest.fixture(scope="session")
def rtx_bundle(rtx, options):
    """Real FP32 engines, built as if for another machine."""
    chosen = options(backend="tensorrt", precision="fp32", gpu_arch="sm89")
    with faking("cuda") as fake:
        fake.driver.arch = None
        build(chosen)
    return chosen.out


@pytest.fixture(scope="session")
def cuda_bundle(options):
    chosen = options(backend="cuda", precision="fp32")
    with faking("cuda"):
        build(chosen)
    return chosen.out


@pytest.fixture
def fake_cuda(cuda_bundle):
    with faking("cuda", cuda_bundle) as setup:
        yield setup


@pytest.fixture
def fake_tensorrt(rtx_bundle):
    with faking("tensorrt", rtx_bundle) as setup:
        yield setup


@pytest.fixture(params=["fake_tensorrt", "fake_cuda"])
def fake(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def real(options):
    """Builds for this machine's card, once for each back end and precision."""
    built = {}

    def setup(backend, precision):
        try:
            offered = backend_class(backend).detect().precisions
        except BackendError as error:
            pytest.skip(f"needs a GPU for {backend}: {error}")
        if precision not in offered:
            pytest.skip(f"this GPU has no {precision}")
        if (backend, precision) not in built:
            chosen = options(backend=backend, precision=precision)
            build(chosen)
            built[backend, precision] = Setup(backend, chosen.out)
        return built[backend, precision]

    return setup


_REAL = [f"{backend}-{precision}" for backend in ("tensorrt", "cuda") for precision in ("bf16", "fp16", "fp32")]


@pytest.fixture
def graphs_on(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "without a CUDA graph" in record.getMessage()]


@pytest.fixture(params=_REAL)
def card(request, real, graphs_on):
    return real(*request.param.split("-"))


@pytest.fixture(params=["fake_tensorrt", "fake_cuda", *_REAL])
def gpu(request, real, graphs_on):
    return real(*request.param.split("-")) if request.param in _REAL else request.getfixturevalue(request.param)
