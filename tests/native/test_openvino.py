"""The OpenVINO back end, with conda-forge's library and with the Python package's."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tests.futures import LATE, grow
from tests.harms import HARMS
from tests.native.support import (
    MASK,
    PHOTO,
    PREFIX,
    PYTHONS_OPENVINO,
    ROOT,
    Driver,
    assert_within_one_level,
    offer_pythons_openvino,
    pixels,
)
from tsubu_runtime import BundleError, OutOfMemory, Pipeline
from tsubu_runtime.process.cache import LEAST_BYTES
from tsubu_runtime.process.cores import allowed_cores

HERE = Path(__file__).parent
FOX = {"prompt": "a red fox", "seed": 7, "num_inference_steps": 3}
# Python rounds the noise of format 1 in another way.
LATENTS = {"latents": np.random.default_rng(0).normal(size=(2, 32, 8, 8))}
CASES = [
    {"negative_prompt": "snow and rain in the morning " * 4},
    {"prompt": "", "negative_prompt": "snow"},
    {"guidance_scale": 1.0},
    {"tolerance": 0.02, "num_inference_steps": 12},
    {"width": 160, "height": 96},
    {"image": PHOTO, "mask_image": MASK, "strength": 0.7},
]


@pytest.fixture(scope="module")
def installed(tiny_bundle):
    """The fingerprint of conda-forge's library, which has passed the first-load check, and its picture."""
    with Driver("release") as driver:
        reply = driver.open(tiny_bundle, "auto")
        assert reply["backend"] == [b"openvino"]
        return reply["fingerprint"][0].decode(), driver.generate(**FOX)["pixels"]


@pytest.fixture
def target(copy, installed):
    entry = next(target for target in copy.manifest["targets"] if target["backend"] == "openvino")
    entry["verified_on"].append(installed[0])
    return entry


@pytest.fixture(scope="module")
def spy_folder(tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("spy"), (PREFIX / "lib/libopenvino_c.so").resolve()
    options = ["-shared", "-fPIC", f"-I{PYTHONS_OPENVINO / 'include'}", f'-DREAL_LIBRARY="{real}"']
    linking = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}", "-o", folder / "libopenvino_c.so"]
    subprocess.run(["cc", *options, HERE / "openvino_spy.c", *linking], check=True)
    return folder


@pytest.fixture
def spied(spy_folder, tmp_path):
    files = {"OPENVINO_SPY_LOG": "log", "OPENVINO_SPY_FAIL": "fail", "XDG_CACHE_HOME": "cache"}
    with Driver("release", LD_LIBRARY_PATH=spy_folder, **{k: tmp_path / v for k, v in files.items()}) as driver:
        yield driver


def make_large(copy, target):
    """Pads the weights and the embeddings to the size from which work on them is cached."""
    weights = [target["stages"][stage]["files"][1] for stage in ("encoder", "conditioner", "step", "decoder")]
    for name in (*weights, copy.manifest["embeddings"]["file"]):
        copy.write(name, (copy.folder / name).read_bytes().ljust(LEAST_BYTES, b"\0"))


def test_our_declarations_agree_with_openvinos_headers():
    folders = [f"-I{ROOT / 'cpp/src'}", f"-I{PYTHONS_OPENVINO / 'include'}"]
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *folders, HERE / "openvino_api.cpp"], check=True)


def test_bytes_equal_pythons_on_the_same_library(tiny_bundle, copy, format_1, tmp_path):
    grow(copy.save())
    with Driver("release", LD_LIBRARY_PATH=offer_pythons_openvino(tmp_path)) as driver:
        for bundle, cases in ((tiny_bundle, CASES), (copy.folder, [LATE]), (format_1[0], [CASES[0] | LATENTS])):
            driver.open(bundle, "openvino", threads=0)
            with Pipeline(bundle, "openvino") as pipe:
                for case in cases:
                    call = FOX | case | {"num_images_per_prompt": 2}
                    reply, wanted = driver.generate(**call), pipe(**call)
                    assert np.array_equal(pixels(reply), np.stack(wanted.images)), case
                    assert list(map(int, reply["evaluations"])) == wanted.evaluations
                    assert reply["parameters"] == [image.info["parameters"].encode() for image in wanted.images]


def test_format_1_gives_its_old_picture(driver, format_1):
    driver.open(format_1[0], "openvino")
    reply = driver.generate(prompt="a fox", seed=1, num_inference_steps=2)
    assert_within_one_level(pixels(reply), np.rint(format_1[1] * 255))


def test_bytes_depend_on_neither_batch_nor_threads_nor_links(driver, copy, target, installed, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate([path for path in copy.save().rglob("*") if path.is_file()]):
        path.symlink_to(shutil.move(path, tmp_path / "blobs" / str(index)))
    driver.open(copy.folder, "openvino", threads=0, width=96, height=160)
    assert driver.generate(**FOX | {"seed": 5, "num_images_per_prompt": 3})["pixels"][2:] == installed[1]


@pytest.mark.parametrize("harm", HARMS)
def test_an_open_pipeline_needs_no_graph_file(spied, copy, target, installed, harm):
    spied.open(copy.save(), "openvino")
    assert str(copy.folder) not in Path(f"/proc/{spied.process.pid}/maps").read_text()
    for name in {name for stage in target["stages"].values() for name in stage["files"]}:
        HARMS[harm](copy.folder / name)
    assert spied.generate(**FOX, width=96, height=160)["pixels"]
    assert spied.generate(**FOX)["pixels"] == installed[1]


@pytest.mark.parametrize("cached", [False, True])
def test_each_stage_that_failed_is_renewed_without_its_files(spied, copy, target, installed, tmp_path, cached):
    if cached:
        make_large(copy, target)
        spied.open(copy.save(), "openvino", threads=0)
    spied.open(copy.save(), "openvino", threads=0)
    shutil.rmtree(copy.folder)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    inputs = {
        "encoder": "embeddings",
        "conditioner": "valid",
        "step": "cos",
        "update": "guidance",
        "decoder": "patches",
    }
    for stage, given in inputs.items():
        (tmp_path / "fail").write_text(given)
        for _ in range(2):
            with pytest.raises(OutOfMemory, match=f"run the {stage} .*too little memory; free some"):
                spied.generate(**FOX)
    (tmp_path / "fail").unlink()
    assert spied.generate(**FOX)["pixels"] == installed[1]


def test_a_second_load_reads_and_compiles_little_and_hides_no_damage(spied, copy, target, installed, tmp_path):
    def load():
        (tmp_path / "log").write_text("")
        before = psutil.Process(spied.process.pid).io_counters().read_chars
        spied.open(copy.folder, "openvino")
        assert spied.generate(**FOX)["pixels"] == installed[1]
        read = psutil.Process(spied.process.pid).io_counters().read_chars - before
        return (tmp_path / "log").read_text().split().count("compile"), read // LEAST_BYTES

    make_large(copy, target)
    copy.save()
    time.sleep(3)  # a file's checksum is remembered only once a write would change its time
    assert [load()[0], load()[0]] == [6, 2]
    assert load() == (2, 1), "only the two small stages are compiled, and only the step is read"

    for index, entry in enumerate((tmp_path / "cache/tsubu/loading").iterdir()):
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.unlink()
        entry.write_bytes(content if index % 3 else content[:index])
    assert load()[0] == 6

    for name in (copy.manifest["embeddings"]["file"], target["stages"]["encoder"]["files"][1]):
        before = (copy.folder / name).stat()
        HARMS["overwritten"](copy.folder / name)
        os.utime(copy.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(BundleError, match=f"{name} is damaged"):
            load()


def test_a_lone_row_is_cached_for_a_user_and_not_for_the_check(spied, copy, target, tmp_path):
    def compiled(**call):
        spied.open(copy.folder, "openvino")
        (tmp_path / "log").write_text("")
        spied.generate(**FOX | call)
        return (tmp_path / "log").read_text().split().count("compile")

    make_large(copy, target)
    target["verified_on"] = []
    spied.open(copy.save(), "openvino")
    assert [compiled(guidance_scale=1), compiled(guidance_scale=1)] == [1, 0]


def test_cached_graphs_give_the_same_picture(build, copy, target, installed, tmp_path):
    make_large(copy, target)
    with Driver(build, XDG_CACHE_HOME=tmp_path / "cache") as driver:
        for _ in range(2):
            driver.open(copy.save(), "openvino")
        assert driver.generate(**FOX)["pixels"] == installed[1]


@pytest.mark.skipif(allowed_cores() == 1, reason="there is nothing to limit")
def test_threads_is_a_limit_for_every_stage(spied, copy, target, tmp_path):
    spied.open(copy.save(), "openvino", threads=1)
    calls = (tmp_path / "log").read_text().split()
    assert calls.count("INFERENCE_NUM_THREADS=1") == calls.count("ENABLE_CPU_PINNING=NO") == calls.count("settings") > 0


def test_a_graph_reaches_no_memory_outside_its_weights(driver, copy, target):
    name = target["stages"]["encoder"]["files"][0]
    clean = (copy.folder / name).read_bytes()
    changes = [
        ("offset", str(2**40), "lies outside its file"),
        ("length", str(2**40), "lies outside its file"),
        ("offset", "-1", "lies outside its file"),
        ("location", "other.bin", "a file that the manifest doesn't list"),
    ]
    for key, value, words in changes:
        graph = onnx.load_model_from_string(clean)
        next(e for tensor in graph.graph.initializer for e in tensor.external_data if e.key == key).value = value
        copy.write(name, graph.SerializeToString())
        with pytest.raises(BundleError, match=f"{name} is damaged: .*{words}"):
            driver.open(copy.save(), "openvino")
    for data in (clean[: len(clean) // 2], b"\xff" * 64):
        copy.write(name, data)
        with pytest.raises(BundleError, match="it is no ONNX graph"):
            driver.open(copy.save(), "openvino")
