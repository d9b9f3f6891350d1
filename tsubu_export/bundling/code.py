"""A digest of the code that a function can reach, less its comments, docstrings and layout.

It follows names from one top-level definition to the next. A class counts whole, and is reached through the
annotations that mention it, so the digest is as complete as the source is typed.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("tsubu_export", "tsubu_runtime")


@dataclass
class _Module:
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    """Under "" are the statements that define no name, which could change any."""
    imports: dict[str, str] = field(default_factory=dict)
    """The dotted name that each imported one stands for."""


@functools.cache
def code_digest(dotted_name: str, root: Path = _ROOT) -> str:
    """`root` holds the packages."""
    sources, seen, waiting = set[str](), set[str](), [dotted_name]
    while waiting:
        if (reference := waiting.pop()) in seen:
            continue
        seen.add(reference)
        place, module, names = _locate(reference, root)
        if module is None:
            continue
        if not names:  # the module itself is passed around
            waiting += [f"{place}.{name}" for name in module.definitions]
            continue
        name, *attributes = names
        if origin := module.imports.get(name):
            sources.add(f"{place}: {name} = {origin}")
            waiting.append(".".join([origin, *attributes]))
        if name in module.definitions:
            statements = [*module.definitions.get("", []), *module.definitions[name]]
            sources.add(f"{place}: {[*map(ast.unparse, statements)]}")
            waiting += [f"{place}.{used}" for statement in statements for used in _uses(statement)]
    if not sources:
        raise LookupError(f"the source of {dotted_name} is not under {root}")
    return hashlib.sha256("\n".join(sorted(sources)).encode()).hexdigest()


def _locate(reference: str, root: Path) -> tuple[str, _Module | None, list[str]]:
    """The innermost module of ours that it names, and the names that follow."""
    place, *names = reference.split(".")
    module = _read(place, root) if place in _PACKAGES else None
    while module and names and names[0] not in module.definitions and (inner := _read(f"{place}.{names[0]}", root)):
        place, module = f"{place}.{names.pop(0)}", inner
    return place, module, names


@functools.cache
def _read(name: str, root: Path) -> _Module | None:
    base = root.joinpath(*name.split("."))
    path = next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)
    if path is None:
        return None
    tree, module = _WithoutDocstrings().visit(ast.parse(path.read_bytes())), _Module()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            module.imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                module.imports[alias.asname or package] = alias.name if alias.asname else package
    for statement in tree.body:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            for defined in _defined(statement) or [""]:
                module.definitions.setdefault(defined, []).append(statement)
    return module


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _uses(node: ast.AST) -> Iterator[str]:
    """Dotted names, each at its full length."""
    if dotted := _dotted(node):
        yield dotted
    else:
        for child in ast.iter_child_nodes(node):
            yield from _uses(child)


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
