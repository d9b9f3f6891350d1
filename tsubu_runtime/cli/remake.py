"""`--remake`: the settings that a picture says it was made with."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tsubu_runtime.bundle.manifest import MANIFEST, Manifest
from tsubu_runtime.bundle.manifest_file import read_manifest
from tsubu_runtime.bundle.tokenizer import tidy
from tsubu_runtime.cli.jobs.settings import Settings
from tsubu_runtime.cli.png_text import read_parameters
from tsubu_runtime.errors import BundleError, RequestError
from tsubu_runtime.request.jobs import parse_size, shown

_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "seed": ("Seed", int),
    "size": ("Size", parse_size),
    "steps": ("Steps", int),
    "cfg": ("CFG scale", float),
    "sampler": ("Sampler", str),
    "tolerance": ("Tolerance", float),
    "original_size": ("Original size", parse_size),
    "crop_top": ("Crop top", int),
    "crop_left": ("Crop left", int),
    "strength": ("Denoising strength", float),
}

logger = logging.getLogger("tsubu")


class Original:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._prompt, self._negative_prompt, self._fields = read_parameters(path)
        self.backend = tidy(f"{self._fields.get('Backend', '')} {self._fields.get('Precision', '')}")[:40] or None
        """And precision, where it says."""

    def find_bundle(self) -> Path | None:
        """One under ./engines that has its weights."""
        for manifest in sorted(Path("engines").glob(f"*/{MANIFEST}")):
            with contextlib.suppress(BundleError):
                if read_manifest(manifest.parent).model.hash == self._fields.get("Model hash"):
                    return manifest.parent
        return None

    def settings(self, manifest: Manifest, given: Mapping[str, Any]) -> Settings:
        """`given` overrules them."""
        self._require_inputs(given)
        # The first release wrote no tolerance, and ran every evaluation.
        own: dict[str, Any] = {"prompt": self._prompt, "negative_prompt": self._negative_prompt, "tolerance": 0.0}
        for name, (field, parse) in _FIELDS.items():
            if field in self._fields and name not in given:
                try:
                    own[name] = parse(self._fields[field])
                except ValueError:
                    raise RequestError(
                        f"{self._path} has {shown(self._fields[field])} for {field}; give --{name.replace('_', '-')}"
                    ) from None
        if "sampler" in own:
            names = {sampler.label: name for name, sampler in manifest.samplers.items()}
            own["sampler"] = names.get(own["sampler"], own["sampler"])
        if "Edit" not in self._fields:  # the web UIs have a strength for other things too
            own.pop("strength", None)
        if not manifest.takes("tolerance"):
            del own["tolerance"]
        self._warn_of_weights(manifest)
        return Settings(**{**own, **given})

    def _require_inputs(self, given: Mapping[str, Any]) -> None:
        """Those that a PNG's text can't hold."""
        edit = self._fields.get("Edit")
        needed = ["image", "mask"] if edit == "inpainting" else ["image"] if edit else []
        if not given.keys() >= set(needed):
            options = " and ".join(f"--{name}" for name in needed)
            raise RequestError(f"{self._path} is an edit, and doesn't hold what it started from; give {options} again")
        if "Seed" not in self._fields and "seed" not in given:
            raise RequestError(f"{self._path} was made from latents, not a seed; give --seed for a picture like it")

    def _warn_of_weights(self, manifest: Manifest) -> None:
        theirs, ours = self._fields.get("Model hash"), manifest.model
        if theirs != ours.hash:
            named = tidy(f"{self._fields.get('Model', 'unnamed')}, hash {theirs or 'unknown'}")[:120]
            logger.warning(
                "%s was made with other weights (%s) than this bundle's (%s, hash %s), so the picture will differ",
                *(self._path, named, ours.name, ours.hash),
            )
