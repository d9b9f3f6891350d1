"""A release that a test may change, and ways to change it."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load, save_file

from tsubu_export.release import ReleaseOptions, open_release
from tsubu_export.release.sources import DEMO_RELEASE


class Copy:
    def __init__(self, root):
        self.root = root
        self.snapshot = max(root.glob("*/snapshots/*"))
        self.weights = self.snapshot / "ema.safetensors"
        self.encoder = root / "artifacts/qwen-truncated"

    def open(self, **options):
        return open_release(ReleaseOptions(**{"model": self.snapshot.parts[-3], "source": str(self.root), **options}))

    def seal(self):
        names = ("ema.safetensors", "metadata.json")
        hashes = {name: hashlib.sha256((self.snapshot / name).read_bytes()).hexdigest() for name in names}
        (self.snapshot / "integrity.json").write_text(json.dumps(hashes))
        return hashes

    def edit(self, path, change):
        """Calls `change` on the tensors or the JSON of a file, saves the result and renews the hashes."""
        is_json = path.suffix == ".json"
        content = (json.loads if is_json else load)(path.read_bytes())
        change(content)
        path.unlink()  # loaded tensors may still map the old file
        if is_json:
            path.write_text(json.dumps(content, indent=1))
        else:
            save_file(content, path)
        self.seal()


@pytest.fixture
def copy(tiny_release, tmp_path):
    return Copy(Path(shutil.copytree(tiny_release.source, tmp_path / "release")))


@pytest.fixture
def demo(tmp_path):
    return Copy(Path(shutil.copytree(DEMO_RELEASE, tmp_path / "release")))


@pytest.fixture(autouse=True)
def private_drafts(tmp_path, monkeypatch):
    """Refusals write draft key maps to the temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
