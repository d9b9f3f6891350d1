"""The reference and the runtime against what a separate implementation of the card gives on a toy release."""

import itertools
import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import relative
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.reference import inputs, recipe
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime import Pipeline
from tsubu_runtime.bundle.manifest import SizeRounding
from tsubu_runtime.bundle.tokenizer import tidy
from tsubu_runtime.request.framing import Framing
from tsubu_runtime.sampling import noise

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
    jobs = pipe.plan(**CALLS[name], tolerance=0)  # the card skips no evaluation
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


@given(st.text(st.characters(max_codepoint=0x3100) | st.sampled_from("a e\u0301\r\n\t\x00\x1c\x85\xa0\u200b")))
def test_the_runtime_tidies_text_as_the_reference_does(text):
    assert tidy(text) == inputs.normalize_caption(text)


@pytest.mark.parametrize("seed", [0, 12345, 2**64 - 1])
def test_the_runtime_draws_the_references_noise(seed):
    assert np.abs(noise.randn(seed, (32, 32, 32)) - inputs.cuda_randn(seed, (32, 32, 32)).numpy()).max() < 2e-6


@pytest.mark.parametrize("rounding", get_args(SizeRounding))
def test_the_runtime_has_the_references_size_scalars_to_the_bit(rounding):
    for width, height in itertools.product(range(32, 1025, 32), repeat=2):
        framing = Framing(width, height, 3 * width + 1, 2 * height, width // 4, 0, rounding)
        assert framing.scalars().tolist() == inputs.micro_scalars(framing).tolist()
