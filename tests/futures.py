"""Turns a bundle into one that a later tsubu might write."""

import onnx
import onnx.parser

from tests.helpers import edit_manifest, renew_checksum

LATE = {"sampler": "euler", "num_inference_steps": 7}
"""With six evaluations, a grown bundle's final state is exactly 1 more. With five or fewer it is unchanged."""

_STATE = ["images", "patches", 128]
_GRAPHS = {
    "drift": """
        drift (float[images, patches, 128] next_state, float[images, 1, 1] age)
            => (float[images, patches, 128] drifted, float[images, 1, 1] next_age)
        <float one = {1}, float four = {4}> {
            next_age = Add(age, one)
            late = Sub(age, four)
            push = Relu(late)
            drifted = Add(next_state, push)
        }""",
    "negator": "negator (float[items] numbers) => (float[items] negated) { negated = Neg(numbers) }",
}
_STAGES = {
    "drift": {
        "inputs": {"next_state": {"axes": _STATE}, "age": {"axes": ["images", 1, 1], "default": 0}},
        "outputs": {"drifted": {"axes": _STATE}, "next_age": {"axes": ["images", 1, 1]}},
    },
    "negator": {"inputs": {"numbers": {"axes": ["items"]}}, "outputs": {"negated": {"axes": ["items"]}}},
    "unreadable": {"inputs": {"codes": {"axes": ["items"], "dtype": "float4"}}, "outputs": "inferred"},
}


def grow(folder):
    """Adds a stage to the loop with a carried tensor of its own, optional stages, targets, checks and fields."""
    for name, text in _GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 22]> {text}')
        onnx.save(model, folder / f"{name}.onnx")
        renew_checksum(folder, folder / f"{name}.onnx")

    def change(manifest):
        manifest["stages"] |= _STAGES
        manifest["loop"]["body"].append("drift")
        manifest["loop"]["carried"] |= {"state": "drifted", "age": "next_age"}
        for target in manifest["targets"]:
            target["stages"] |= {name: {"files": [f"{name}.onnx"], "precision": "fp32"} for name in _GRAPHS}
            target["stages"]["unreadable"] = {"files": ["absent.bin"], "precision": "fp4"}
        plain, absent = manifest["targets"][-1], {"files": ["absent.bin"], "precision": "fp32"}
        manifest["targets"][:0] = [
            {"backend": "webgpu", "package": {"url": "absent.bin"}},
            plain | {"precision": "fp4", "stages": dict.fromkeys(plain["stages"], absent)},
            plain | {"stages": plain["stages"] | {"step": absent | {"precision": "fp4"}}},
            plain | {"requires": ["telepathy"], "stages": dict.fromkeys(plain["stages"], absent)},
        ]
        manifest["probes"][0]["limits"]["fp4"] = {}
        manifest["probes"].insert(0, {"stage": "unreadable", "judged_by": "eye"})
        probe, call = manifest["probes"][1], manifest["calls"][0]
        wrong = probe | {"outputs": dict.fromkeys(probe["outputs"], call["patches"])}
        manifest["probes"] += [
            wrong | {"requires": ["telepathy"]},
            wrong | {"limits": {"fp4": probe["limits"]["fp32"]}},
            wrong | {"inputs": {name: table | {"dtype": "uint8"} for name, table in probe["inputs"].items()}},
        ]
        manifest["calls"] += [call | {"seed": 99, "requires": ["telepathy"]}, call | {"seed": 99, "limits": {"fp4": 1}}]
        manifest["palette"] = ["red"]

    edit_manifest(folder, change)
