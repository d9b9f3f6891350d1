"""Imports between the folders of both packages point one way."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("tsubu_export", "tsubu_runtime")


def folder_of(module):
    """A package's folder or loose module, or the package itself for a name in its `__init__`."""
    package, name, *_ = [*module.split("."), "__init__"]
    exists = (ROOT / package / name).is_dir() or (ROOT / package / f"{name}.py").exists()
    return f"{package}.{name}" if exists and name != "__init__" else package


def imported_by(path):
    """Also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    found = {}
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        folder = folder_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        others = {folder_of(name) for name in imported_by(path) if name.startswith(PACKAGES)} - {folder}
        found[folder] = found.get(folder, set()) | others
    return found


def test_there_is_no_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_runtime_imports_nothing_of_the_exporter(imports):
    runtime = {folder: others for folder, others in imports.items() if folder.startswith("tsubu_runtime")}
    assert "tsubu_runtime.backends" in runtime["tsubu_runtime.sampling"]
    assert [(folder, other) for folder in runtime for other in runtime[folder] if "tsubu_export" in other] == []


def test_the_reference_imports_nothing_that_it_judges(imports):
    assert imports["tsubu_export.model"] == set()
    assert imports["tsubu_export.reference"] == {"tsubu_export.model", "tsubu_export.release"}
    assert not imports["tsubu_export.release"] & {
        "tsubu_export.graphs",
        "tsubu_runtime.request",
        "tsubu_runtime.sampling",
    }
