"""However the demo's weights are stored, they give the right picture or a refusal."""

import json

import numpy as np
import pytest
import torch

from scripts.demo.pictures import SCENES
from scripts.random_release import random_weights
from tests.drawing import generate
from tests.helpers import command
from tests.release import storings
from tsubu_export.bundling import provenance
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.errors import ReleaseError
from tsubu_export.proof import examination, search, verdict
from tsubu_export.proof.verdict import prove
from tsubu_export.reference.models import Models
from tsubu_export.release import ReleaseOptions, open_release
from tsubu_runtime import Pipeline
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.request.framing import Framing

VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


def pictures(release):
    return generate(Models(release), SCENES[::45], (160, 96), seed=0).astype(int)


@pytest.fixture(scope="module")
def right_pictures():
    return pictures(open_release(ReleaseOptions("demo")))


@pytest.fixture
def as_a_large_model(monkeypatch):
    """The demo gets the real models' tests and limits, and as many rows before a fruitless search gives up."""
    monkeypatch.setattr(examination, "SMALL_ROW", 0)
    monkeypatch.setattr(search, "PATIENCE", search.PATIENCE / 125)  # a glance at Small is 125 times the work


def store(demo, changes):
    demo.edit(demo.snapshot / "metadata.json", lambda metadata: metadata.pop("model_spec"))
    demo.edit(demo.weights, lambda tensors: [change(tensors) for change in changes])


def every_third(ways):
    """Each takes a whole proof, so the others are left to `pytest -m exhaustive`."""
    return [pytest.param(way, marks=[pytest.mark.exhaustive] if index % 3 else []) for index, way in enumerate(ways)]


@pytest.mark.thorough
@pytest.mark.parametrize("way", every_third(storings.READABLE))
def test_another_way_gives_the_right_picture(demo, right_pictures, way, request):
    if way not in storings.NEED_A_SMALL_MODEL:
        request.getfixturevalue("as_a_large_model")
    store(demo, storings.READABLE[way])
    release = demo.open()
    assert np.abs(pictures(release.read_as(prove(release).reading)) - right_pictures).max() <= 1


@pytest.mark.thorough
@pytest.mark.parametrize("way", every_third(storings.UNREADABLE))
def test_a_way_outside_the_rivals_is_refused(demo, way, request):
    if way not in storings.NEED_A_SMALL_MODEL:
        request.getfixturevalue("as_a_large_model")
    store(demo, storings.UNREADABLE[way])
    with pytest.raises(ReleaseError, match=r"DiT.*(loss|too many readings)"):
        prove(demo.open())


@pytest.mark.thorough
def test_a_rival_that_is_no_better_leaves_the_plain_reading(demo):
    store(demo, [storings.trade("q_norm", "k_norm")])
    release = demo.open()
    proof = prove(release)
    assert proof.reading == release.reading and proof.evidence["departures"] == []


def test_the_adapter_needs_no_margin_to_share_the_dits_layout(demo, as_a_large_model, monkeypatch):
    for margin in ("MARGIN", "WIDE_MARGIN"):
        monkeypatch.setattr(search, margin, 2.0)  # more than the adapter's rows gain, as in a model of photographs
    store(demo, [storings.each(r".+" + storings.QKV, storings.parts(1, 0, 2))])
    assert prove(demo.open()).evidence["departures"] == [
        f"{owner}'s QKV rows are stored as [k/q/v, head, channel]" for owner in ("the DiT", "the adapter")
    ]


@pytest.mark.thorough
def test_a_wrong_key_map_is_overruled(demo):
    query, output = (f"output_blocks.1.cross_attention.{name}.weight" for name in ("query", "output"))
    release = demo.open(key_map={query: output})
    assert release.reading.names[query] == output
    assert prove(release).reading.names == demo.open().reading.names


def test_typed_buckets_overrule_a_list_that_was_misread(demo, as_a_large_model):
    demo.edit(demo.snapshot / "metadata.json", lambda metadata: metadata.update(buckets=[[256, 256]]))
    assert prove(demo.open(buckets=((128, 128),))).evidence["loss"] < 0.2


def test_the_rounding_of_the_size_scalars_is_found(demo, as_a_large_model):
    """The first layer is refitted, so that BF16 scalars give what the true ones gave, and those give noise."""

    def features(rounding):
        sizes = [(128, 128), (160, 96), (96, 160)]
        return torch.tensor(np.stack([Framing(*size, *size, rounding=rounding).features() for size in sizes]))

    def refit(weight):
        true, rounded = features("float64") @ weight.float().T, features("bfloat16")
        others = [features(name)[1:] for name in ("float64", "float16")]
        inputs, outputs = torch.cat([rounded, *others]), torch.cat([true, *[-3 * true[1:]] * 2])
        return weight + (torch.linalg.pinv(inputs) @ (outputs - inputs @ weight.float().T)).T

    store(demo, [storings.each("micro_conditioner.mlp.0.weight", refit)])
    assert prove(demo.open()).reading.size_rounding == "bfloat16"


def zero_second_half(demo):
    path = demo.encoder / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def other_embeddings(demo):
    demo.edit(demo.encoder / "model.safetensors", storings.each("embed_tokens.weight", storings.shuffled))


def gate_for_up(demo):
    demo.edit(demo.encoder / "model.safetensors", storings.trade("gate_proj", "up_proj"))


def wider_latents(demo):
    demo.edit(demo.root / "vae/config.json", lambda vae: vae.update(latents_std=[1.3 * x for x in vae["latents_std"]]))


def first_block_shuffled(demo):
    store(demo, storings.UNREADABLE["a lesser layer's rows shuffled"])


def unknown_end_token(demo):
    demo.edit(demo.encoder / "tokenizer/tokenizer_config.json", lambda config: config.update(eos_token="<|im_end|>"))


def random_vae(demo):
    demo.edit(demo.root / VAE_WEIGHTS, lambda tensors: tensors.update(random_weights(demo.open().load_vae(), 0)))


def vae_with_other_latents(demo):
    """It gives pictures back as well as the right one does."""

    def roll(tensors):
        for name in ("quant_conv.weight", "quant_conv.bias"):
            tensors[name] = torch.cat([half.roll(1, 0) for half in tensors[name].chunk(2)])
        tensors["post_quant_conv.weight"] = tensors["post_quant_conv.weight"].roll(1, 1)

    demo.edit(demo.root / VAE_WEIGHTS, roll)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (zero_second_half, "The text encoder tensor .* is all zeros"),
        (other_embeddings, "The text doesn't guide the DiT: .*text encoder"),
        (random_vae, r"The VAE doesn't give back the pictures that it encodes \(\d+\.\d dB"),
        (vae_with_other_latents, r"the loss is [\d.]+ as the names have it.* not the VAE that it was trained with"),
        (gate_for_up, "The text encoder doesn't fit the DiT. Exchanging every mlp.gate_proj and mlp.up_proj"),
        (wider_latents, "No reading of the DiT holds up.* not the VAE that it was trained with"),
        (first_block_shuffled, "Leaving out input_blocks.0.self_attention moves"),
        (unknown_end_token, r"The tokenizer .* has ids up to \d+, and the text encoder has"),
    ],
)
def test_a_wrong_part_is_named_and_nothing_is_published(demo, as_a_large_model, tmp_path, spoil, message):
    spoil(demo)
    with pytest.raises(ReleaseError, match=message):
        build(BuildOptions(ReleaseOptions("demo", str(demo.root)), tmp_path / "out"))
    assert not (tmp_path / "out/manifest.json").exists()


def circle_for_square(demo):
    def exchange(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["Ġcircle"], ids["Ġsquare"] = ids["Ġsquare"], ids["Ġcircle"]

    demo.edit(demo.encoder / "tokenizer/tokenizer.json", exchange)


def shuffled_decoder_layer(demo):
    demo.edit(demo.root / VAE_WEIGHTS, storings.each("decoder.up_blocks.1.resnets.1.conv1.weight", storings.shuffled))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (circle_for_square, "The text encoder doesn't fit the DiT. Writing .* or tokenizer"),
        (shuffled_decoder_layer, "The parts of the VAE's decoder don't fit together.*up_blocks.1.resnets.1"),
    ],
)
def test_a_small_model_has_its_words_and_its_decoder_tested(demo, spoil, message):
    spoil(demo)
    with pytest.raises(ReleaseError, match=message):
        prove(demo.open())


def test_the_best_reading_can_be_taken_after_a_refusal(demo, as_a_large_model, right_pictures, monkeypatch, caplog):
    monkeypatch.setattr(verdict, "LEAST_PAIRS", verdict.PAIRS + 1)  # so the refusal is a false one
    store(demo, [storings.VALUE_FIRST])
    with pytest.raises(ReleaseError, match=r"the best reading \(the DiT's key and value rows .*--allow-unproven"):
        prove(demo.open())
    release = demo.open(allow_unproven=True)
    proof = prove(release)
    proof.report()
    assert proof.evidence["status"] == "unproven" and proof.evidence["reason"] in caplog.text
    assert str(demo.root) not in str(proof.evidence)
    assert np.abs(pictures(release.read_as(proof.reading)) - right_pictures).max() <= 1


def test_a_model_that_ignores_its_captions_is_refused(demo, as_a_large_model):
    """Every caption gets the encoding of the empty one, under which the DiT still denoises."""
    empty = Models(demo.open()).empty_hidden[0, 0]

    def deafen(tensors):
        weight, scale = tensors["text_conditioner.projection.weight"], tensors["text_conditioner.norm.weight"]
        tensors["text_conditioner.projection.bias"] += (
            weight @ (empty / empty.square().mean().sqrt() * scale).bfloat16()
        )
        weight.zero_()

    store(demo, [deafen])
    with pytest.raises(ReleaseError, match="the right captions help in 0 of 15 pairs"):
        prove(demo.open())


def test_the_build_reports_keeps_and_reuses_what_it_found(demo, demo_bundle, as_a_large_model, tmp_path, caplog):
    store(demo, [storings.BY_HEAD])
    options, phases = BuildOptions(ReleaseOptions("demo", str(demo.root)), tmp_path / "out", "cpu"), []
    manifest = build(options)
    assert "the DiT's QKV rows are stored as [head, q/k/v, channel]" in caplog.text
    with Pipeline(options.out) as found, Pipeline(demo_bundle, "cpu") as plain:
        call = {"prompt": SCENES[7].caption, "seed": 3, "output_type": "np"}
        assert np.abs(found(**call).images - plain(**call).images).max() < 1e-4
        assert found.manifest.model.hash != plain.manifest.model.hash
    proof = json.loads(command("tsubu-export", "inspect", options.out, "--json").stdout)["proof"]
    assert proof["status"] == "proven" and len(proof["departures"]) == 2
    assert 5 * proof["loss"] < proof["loss_with_no_network"] < proof["loss_of_plain_reading"]

    assert build(options, phases.append) == manifest and phases == ["Reading the release"]
    truth = open_release(ReleaseOptions("demo")).load_dit().state_dict()
    torch.testing.assert_close(provenance.reopen(Bundle(options.out)).dit.state_dict(), truth, rtol=0, atol=0)


def test_random_weights_build_only_when_they_are_said_to_be(copy, tiny_bundle):
    assert Bundle(tiny_bundle).manifest.model.proof["reason"] == "the release says that it is untrained"
    copy.edit(copy.snapshot / "metadata.json", lambda metadata: metadata.pop("untrained"))
    with pytest.raises(ReleaseError, match="--allow-untrained"):
        prove(copy.open())
    assert prove(copy.open(allow_untrained=True)).evidence == {"status": "skipped", "reason": "--allow-untrained"}


def test_untrained_weights_cant_settle_open_names(copy):
    copy.edit(copy.weights, storings.hashed("a"))
    with pytest.raises(ReleaseError, match=r"only trained weights can settle them.*--key-map"):
        prove(copy.open())
