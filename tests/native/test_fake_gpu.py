"""The GPU loop and the TensorRT back end, over the stand-ins in fake_gpu/. No GPU code runs here."""

import pytest

from tests.native.support import Driver, assert_within_one_level, pixels
from tsubu_runtime.errors import BackendError, Cancelled

FINGERPRINT = "TensorRT 11.1.0.7, fp32, Fake GPU"
FOX = {"prompt": "a red fox", "seed": 7, "num_inference_steps": 4}
OTHERS = [
    {"prompt": "snow", "seed": 8, "guidance_scale": 2.0},
    {"num_inference_steps": 9, "sampler": "multistep"},
    {"num_images_per_prompt": 5, "negative_prompt": "rain " * 40},
    {"width": 160, "height": 96},
    {"width": 96, "height": 160},
]


@pytest.fixture
def target(copy):
    stages = {
        stage: [copy.write(f"{stage}.engine", bytes(copy.folder / files[0]))]
        for stage, files in copy.cpu["stages"].items()
    }
    engine = {"library": "TensorRT", "version": "11.1.0.7", "gpu_arch": "sm89"}
    entry = {"backend": "tensorrt", "precision": "fp32", "stages": stages, "engine": engine}
    entry["verified_on"] = [FINGERPRINT]
    copy.manifest["targets"].insert(0, entry)
    return entry


@pytest.mark.parametrize("env", [{}, {"FAKE_GPU_SPOILS_GRAPHS": "1"}], ids=["graphs", "no graphs"])
def test_no_call_sees_an_earlier_calls_data(copy, target, python, env):
    with Driver("sanitized", **env) as driver:
        assert driver.open(copy.save(), "auto")["fingerprint"] == [FINGERPRINT.encode()]
        first = driver.generate(**FOX, callback="watch")
        assert first["progress"] == [b"1/4", b"2/4", b"3/4", b"4/4"]
        assert_within_one_level(pixels(first), python(**FOX).images)
        for other in OTHERS:
            assert_within_one_level(pixels(driver.generate(**FOX | other)), python(**FOX | other).images)
            with pytest.raises(Cancelled):
                driver.generate(**FOX | other | {"num_inference_steps": 6}, callback="cancel")
            assert driver.generate(**FOX)["pixels"] == first["pixels"]


def test_a_known_shape_only_replays_its_graph(copy, target, tmp_path):
    log = tmp_path / "log"
    with Driver("sanitized", FAKE_GPU_LOG=str(log)) as driver:
        driver.open(copy.save(), "tensorrt")
        driver.generate(**FOX)
        driver.generate(**FOX)
        log.unlink()
        driver.generate(**FOX | {"prompt": "snow"})
    calls = log.read_text().split()
    assert not {"allocate", "record"} & {*calls}
    assert calls.count("launch") == 6
    assert "launch " * 6 in " ".join(calls)


def test_a_graph_that_calls_back_is_not_replayed(copy, target, python, tmp_path):
    with Driver("sanitized", FAKE_GPU_LOG=str(tmp_path / "log"), FAKE_GPU_CALLS_BACK="1") as driver:
        driver.open(copy.save(), "tensorrt")
        assert_within_one_level(pixels(driver.generate(**FOX)), python(**FOX).images)
    assert "launch" not in (tmp_path / "log").read_text()


def test_more_shapes_than_the_cache_holds(copy, target):
    with Driver("sanitized") as driver:
        driver.open(copy.save(), "tensorrt")
        first = driver.generate(**FOX)["pixels"]
        for words in range(4, 96, 16):
            for count in (1, 2, 3):
                driver.generate(prompt=" ".join("a" * words), num_images_per_prompt=count, num_inference_steps=2)
        assert driver.generate(**FOX)["pixels"] == first


def test_engines_for_another_setting_are_refused(copy, target):
    clean = dict(target["engine"])
    with Driver("sanitized") as driver:
        for key, value in {"library": "TensorRT-RTX", "version": "11.1.01", "gpu_arch": "sm86"}.items():
            target["engine"] = clean | {key: value}
            with pytest.raises(BackendError, match=f"{value}.* this program has TensorRT 11.1.0.7 on sm89.*Rebuild"):
                driver.open(copy.save(), "tensorrt")
        reply = driver.open(copy.folder, "auto")
        assert reply["backend"] == [b"cpu"]
        assert reply["skipped"][0].startswith(b"tensorrt: the engines are for")

        target["engine"] = clean
        with pytest.raises(BackendError, match="there is no GPU 1"):
            driver.open(copy.save(), "tensorrt", gpu=1)
        copy.write("decoder.engine", b"something else")
        with pytest.raises(BackendError, match="can't load the decoder engine: this is not an engine"):
            driver.open(copy.save(), "tensorrt")


def test_engines_are_probed_once_in_each_setting(copy, target, tmp_path):
    log, target["verified_on"] = tmp_path / "log", ["TensorRT 11.1.0.7, fp32, Another GPU"]
    with Driver("sanitized", FAKE_GPU_LOG=str(log)) as driver:
        driver.open(copy.save(), "tensorrt")
        assert "launch" in log.read_text()
        log.unlink()
        driver.open(copy.folder, "tensorrt")
        assert not log.exists()

        probe = next(probe for probe in copy.manifest["probes"] if probe["stage"] == "step")
        probe["outputs"]["velocity"] = probe["inputs"]["state"]
        with pytest.raises(BackendError, match=r"the step stage is wrong on TensorRT 11\.1"):
            driver.open(copy.save(), "tensorrt")


def test_cuda_does_not_fall_back_to_the_cpu(copy):
    copy.manifest["targets"].insert(0, copy.cpu | {"backend": "cuda"})
    with Driver("sanitized") as driver, pytest.raises(BackendError, match="is the CPU's"):
        driver.open(copy.save(), "cuda")
