"""Saving pictures, and the text that they carry."""

import copy
import io
import json
import pickle
import re
import resource

import numpy as np
import pytest
from PIL import Image

from tsubu_runtime import RequestError, png
from tsubu_runtime.bundle.folder import Bundle
from tsubu_runtime.cli.outputs import Destination
from tsubu_runtime.request.jobs import Planner


def limited(kind, value, action):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        return action()
    finally:
        resource.setrlimit(kind, before)


def test_a_save_that_fails_touches_no_other_file_and_leaves_none(tmp_path):
    (tmp_path / "fox.png").write_text("mine")
    destination = Destination(str(tmp_path / "fox.png"))
    for kind, remedy in ((resource.RLIMIT_NOFILE, "ulimit -n"), (resource.RLIMIT_FSIZE, "ulimit -f")):
        with pytest.raises(RequestError, match=remedy):
            limited(kind, 0, lambda: destination.save("fox", b"a picture"))
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"fox.png": "mine"}


@pytest.mark.parametrize("text", ["a fox", "un café 富士山"])
def test_every_save_has_the_parameters(text):
    image = png.to_image(np.zeros((4, 4, 3), np.float32), text)
    image.save(io.BytesIO(), "JPEG")
    for each in (image, image, pickle.loads(pickle.dumps(image)), copy.deepcopy(image)):
        each.save(stream := io.BytesIO(), "PNG")
        assert Image.open(stream).text == {"parameters": text}


def read_back(text):
    """By the rules of AUTOMATIC1111's web UI: lines are stripped, and the last has the settings."""
    *lines, last = [line.strip() for line in text.strip().split("\n")]
    start = next(index for index, line in enumerate(lines) if line.startswith("Negative prompt:"))
    negative = "\n".join(line.removeprefix("Negative prompt:").strip() for line in lines[start:])
    pairs = re.findall(r'([\w ]+): ("(?:[^"\\]|\\.)*"|[^,]*)(?:, |$)', last)
    return "\n".join(lines[:start]), negative, {k: json.loads(v) if v[0] == '"' else v for k, v in pairs}


TRICKY = ["", "Negative prompt: a sea", " \nNegative\tprompt:", "a\nNegative prompt: b", "Steps: 9, Seed: 5, Size: 1x1"]


@pytest.mark.parametrize("prompt", TRICKY)
def test_the_text_reads_back_as_the_same_request(tiny_bundle, prompt):
    bundle = Bundle(tiny_bundle)
    plan, name = Planner(bundle), 'mine, Seed: 3\n"x"'
    manifest = bundle.manifest.model_copy(update={"model": bundle.manifest.model.model_copy(update={"name": name})})
    for negative in TRICKY:
        (job,) = plan(prompt, negative, seed=1)
        *texts, settings = read_back(png.parameters(job, manifest, "cpu", "fp32"))
        (again,) = plan(*texts)
        assert (again.prompt, again.negative_prompt) == (job.prompt, job.negative_prompt)
        assert (settings["Steps"], settings["Seed"], settings["Model"]) == ("28", "1", 'mine, Seed: 3 "x"')
