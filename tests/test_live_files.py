"""Files that change under a pipeline give the right picture or an error."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harms import HARMS
from tests.helpers import QUICK, stage_files
from tsubu_runtime import BundleError, Pipeline
from tsubu_runtime.bundle.folder import Bundle

# Other shapes than the first call's, so that OpenVINO goes back to the step's weights to compile it again.
LATER = QUICK | {"prompt": ["a sea", "a red fox"], "width": 160, "height": 96}


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("harm", HARMS)
def test_under_an_open_pipeline(tiny_bundle, bundle_copy, backend, harm):
    with Pipeline(tiny_bundle, backend) as pipe:
        wanted = pipe(**LATER).images
    with Pipeline(bundle_copy, backend) as pipe:
        pipe("a fox", **QUICK)
        if (maps := Path("/proc/self/maps")).exists():
            assert str(bundle_copy) not in maps.read_text(), "a mapped file that is cut short ends the process"
        embeddings = bundle_copy / pipe.manifest.embeddings.file
        for path in [path for path in bundle_copy.rglob("*") if path.is_file() and path != embeddings]:
            HARMS[harm](path)
        assert np.array_equal(pipe(**LATER).images, wanted)

        HARMS[harm](embeddings)  # the one file that is still read
        if harm != "deleted":
            with pytest.raises(BundleError, match=r"embeddings\.bin has changed since it was opened"):
                pipe(**LATER)
            shutil.copytree(tiny_bundle, bundle_copy, dirs_exist_ok=True)
        assert np.array_equal(pipe(**LATER).images, wanted)


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("harm", ["cut", "overwritten"])
def test_between_the_checksum_and_the_load(bundle_copy, monkeypatch, backend, harm):
    weights, real = stage_files(bundle_copy, "step", backend)[1], Bundle.file

    def file(self, name):
        if (path := real(self, name)) == weights:
            HARMS[harm](path)
        return path

    monkeypatch.setattr(Bundle, "file", file)
    with pytest.raises(BundleError, match=r"step\.onnx\.data has changed"):
        Pipeline(bundle_copy, backend)


def test_a_bundle_that_is_kept_checks_a_changed_file_again(bundle_copy):
    bundle = Bundle(bundle_copy)
    Pipeline(bundle, "cpu").close()
    HARMS["overwritten"](stage_files(bundle_copy, "decoder")[1])
    with pytest.raises(BundleError, match=r"decoder\.onnx\.data is damaged"):
        Pipeline(bundle, "cpu")
