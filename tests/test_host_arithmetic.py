"""Noise, size features, sampler tables and row layout, each against an independent statement of it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import relative
from tsubu_export.graphs import schedules
from tsubu_export.model import dit
from tsubu_export.reference import sampler
from tsubu_runtime.bundle.tokenizer import Prompt
from tsubu_runtime.request.framing import Framing
from tsubu_runtime.request.jobs import Job
from tsubu_runtime.sampling import noise
from tsubu_runtime.sampling.rows import Rows, from_patches, to_patches


@pytest.mark.parametrize(
    ("spec", "parameters", "tensors"), [(dit.SMALL, 86_437_248, 300), (dit.BASE, 164_224_128, 364)]
)
def test_reference_has_the_cards_parameter_counts(spec, parameters, tensors):
    with torch.device("meta"):
        weights = dit.DiT(spec).state_dict()
    assert (sum(weight.numel() for weight in weights.values()), len(weights)) == (parameters, tensors)


def test_noise_starts_as_pytorchs_cuda_generator_does():
    assert noise.randn(0, (4,)) == pytest.approx([-0.924663, -0.425344, -2.643846, 0.145184], abs=1e-6)


@given(st.integers(0, 2**64 - 1))
def test_noise_is_standard_normal_and_uses_the_whole_seed(seed):
    values = noise.randn(seed, (32, 16, 16))
    assert values.dtype == np.float32 and abs(values.mean()) < 0.06 and abs(values.std() - 1) < 0.05
    assert not np.array_equal(values, noise.randn(seed ^ 2**63, values.shape))


def test_size_scalars_follow_the_card():
    assert not Framing(512, 512, 512, 512).scalars().any()
    # 2048x768 covers 640x384 at 1024x384, which leaves 384 pixels to move the crop in.
    wanted = [2, math.log2(1.5), math.log2(1.25), math.log2(0.75), 0.25, 0, math.log(640 / 384, 4)]
    assert Framing(640, 384, 2048, 768, left=96).scalars() == pytest.approx(wanted)
    assert list(Framing(512, 512, 60_000, 1).scalars()[:2]) == [3, -3]


@given(st.integers(1, 9000), st.integers(8, 30), st.integers(8, 30))
def test_size_scalars_at_each_rounding(original, columns, rows):
    framing = Framing(32 * columns, 32 * rows, original, 777)
    plain = torch.from_numpy(framing.scalars())
    for name in ("float16", "bfloat16"):
        assert replace(framing, rounding=name).scalars().tolist() == plain.to(getattr(torch, name)).tolist()
    logarithm = (torch.tensor(float(columns)) / rows).double().log().float()
    aspect = logarithm / torch.tensor(math.log(4))
    assert replace(framing, rounding="float32").scalars().tolist() == [*plain[:6].tolist(), aspect.item()]


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([(512, 512), (672, 352), (416, 608)]))
def test_size_features_equal_pytorchs(width, height, size):
    framing, layer = Framing(*size, width, height), dit.MicroConditioner(1)
    seen = []
    layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    layer(torch.from_numpy(framing.scalars())[None])
    assert np.abs(framing.features() - seen[0][0].numpy()).max() < 1e-6


def residual(state, time):
    return torch.sin(state + 3 * time)


def integrate(name, steps, state, mean):
    previous = torch.zeros_like(state)
    for time, of_mean, of_state, of_residual, keep, advance, recall, *_ in schedules.schedule(name, steps).tolist():
        velocity = of_mean * mean + of_state * state + of_residual * residual(state, time)
        state, previous = keep * state + advance * velocity + recall * previous, velocity
    return state


def test_multistep_ends_with_a_trapezoid():
    # x + (v + guess) / 12, where guess = x + (1.5 v - 0.5 previous) / 6.
    assert schedules.schedule("multistep", 6)[5, 4:7] == pytest.approx([13 / 12, 1 / 12 + 1 / 48, -1 / 144])


@pytest.mark.parametrize(("name", "order"), [("heun", 2), ("multistep", 2), ("euler", 1)])
def test_samplers_converge_at_their_order(name, order):
    start, mean = torch.linspace(-2, 2, 9, dtype=torch.float64), torch.tensor(0.3)
    converged = sampler.heun(residual, start, mean, 2000)
    coarse, fine = (relative(integrate(name, steps, start, mean), converged) for steps in (40, 80))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def test_patches_are_pytorchs_pixel_unshuffle():
    latents = torch.randn(2, 32, 4, 6)
    patches = to_patches(latents.numpy())
    assert np.array_equal(patches, torch.pixel_unshuffle(latents, 2).permute(0, 2, 3, 1))
    assert np.array_equal(from_patches(patches), latents)


@pytest.mark.parametrize(
    ("prompt", "negative", "guidance", "rows", "texts"),
    [("a", "", 4, 2, 1), ("a", "b", 4, 2, 2), ("a", "b", 1, 1, 1), ("a", "b", 0, 1, 1), ("", "", 4, 1, 1)],
)
def test_rows_without_weight_are_not_computed(prompt, negative, guidance, rows, texts):
    prompts = (Prompt(text, (*text.encode(), 0), 0) for text in (prompt, negative))
    layout = Rows.of([Job(*prompts, Framing(512, 512, 512, 512), 28, "heun", guidance, 0)])
    assert (len(layout.micro), len(layout.texts)) == (rows, texts)
