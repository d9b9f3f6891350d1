"""The trained demo, through the real export and runtime."""

import json
import re
from pathlib import Path

import pytest

import tsubu_export
from scripts.demo.pictures import SCENES, colours_right, read_scene
from tests.helpers import command
from tsubu_runtime import Pipeline


def test_the_demo_is_small():
    assert sum(path.stat().st_size for path in Path(tsubu_export.__path__[0], "demo").rglob("*.*")) <= 8_000_000


@pytest.mark.parametrize(("width", "height"), [(None, None), (160, 96), (96, 160)])
def test_pictures_show_what_was_asked(demo_bundle, width, height):
    scenes = SCENES if width is None else SCENES[::4]
    with Pipeline(demo_bundle) as pipe:
        captions = [scene.caption for scene in scenes]
        pictures = pipe(captions, width=width, height=height, seed=7_000_000, output_type="np").images
    assert pictures.shape[1:3] == (height or 128, width or 128)
    pairs = list(zip(pictures, scenes, strict=True))
    assert sum(colours_right(*pair) for pair in pairs) >= 0.9 * len(pairs)
    assert sum(read_scene(picture).shape == scene.shape for picture, scene in pairs) >= len(pairs) * 2 / 3


@pytest.mark.thorough
def test_verify_passes_and_pictures_reach_35_db(demo_bundle):
    report = json.loads(command("tsubu-export", "verify", demo_bundle, "--json").stdout)
    pictures = [
        finding for finding in report["findings"] if (finding["stage"], finding["output"]) == ("pipeline", "pixels")
    ]
    assert report["passed"] and {finding["backend"] for finding in pictures} == {"openvino", "cpu"}
    assert min(finding["psnr"] for finding in pictures) >= 35


@pytest.mark.parametrize(("page", "pictures"), [("python.md", 4), ("editing.md", 5)])
def test_the_manuals_examples_run(demo_bundle, tmp_path, monkeypatch, page, pictures):
    (tmp_path / "engines").mkdir()
    (tmp_path / "engines/demo").symlink_to(demo_bundle)
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / page).read_text(), re.S):
        exec(example, {})
    assert len(list(tmp_path.glob("*.png"))) == pictures
