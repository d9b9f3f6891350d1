"""Reads a release's files, naming the cause when one is missing or damaged."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tsubu_export.errors import ReleaseError

type Shape = tuple[int, ...]
JOIN = " + "  # between stored tensors that fill one role together
# No remedy deletes a file: it may be the only copy of someone's own work.
FRESH_COPY = "Mend it, or move it aside and download it again."
OWN_FILE = "Mend it in an editor."
OWN_TENSORS = "If it is still being written, wait; otherwise save it again, as safetensors."


@contextmanager
def reading(path: Path, problem: str, remedy: str = FRESH_COPY) -> Iterator[None]:
    """Turns a failure to read or parse `path` into a ReleaseError."""
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ReleaseError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        yield
    except FileNotFoundError as error:
        cause = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        advice = "" if remedy in (OWN_FILE, OWN_TENSORS) else ", or download the file"
        raise ReleaseError(f"{path} {cause}. Check the path{advice}.") from error
    except OSError as error:
        raise ReleaseError(f"Can't read {path}: {error.strerror or error}.") from error
    except (ValueError, RecursionError, SafetensorError) as error:
        raise ReleaseError(f"{path} {problem} ({error}). {remedy}") from error


def read_json(path: Path, remedy: str = FRESH_COPY) -> Any:
    with reading(path, "is not valid JSON", remedy):
        return json.loads(path.read_bytes())


def read_object(path: Path, remedy: str = FRESH_COPY) -> dict[str, Any]:
    document = read_json(path, remedy)
    if not isinstance(document, dict):
        raise ReleaseError(f"{path} must hold a JSON object, not a {type(document).__name__}. {remedy}")
    return document


@contextmanager
def open_tensors(path: Path, remedy: str = FRESH_COPY) -> Iterator[Any]:
    with reading(path, "is truncated or damaged", remedy), safe_open(path, framework="pt") as file:
        yield file


def read_shapes(path: Path, remedy: str = FRESH_COPY) -> dict[str, Shape]:
    """Reads the header alone, which also proves that the file has its full length."""
    with open_tensors(path, remedy) as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def check_values(tensors: Mapping[str, Tensor], stage: str, path: Path, pretrained: bool = False) -> None:
    """A matrix of a `pretrained` model can't be all zeros, as one that was never trained can."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ReleaseError(f"The {stage} tensor {name} in {path} is {tensor.dtype}. Use unquantized weights.")
        if not tensor.numel():
            raise ReleaseError(f"The {stage} tensor {name} in {path} is empty, as a sharded model saves it. Gather it.")
        # The extremes carry any NaN, and need no mask as large as the embedding table.
        extremes = torch.stack(torch.aminmax(tensor))
        if pretrained and tensor.ndim > 1 and not extremes.any():
            raise ReleaseError(
                f"The {stage} tensor {name} in {path} is all zeros, as an unfinished copy leaves it. {FRESH_COPY}"
            )
        if not extremes.isfinite().all():
            raise ReleaseError(f"The {stage} tensor {name} in {path} holds NaN or infinity. Use undamaged weights.")


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (never raises)


def own_tensor_file(place: Path, option: str, *usual: str) -> Path:
    """The safetensors file that a user names, or the one in the folder that they name."""
    path = Path(os.path.normpath(place.absolute()))
    if not exists(path):
        raise ReleaseError(f"{option}: there is no {path}. Check the path.")
    if path.is_dir():
        found = sorted(path.glob("[!.]*.safetensors"))
        found = [file for file in found if file.name in usual] or found or sorted(path.glob("adapter_model.bin"))
        if len(found) != 1:
            held = some(file.name for file in found) or "no .safetensors file"
            raise ReleaseError(f"{option}: the folder {path} holds {held}. Name one file.")
        (path,) = found
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".pkl"):
        raise ReleaseError(f"{option}: {path} is a pickle, which can run code when it is read. Save it as safetensors.")
    return path


def file_digest(path: Path) -> str:
    with reading(path, "is damaged"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def walk(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value of a JSON document, parents first, with the object keys that lead to it."""
    yield keys, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, (*keys, key))
    elif isinstance(value, list):
        for child in value:
            yield from walk(child, keys)


def some(names: Any, limit: int = 4) -> str:
    """The first few names, for a one-line message."""
    names = [str(name) for name in names]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
