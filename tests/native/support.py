"""Talks to the consumer project's driver, and makes altered copies of a bundle."""

import importlib.util
import json
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from tsubu_export.verify.collage import collage
from tsubu_runtime import errors
from tsubu_runtime.bundle.folder import describe_file

ROOT = Path(__file__).parents[2]
PREFIX = ROOT / ".native"
SAMPLE = ROOT / "tests/data/conformance/release"
PYTHONS_OPENVINO = Path(importlib.util.find_spec("openvino").origin).parent
PHOTO = collage((160, 96), 0)
MASK = np.zeros((96, 160), np.uint8)
MASK[:41, 70:150] = MASK[80, 3] = 255
ERRORS = {
    1: errors.RequestError,
    2: errors.BundleError,
    3: errors.NewerFormat,
    4: errors.BackendError,
    5: errors.NumericalError,
    6: errors.Cancelled,
    7: errors.OutOfMemory,
}


def program(build, name):
    return PREFIX / "build" / f"consumer-{build}" / name


def environment(build):
    sanitized = {
        "LD_LIBRARY_PATH": f"{PREFIX / 'sanitized/lib'}:{PREFIX / 'lib'}",  # ASan's dlopen ignores our run path
        "TBB_ENABLE_SANITIZERS": "1",  # or OpenVINO's thread pool opens a library in a way that ASan refuses
        "LSAN_OPTIONS": f"print_suppressions=0:suppressions='{Path(__file__).with_name('leaks.txt')}'",
    }
    return os.environ | (sanitized if build == "sanitized" else {})


def offer_pythons_onnxruntime(folder):
    """Gives an LD_LIBRARY_PATH under which libtsubu loads the wheel's library."""
    (library,) = Path(importlib.util.find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so.*")
    Path(folder, "libonnxruntime.so.1").symlink_to(library)
    return str(folder)


def offer_pythons_openvino(folder):
    """The same for OpenVINO."""
    (library,) = PYTHONS_OPENVINO.glob("libs/libopenvino_c.so.*")
    Path(folder, "libopenvino_c.so").symlink_to(library)
    return f"{folder}:{library.parent}"


class Driver:
    """Statuses come back as Python's exceptions. On leaving, the process must have been silent and clean."""

    def __init__(self, build, wrapper=(), **env):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*wrapper, program(build, "driver")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment(build) | env,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        with self._errors:
            self._errors.seek(0)
            said = self._errors.read().decode()
        assert (self.process.returncode, said) == (0, ""), said

    def _send(self, command, fields):
        words = [f"{key}={(v if isinstance(v, bytes) else str(v).encode()).hex()}" for key, v in fields.items()]
        print(command, *words, file=self.process.stdin, flush=True)

    def _receive(self):
        line, reply = self.process.stdout.readline(), defaultdict(list)
        assert line, f"the driver died: {os.pread(self._errors.fileno(), 10_000, 0).decode()}"
        for word in line.split():
            key, value = word.split("=")
            reply[key].append(bytes.fromhex(value))
        return reply

    def call(self, command, **fields):
        self._send(command, fields)
        reply = self._receive()
        if reply["message"]:
            message = reply["message"][0].decode()
            assert "\n" not in message
            error = ERRORS[int(reply["status"][0])](message)
            error.reply = reply
            raise error
        return reply

    def together(self, calls):
        self._send("together", {"n": len(calls)})
        for command, fields in calls:
            self._send(command, fields)
        return [self._receive() for _ in calls]

    def open(self, bundle, backend="cpu", threads=1, **options):
        return self.call("open", bundle=bundle, backend=backend, threads=threads, **options)

    def tokenize(self, text):
        reply = self.call("tokenize", text=text)
        return tuple(np.frombuffer(reply["ids"][0], np.int32).tolist()), int(reply["dropped"][0])

    def generate(self, **arguments):
        """Takes `Pipeline`'s arguments."""
        if "original_size" in arguments:
            arguments["original_height"], arguments["original_width"] = arguments.pop("original_size")
        if "crops_coords_top_left" in arguments:
            arguments["top"], arguments["left"] = arguments.pop("crops_coords_top_left")
        if "latents" in arguments:
            arguments["latents"] = arguments["latents"].astype(np.float32).tobytes()
        for name in {"image", "mask_image"} & arguments.keys():
            arguments = describe_pixels(name, arguments.pop(name)) | arguments
        return self.call("generate", **arguments)


def describe_pixels(name, picture):
    """Its rows are padded, but for the last."""
    levels = np.atleast_3d(picture)
    height, width, channels = levels.shape
    rows = np.pad(levels.reshape(height, -1), [(0, 0), (0, 5)], constant_values=200)
    layout = {"width": width, "height": height, "channels": channels, "stride": rows.shape[1]}
    return {name: rows.tobytes()[:-5]} | {f"{name}.{key}": value for key, value in layout.items()}


def pixels(reply):
    width, height = np.frombuffer(reply["size"][0], np.int32)
    return np.stack([np.frombuffer(data, np.uint8).reshape(height, width, 3) for data in reply["pixels"]])


def assert_within_one_level(found, images):
    wanted = np.stack([np.asarray(image) for image in images])
    assert found.shape == wanted.shape
    assert wanted.std() > 10, "a flat picture would prove nothing"
    difference = np.abs(found.astype(int) - wanted)
    assert difference.max() <= 1
    assert difference.mean() < 0.02, "rounding differs"


def assert_previews_match(found, previews):
    """Python sums a cell's channels in another order."""
    wanted = np.stack([preview.image for preview in previews])
    levels = np.frombuffer(b"".join(found), np.uint8).reshape(wanted.shape)
    assert wanted.std() > 1 and np.abs(levels.astype(int) - wanted).max() <= 1


class Copy:
    """Change `manifest` and the files, then `save`."""

    def __init__(self, bundle, folder):
        self.folder = Path(shutil.copytree(bundle, folder))
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.cpu = next(target for target in self.manifest["targets"] if target["backend"] == "cpu")

    def write(self, name, data):
        """With a checksum that holds."""
        (self.folder / name).write_bytes(data)
        self.manifest["files"][name] = describe_file(self.folder / name).model_dump()
        return name

    def set(self, place, value):
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
        node = self.manifest
        for key in parents:
            node = node[key]
        node[last] = value

    def save(self):
        (self.folder / "manifest.json").write_text(json.dumps(self.manifest))
        return self.folder
