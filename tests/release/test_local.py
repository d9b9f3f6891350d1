import codecs
import json
import math
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.release.namings import rename
from tsubu_export.errors import ReleaseError
from tsubu_export.release import ReleaseOptions, open_release

VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
ENCODER_WEIGHTS = "artifacts/qwen-truncated/model.safetensors"


def test_importing_is_light():
    code = "import sys, tsubu_export.release; sys.exit('transformers' in sys.modules or 'diffusers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_local_release_loads_with_no_network(copy, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *args: attempts.append(args))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    copy.edit(copy.snapshot / "metadata.json", lambda m: m["model_lock"]["models"]["vae"].update(id="owner/vae"))
    release = copy.open()
    for model in (release.load_dit(), release.load_vae()):
        assert not model.training
        assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, False)}
    release.load_encoder(), release.load_tokenizer()
    assert not attempts
    assert "own vae/ folder, not owner/vae" in json.dumps(release.describe())


def test_the_encoder_is_the_cards(copy):
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    config = json.loads((copy.encoder / "tsubudit-qwen.json").read_text())["text_config"]
    card = Qwen3_5TextModel(Qwen3_5TextConfig.from_dict(config))
    card.norm = torch.nn.Identity()
    card.to(torch.bfloat16).eval().load_state_dict(load_file(copy.root / ENCODER_WEIGHTS))
    ours, ids = copy.open().load_encoder(), torch.arange(70)[None]
    torch.testing.assert_close(dict(ours.named_buffers()), dict(card.named_buffers()), rtol=0, atol=0)
    assert torch.equal(*(model(ids, use_cache=False).last_hidden_state for model in (ours, card)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_renamed_split_and_padded_weights_load_the_same_model(copy, dtype):
    original = copy.open()
    expected, d = original.load_dit().to(dtype).float().state_dict(), original.spec.width
    names = rename(original.spec, prefix=["ema."], lists=["blocks"] * 3, query_output=["to_q", "to_out.0"])

    def change(tensors):
        for role in list(tensors):
            tensor, name = tensors.pop(role).to(dtype), names[role]
            if "text_conditioner.blocks.0.self_attention.qkv" in role:
                tensors |= {name.replace("qkv", p): t.clone() for p, t in zip("qkv", tensor.chunk(3), strict=True)}
            elif "text_conditioner.blocks.1.self_attention.qkv" in role:
                tensors |= {name.replace("qkv", "q"): tensor[:d].clone(), name.replace("qkv", "kv"): tensor[d:].clone()}
            else:
                tensors[name] = tensor[None] if role.endswith("offset") else tensor
        tensors["ema.time.freqs"] = torch.exp(-math.log(10000) * torch.arange(128) / 128).to(dtype)
        tensors["ema.micro.bands"] = (2.0 ** torch.arange(32)).to(dtype)
        tensors["ema.rope.inv_freq"] = (10000 ** -(torch.arange(8) / 8)).to(dtype)
        tensors["ema.boundary_mean"] = torch.tensor(original.boundary_mean).view(1, 32, 1, 1).to(dtype)
        tensors["n_averaged"] = torch.tensor(5)

    copy.edit(copy.weights, change)
    release = copy.open()
    torch.testing.assert_close(release.load_dit().state_dict(), expected, rtol=0, atol=0)
    assert len(release.describe()["ignored_tensors"]) == 5
    assert release.describe()["parameters"] == original.describe()["parameters"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rope.inv_freq", 100 ** -(torch.arange(8) / 8)),
        ("rope.inv_freq", 10000 ** -(torch.arange(16) / 16)),
        ("boundary_mean", torch.ones(32)),
    ],
)
def test_a_buffer_that_differs_from_the_card_is_refused(copy, name, values):
    copy.edit(copy.weights, lambda tensors: tensors.update({name: values}))
    with pytest.raises(ReleaseError, match=name):
        copy.open()


def test_any_folder_of_the_release_finds_it(copy, monkeypatch):
    expected = copy.open().digests
    monkeypatch.setenv("HOME", str(copy.root.parent))
    monkeypatch.chdir(copy.root.parent)
    for source in ["~/release", "release/small", copy.snapshot.parent, copy.snapshot, copy.weights]:
        release = copy.open(source=str(source))
        assert release.digests == expected
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("/")
            assert open_release(release.options) == release


def test_the_newest_snapshot_is_the_default(copy):
    shutil.copytree(copy.snapshot, copy.snapshot.with_name("snapshot-00900000"))
    shutil.copytree(copy.snapshot, copy.snapshot.with_name("snapshot-99"))
    assert (copy.open().snapshot, copy.open(snapshot=99).snapshot) == (900000, 99)
    with pytest.raises(ReleaseError, match=r"--snapshot takes 99, .*900000"):
        copy.open(snapshot=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "base"}, "--model small"),
        ({"model": "base", "source": "release/small"}, "--model small"),
        ({"model": "large"}, "--model takes"),
        ({"source": "release/typo"}, "no folder"),
        ({"source": "release/vae"}, "top folder"),
        ({"revision": "main"}, "--revision is for hub ids"),
        ({"vae": "release/typo"}, "--vae takes"),
        ({"key_map": "typo.json"}, "typo.json is missing"),
    ],
)
def test_wrong_options_are_explained(copy, monkeypatch, options, message):
    monkeypatch.chdir(copy.root.parent)
    with pytest.raises(ReleaseError, match=message):
        copy.open(**options)


@pytest.mark.parametrize("name", ["small/*/*/ema.safetensors", ENCODER_WEIGHTS, VAE_WEIGHTS, "*/*/*/tokenizer.json"])
def test_damage_is_named(copy, name):
    (path,) = copy.root.glob(name)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    for content, cause in [(path.read_bytes()[:-9], "truncated|not valid JSON"), (pointer, "Git LFS pointer")]:
        path.write_bytes(content)
        with pytest.raises(ReleaseError, match=f"{path.name} is.* ({cause})"):
            copy.open()
    path.unlink()
    with pytest.raises(ReleaseError, match=f"{path.name} is missing"):
        copy.open()


def test_missing_hashes_can_be_allowed_and_wrong_ones_cannot(copy):
    (copy.snapshot / "integrity.json").unlink()
    with pytest.raises(ReleaseError, match="--allow-missing-hashes"):
        copy.open()
    assert copy.open(allow_missing_hashes=True).describe()["hashes_checked"] == []
    for path in (copy.snapshot / "metadata.json", copy.weights):
        copy.seal()
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ReleaseError, match=f"{path.name} fails its hash"):
            copy.open(allow_missing_hashes=True)


def test_the_remedy_for_ones_own_weights_keeps_them_and_works(copy):
    listing = (copy.snapshot / "integrity.json").read_text()
    copy.edit(copy.weights, lambda tensors: tensors["final_head.bias"].add_(1))
    (copy.snapshot / "integrity.json").write_text(listing)
    with pytest.raises(
        ReleaseError, match=r"take its entry out of integrity\.json and pass --allow-missing"
    ) as refusal:
        copy.open()
    assert "delete" not in str(refusal.value).lower()
    (copy.snapshot / "integrity.json").write_text(json.dumps({"metadata.json": json.loads(listing)["metadata.json"]}))
    assert copy.open(allow_missing_hashes=True).describe()["hashes_checked"] == ["metadata.json"]


@pytest.mark.parametrize("text", ['{"ignore": [],}', "[]", None])
def test_a_faulty_key_map_is_not_something_to_download(copy, tmp_path, text):
    if text:
        (tmp_path / "map.json").write_text(text)
    with pytest.raises(ReleaseError, match=r"map\.json") as refusal:
        copy.open(key_map=tmp_path / "map.json")
    assert "download" not in str(refusal.value).lower()


def test_a_bom_and_crlf_change_nothing(copy):
    before = copy.open()
    ids = before.load_tokenizer().encode("a red fox")
    for path in copy.root.rglob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    after = copy.open()
    assert after == before
    assert after.load_tokenizer().encode("a red fox") == ids
    assert after.load_vae().config.latent_channels == 32


@pytest.mark.parametrize(
    ("name", "tensor", "part", "stage"),
    [
        ("small/*/*/ema.safetensors", "final_head.bias", "dit", "DiT"),
        (ENCODER_WEIGHTS, "embed_tokens.weight", "encoder", "text encoder"),
        (VAE_WEIGHTS, "decoder.conv_in.weight", "vae", "VAE decoder"),
    ],
)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_bad_weight_changes_one_digest_and_is_refused(copy, name, tensor, part, stage, value):
    before = copy.open()
    copy.edit(next(copy.root.glob(name)), lambda tensors: tensors[tensor].view(-1)[17].fill_(value))
    release = copy.open()
    assert [key for key, digest in before.digests.items() if digest != release.digests[key]] == [part]
    assert release.model_hash != before.model_hash
    with pytest.raises(ReleaseError, match=f"{stage} tensor {tensor}"):
        getattr(release, f"load_{part}")()


@pytest.mark.parametrize(
    ("name", "tensor", "part"),
    [(ENCODER_WEIGHTS, "layers.0.mlp.up_proj.weight", "encoder"), (VAE_WEIGHTS, "decoder.conv_out.bias", "vae")],
)
def test_frozen_models_are_never_partly_random(copy, name, tensor, part):
    copy.edit(copy.root / name, lambda tensors: tensors.update(stray=tensors.pop(tensor)))
    with pytest.raises(ReleaseError, match=f"missing: {tensor}; unexpected: stray"):
        getattr(copy.open(), f"load_{part}")()


def test_the_vae_is_that_of_diffusers_under_its_old_names_too(copy):
    from diffusers import AutoencoderKL

    def to_old_names(tensors):
        for name in [name for name in tensors if "mid_block.attentions" in name]:
            old = name.replace("to_q", "query").replace("to_k", "key").replace("to_v", "value")
            tensors[old.replace("to_out.0", "proj_attn")] = tensors.pop(name)

    theirs = AutoencoderKL.from_pretrained(copy.root / "vae", low_cpu_mem_usage=False)
    copy.edit(copy.root / VAE_WEIGHTS, to_old_names)
    latent = torch.linspace(-2, 2, 128).view(1, 32, 2, 2)
    torch.testing.assert_close(copy.open().load_vae().decode(latent).sample, theirs.decode(latent).sample)


@pytest.mark.parametrize(
    ("change", "message"), [({"latent_channels": 4}, "4 channels"), ({"latents_std": None}, "no latents_std")]
)
def test_another_kind_of_vae_is_refused(copy, change, message):
    copy.edit(copy.root / "vae/config.json", lambda config: config.update(change))
    with pytest.raises(ReleaseError, match=message):
        copy.open()


def test_the_demo_is_a_local_release_that_pins_its_own_vae(copy, monkeypatch):
    copy.edit(copy.snapshot / "metadata.json", lambda m: m["model_lock"]["models"]["vae"].update(id="vae"))
    (copy.root / "small").rename(copy.root / "demo")
    monkeypatch.setattr("tsubu_export.release.sources.DEMO_RELEASE", copy.root)
    release = open_release(ReleaseOptions("demo"))
    assert (release.name, release.vae_folder) == ("demo", copy.root / "vae")
