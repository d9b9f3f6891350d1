"""The reference and the runtime against what a separate implementation of the card gives on a toy release."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import relative
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.reference import recipe
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime import Pipeline

SAMPLE = Path(__file__).with_name("data") / "conformance"
CALLS = json.loads((SAMPLE / "cases.json").read_text())
RELEASE = ReleaseOptions("small", str(SAMPLE / "release"))


@pytest.fixture(scope="module")
def golden():
    with np.load(SAMPLE / "expected.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def reference():
    return Models(open_release(RELEASE))


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    out = tmp_path_factory.mktemp("conformance")
    build(BuildOptions(RELEASE, out, backend="cpu", max_batch=1))
    with Pipeline(out, "cpu") as opened:
        yield opened


@pytest.mark.parametrize("name", CALLS)
def test_the_runtime_gives_the_golden_values(pipe, golden, name):
    jobs = pipe.plan(**CALLS[name])
    assert list(jobs[0].prompt.ids) == golden[f"{name}.ids"].tolist()
    assert relative(pipe.run(jobs, "latent").images, golden[f"{name}.latent"]) < 1e-4
    assert np.abs(pipe.run(jobs, "np").images[:, ::8, ::8] - golden[f"{name}.pixels"]).max() < 1e-3


@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_the_reference_gives_the_golden_values(reference, pipe, golden, name):
    prompt = CALLS[name]["prompt"]
    assert reference.tokenize(prompt) == golden[f"{name}.ids"].tolist()
    assert relative(recipe.encode_prompts(reference, [prompt], bf16=False)[0], golden[f"{name}.hidden"]) < 1e-5
    latent = recipe.sample(reference, pipe.plan(**CALLS[name]))
    assert relative(latent, golden[f"{name}.latent"]) < 1e-4
    pixels = reference.decode(latent).clamp(0, 1)[:, ::8, ::8]
    assert np.abs(pixels.numpy() - golden[f"{name}.pixels"]).max() < 1e-3
