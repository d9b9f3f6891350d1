"""A host for tsubu bundles on plain ONNX Runtime, written from docs/bundle.md. It checks nothing.

python examples/minimal_host.py engines/demo "a red circle on a blue background" circle.png
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image
from tokenizers import Tokenizer

type Tensors = dict[str, np.ndarray]


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, json.loads((folder / "manifest.json").read_bytes())
        stages = next(
            t["stages"] for t in self.manifest["targets"] if (t["backend"], t["precision"]) == ("cpu", "fp32")
        )
        self.sessions = {name: onnxruntime.InferenceSession(folder / stages[name]["files"][0]) for name in stages}

    def table(self, entry: dict[str, Any]) -> np.ndarray:
        dtype = {"float32": "<f4", "int32": "<i4", "bfloat16": "<u2"}[entry["dtype"]]
        return np.memmap(self.folder / entry["file"], dtype, "r", entry["offset"], tuple(entry["shape"]))

    def run(self, stage: str, tensors: Tensors) -> Tensors:
        declared = self.manifest["stages"][stage]
        names, inputs = list(declared["outputs"]), {}
        for name, port in declared["inputs"].items():
            value = tensors.get(name, port.get("default"))
            if isinstance(value, str):
                value = tensors[value]
            inputs[name] = (
                np.full(self.shape(port, declared, tensors), value, np.float32) if np.isscalar(value) else value
            )
        return dict(zip(names, self.sessions[stage].run(names, inputs), strict=True))

    @staticmethod
    def shape(port: dict[str, Any], stage: dict[str, Any], tensors: Tensors) -> list[int]:
        """Named axes have the sizes that they have in the stage's other inputs."""
        given = [(other["axes"], tensors[name].shape) for name, other in stage["inputs"].items() if name in tensors]
        sizes = {axis: size for axes, shape in given for axis, size in zip(axes, shape, strict=True)}
        return [sizes.get(axis, axis) for axis in port["axes"]]


def size_features(width: int, height: int) -> np.ndarray:
    """[448], for a picture that is its whole original."""
    sides = np.log2(np.array([width, height]) / 512)
    scalars = np.array([*sides.clip(-3, 3), *sides, 0, 0, np.log(width / height) / np.log(4)], np.float32)
    angles = (np.float32(np.pi) * scalars)[:, None] * 2.0 ** np.arange(32)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32).ravel()


def draw(folder: Path, prompt: str, noise: np.ndarray, steps: int = 28, guidance: float = 4.0) -> np.ndarray:
    """A tidy, one-line prompt and noise [32, H/16, W/16] to RGB [H, W, 3] in [0, 1]."""
    bundle = Bundle(folder)
    manifest, loop = bundle.manifest, bundle.manifest["loop"]
    down, across = noise.shape[1] // 2, noise.shape[2] // 2
    bucket = next(b for b in manifest["buckets"] if (b["width"], b["height"]) == (32 * across, 32 * down))
    sampler = manifest["samplers"]["heun"]
    schedule = bundle.table(sampler["rows"])[slice(*bundle.table(sampler["starts"])[steps : steps + 2])]

    tokenizer = Tokenizer.from_file(str(folder / manifest["tokenizer"]))
    ids = [*tokenizer.encode(prompt, add_special_tokens=False).ids[:95], manifest["eos_id"]]
    embeddings = (bundle.table(manifest["embeddings"])[ids].astype(np.uint32) << 16).view(np.float32)

    # One image with two rows: the prompt, then the empty prompt.
    tensors = {
        "hidden": bundle.run("encoder", {"embeddings": embeddings[None]})["hidden"],
        "valid": np.ones((1, len(ids)), np.float32),
        "micro": np.stack([size_features(bucket["width"], bucket["height"])] * 2),
        "row_image": np.array([0, 0], np.int32),
        "positive": np.array([0], np.int32),
        "negative": np.array([1], np.int32),
        "guidance": np.array([guidance], np.float32),
        "tolerance": np.array([manifest["tolerance"]], np.float32),
        "first_step": np.zeros(1, np.float32),
        "noise": noise.reshape(32, down, 2, across, 2).transpose(1, 3, 0, 2, 4).reshape(1, -1, 128),
        "cos": bundle.table(bucket["cos"]),
        "sin": bundle.table(bucket["sin"]),
    }
    for name, column in loop["columns"].items():
        tensors[name] = schedule[:, column if isinstance(column, int) else slice(*column)].copy()

    for stage in loop["before"]:
        tensors |= bundle.run(stage, tensors)
    while tensors[loop["progress"]][:, 2].any():
        for stage in loop["body"]:
            tensors |= bundle.run(stage, tensors)
        tensors |= {name: tensors[output] for name, output in loop["carried"].items()}

    patches = tensors[loop["result"]].reshape(1, down, across, 128)
    return bundle.run("decoder", {"patches": patches})["pixels"][0].clip(0, 1)


if __name__ == "__main__":
    folder, prompt, output = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    default = json.loads((folder / "manifest.json").read_bytes())["buckets"][0]
    noise = np.random.default_rng().standard_normal((32, default["height"] // 16, default["width"] // 16), np.float32)
    with output.open("xb") as stream:
        Image.fromarray(np.rint(draw(folder, prompt, noise) * 255).astype(np.uint8)).save(stream, "PNG")
