"""Bundles of a user's own weights: their names, what they share with their siblings, and `compare`."""

import copy
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests.helpers import QUICK, edit_manifest, relative, release_arguments, stage_files
from tsubu_export.bundling import parts, provenance, titles
from tsubu_export.bundling.build import BuildOptions, build
from tsubu_export.bundling.siblings import stages_verified_by
from tsubu_export.cli.app import app
from tsubu_export.comparison.sheet import Sheet
from tsubu_export.errors import BuildError, ReleaseError
from tsubu_export.reference import recipe
from tsubu_export.release import ReleaseOptions
from tsubu_export.verify.run import verify_quickly
from tsubu_runtime import BundleError, Pipeline, RequestError
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.bundle.remedies import build_here

NAME = 'Füchse, "v2": 狐'


def export(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def lora(models, tmp_path_factory):
    generator, (rows, columns) = torch.Generator().manual_seed(0), models.dit.final_head.weight.shape
    tensors = {"final_head.lora_up.weight": (rows, 2), "final_head.lora_down.weight": (2, columns)}
    path = tmp_path_factory.mktemp("private") / "fox.safetensors"
    save_file({name: 0.2 * torch.randn(shape, generator=generator) for name, shape in tensors.items()}, path)
    return path


@pytest.fixture(scope="module")
def family(tiny_release, tiny_bundle, lora, tmp_path_factory):
    """The plain bundle, its sibling with an adapter, and what the sibling's build printed."""
    home = tmp_path_factory.mktemp("home")
    plain = shutil.copytree(tiny_bundle, home / "engines/small")
    options = ["--lora", f"{lora}:0.5", "--name", NAME, "--backend", "openvino", "--max-batch", 4]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        printed = export("build", *release_arguments(tiny_release), *options).output
    return plain, home / "engines/Füchse-v2-狐", printed


@pytest.fixture
def options(tiny_release):
    return BuildOptions(tiny_release, Path(), backend="openvino", max_batch=4)


def test_another_file_of_the_same_name_replaces_no_bundle(tiny_release, tiny_bundle, options, lora, tmp_path):
    out = shutil.copytree(tiny_bundle, tmp_path / "out")
    edit_manifest(out, lambda manifest: manifest["model"].update(name="small+fox", hash="0" * 10))
    edit_manifest(out, lambda manifest: manifest["model"]["digests"].update(adapters="another run's"))
    with pytest.raises(BuildError, match="holds other files of the same names; give these a --name"):
        build(replace(options, release=replace(tiny_release, loras=lora), out=out))


def test_an_empty_path_is_refused_and_the_home_folder_names_nothing():
    for empty in ({"weights": ""}, {"loras": ("",)}):
        with pytest.raises(ReleaseError, match="one is empty"):
            ReleaseOptions(**empty)
    assert titles.title(ReleaseOptions(weights="~/tunes/../model.safetensors"), None) == "small+model"


def test_a_remedy_names_the_model_and_its_adapter(family):
    remedy = build_here(family[1], Bundle(family[1]).manifest, "cpu")
    assert f"--model small --name {shlex.quote(NAME)} " in remedy and "--lora fox.safetensors:0.5 " in remedy


def test_an_adapter_redoes_only_the_dits_parts_and_shares_the_rest(family, tiny_bundle):
    plain, tuned, printed = family
    assert (plain / "manifest.json").read_bytes() == (tiny_bundle / "manifest.json").read_bytes()
    assert "Exporting the step" in printed and "Checking openvino" in printed
    assert not [word for word in ("encoder", "decoder", "VAE", "Writing") if word in printed]
    files = Bundle(tuned).manifest.files
    own = {name.partition("-")[2].split(".")[0] for name in files if (tuned / name).stat().st_nlink == 1}
    assert own == {"step", "dit-probes"}  # this adapter leaves the conditioner's bytes as they were


def test_only_a_stage_that_a_sibling_verified_in_this_very_setting_is_not_probed_again(family, tmp_path):
    plain, tuned, _ = family
    manifest = Bundle(tuned).manifest
    target = manifest.targets[0]

    def passed(folder=plain, fingerprint=target.verified_on[0], **changes):
        changed = manifest.model_copy(update=changes)
        return stages_verified_by([tmp_path / "absent", folder], changed, target, fingerprint)

    assert {"encoder", "decoder", "vae_encoder"} <= passed() and not {"conditioner", "step"} & passed()
    assert not passed(fingerprint="another processor") and not passed(built_by="99")
    assert not passed(probes=tuple(probe.model_copy(update={"limits": {}}) for probe in manifest.probes))
    edited = shutil.copytree(plain, tmp_path / "edited")
    edit_manifest(edited, lambda manifest: manifest.update(tolerance=0))
    assert not passed(edited)


def test_a_bundle_of_whole_weights_draws_what_they_do_in_pytorch(bundle_copy, options, models, cpu_pipe, monkeypatch):
    tuned, file, found = copy.copy(models), bundle_copy.with_name("tune.safetensors"), []
    tuned.dit = copy.deepcopy(models.dit)
    tuned.dit.final_head.weight.mul_(2)
    save_file(tuned.dit.state_dict(), file)

    def check(*arguments):
        found.extend(verify_quickly(*arguments))
        return found

    monkeypatch.setattr("tsubu_export.bundling.build.verify_quickly", check)
    build(replace(options, release=replace(options.release, weights=str(file)), out=file.with_suffix("")))
    # The other stages are those that its sibling verified.
    assert {finding.stage for finding in found} == {"conditioner", "start", "step", "update", "pipeline"}
    with Pipeline(file.with_suffix(""), "cpu") as pipe:
        jobs = pipe.plan("a fox", num_inference_steps=2, seed=1, tolerance=0)
        wanted = recipe.sample(tuned, jobs)
        assert relative(pipe.run(jobs, "latent").images, wanted) < 1e-4
    assert relative(cpu_pipe("a fox", **QUICK | {"output_type": "latent"}).images, wanted) > 0.01


def test_a_named_bundle_says_so_and_finds_its_adapter_again(family, lora, tmp_path, monkeypatch):
    plain, tuned, _ = family
    bundle = Bundle(tuned)
    with Pipeline(bundle, "cpu") as pipe:
        text = pipe("a fox", num_inference_steps=2).images[0].info["parameters"]
    assert f"Model: {json.dumps(NAME, ensure_ascii=False)}," in text and Bundle(plain).manifest.model.hash not in text
    assert not [path for path in tuned.rglob("*.json") if bytes(lora.parent) in path.read_bytes()]
    assert provenance.reopen(bundle).release.model_hash == bundle.manifest.model.hash

    source = provenance.reopen(bundle).release.options.source
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # another machine
    with pytest.raises(ReleaseError, match=r"built with --lora fox\.safetensors:0\.5"):
        provenance.reopen(bundle, source=source)
    with pytest.raises(ReleaseError, match=r"adapters are not those .* same scales"):
        provenance.reopen(bundle, source=source, loras=[str(lora)])
    assert provenance.reopen(bundle, source=source, loras=[f"{lora}:0.5"]).release.tuning.adapters


def test_tuned_weights_never_take_the_plain_bundles_place(family, options, lora):
    tuned = replace(options, release=replace(options.release, loras=(str(lora),)), out=family[0])
    with pytest.raises(BuildError, match=r"holds a bundle of the small model, not of small\+fox"):
        build(tuned)
    for name in ("small", " Small!", "base"):
        with pytest.raises(BuildError, match="kept for the release's own weights"):
            build(replace(tuned, name=name))
    with pytest.raises(BuildError, match=f"holds a bundle of the {NAME} model"):
        build(replace(options, out=family[1]))


@given(st.text(max_size=120))
def test_a_name_gives_one_folder_under_engines_or_is_refused(text):
    try:
        name = titles.title(ReleaseOptions(), text)
    except BuildError:
        return
    folder = titles.default_folder(name)
    assert folder.parent == Path("engines") and folder.name[0] not in ".-" and len(bytes(folder)) < 255
    assert name.isprintable()


def test_no_bundle_suffers_silently_from_its_siblings_fate(bundle_copy, options, lora, monkeypatch, caplog):
    monkeypatch.setattr("tsubu_export.bundling.build.verify_quickly", lambda *_: [])
    second, third = (
        replace(options, release=replace(options.release, loras=(f"{lora}:{n}",)), out=bundle_copy.with_name(n))
        for n in "23"
    )
    build(second)
    weights = stage_files(bundle_copy, "decoder")[1]
    with weights.open("rb+") as stream:
        stream.write(b"damage")
    with pytest.raises(BundleError, match="is damaged"):
        Bundle(second.out).check()
    build(third)  # takes nothing that is damaged
    assert f"{weights} is damaged" in caplog.text
    build(second)  # and the sound copy mends the others
    assert stage_files(second.out, "decoder")[1].samefile(stage_files(third.out, "decoder")[1])
    shutil.rmtree(bundle_copy)
    shutil.rmtree(third.out)
    assert Bundle(second.out).check()


def test_a_relative_of_the_same_default_size_lends_its_tolerance(models, tiny_bundle, monkeypatch):
    monkeypatch.setattr(parts, "choose_tolerance", lambda models, size, report, known: known)
    assert parts._write_tolerance(models, (128, 128), [Path("absent"), tiny_bundle], print, Path()) == 0.01
    assert parts._write_tolerance(models, (160, 96), [tiny_bundle], print, Path()) is None


def test_compare_puts_each_bundles_own_picture_in_its_cell(family, tmp_path):
    (tmp_path / "rows.csv").write_text("Prompt;seed;size\na fox;;\n狐 " + "x" * 500 + ";77;160x96\n")
    arguments = ["--prompts-file", tmp_path / "rows.csv", "--steps", 2, "--seed", 5, "--backend", "cpu"]
    export("compare", *family[:2], *arguments, "-o", tmp_path / "sheet.png")
    sheet, places = Image.open(tmp_path / "sheet.png"), []
    assert NAME in sheet.text["columns"] and "a fox (seed 5" in sheet.text["rows"]
    pixels = np.asarray(sheet)
    for bundle in family[:2]:
        with Pipeline(bundle, "cpu") as pipe:
            calls = (
                {"prompt": "a fox", "seed": 5},
                {"prompt": "狐 " + "x" * 500, "seed": 77, "width": 160, "height": 96},
            )
            for picture in (np.asarray(pipe(**QUICK | call | {"output_type": "pil"}).images[0]) for call in calls):
                corners = np.argwhere((pixels == picture[0, 0]).all(-1))
                height, width, _ = picture.shape
                places += [(y, x) for y, x in corners if np.array_equal(pixels[y : y + height, x : x + width], picture)]
    (top, left), (low, _), (_, right), last = places
    assert top < low and left < right and last == (low, right)


def test_compare_refuses_before_it_draws(family, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "size": "64x64"}')
    with pytest.raises(RequestError, match=r"rows\.jsonl, line 2: with .*small: .*64x64"):
        export("compare", *family[:2], "--prompts-file", tmp_path / "rows.jsonl", "-o", tmp_path / "out/sheet.png")
    assert not (tmp_path / "out").exists()
    with pytest.raises(RequestError, match="megapixels"):
        Sheet([("a", "")] * 8, [("b", "")] * 60, [(512, 512)] * 60)
