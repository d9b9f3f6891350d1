"""The reference's faster FP32 products give PyTorch's own results."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.helpers import relative
from tsubu_export.reference.products import OneDnnProducts, fast_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch lacks oneDNN")


@settings(max_examples=40)
@given(st.sampled_from([(1,), (64,), (3, 70), (2, 2, 33)]), st.integers(1, 90), st.integers(1, 90), st.booleans())
def test_any_layout_keeps_fp32s_accuracy(tokens, inputs, outputs, transposed):
    dice = torch.Generator().manual_seed(inputs)
    x, weight, bias = (torch.randn(shape, generator=dice) for shape in ((*tokens, inputs), (outputs, inputs), outputs))
    if transposed:
        x, weight = (each.transpose(0, -1).contiguous().transpose(0, -1) for each in (x, weight))
    with torch.no_grad(), OneDnnProducts():
        found = F.linear(x, weight, bias), F.linear(x, weight)
    wanted = x.double() @ weight.double().T
    torch.testing.assert_close(found, ((wanted + bias).float(), wanted.float()), rtol=0, atol=3e-5)


@pytest.mark.parametrize("bias", [torch.arange(32.0)[::2], torch.ones(1).expand(16), torch.ones(1), torch.tensor(2.0)])
def test_a_strided_or_broadcast_bias_is_added_as_it_reads(bias):
    with torch.no_grad(), OneDnnProducts():
        found = F.linear(torch.ones(64, 8), torch.ones(16, 8), bias)
    assert torch.equal(found, (8 + bias).expand(64, 16))


def test_a_dit_takes_them_and_gives_the_result_of_fp64(models):
    dice = torch.Generator().manual_seed(0)
    latent, text = torch.randn(2, 32, 16, 16, generator=dice), torch.randn(2, 5, 64, generator=dice)
    inputs = latent, torch.randn(2, 64, generator=dice), text
    valid = torch.ones(2, 5, dtype=torch.bool)
    with torch.no_grad(), OneDnnProducts(), torch.profiler.profile() as trace:
        found = models.dit.denoise(*inputs, valid)
    wanted = copy.deepcopy(models.dit).double().denoise(*(each.double() for each in inputs), valid)
    assert "aten::mkldnn_linear" in {event.name for event in trace.events()}
    assert relative(found, wanted) < 1e-5


def test_autocast_and_gradients_are_left_to_pytorch():
    layer, x = nn.Linear(32, 16), torch.randn(128, 32, generator=torch.Generator().manual_seed(0))

    def results():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            narrow = layer(x)
        return narrow, torch.autograd.grad(layer(x).square().sum(), layer.weight)

    with OneDnnProducts():
        found = results()
    torch.testing.assert_close(found, results(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("width", "name", "avx512", "taken"),
    [(512, "AMD", True, True), (64, "AMD", True, False), (512, "AMD", False, False), (512, "Intel", True, False)],
)
def test_only_a_large_model_on_amds_avx512_takes_them(models, monkeypatch, width, name, avx512, taken):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    assert isinstance(fast_products(replace(models.release.spec, width=width)), OneDnnProducts) == taken
