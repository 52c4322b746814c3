"""The rules for the Python package that check_layers.py enforces.

A module may import only its own layer and lower ones, and never in a circle. Only `_torch` may use
torch's private API or patch torch.
"""

import ast
import graphlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PACKAGE = "gradwire"
# The package's entries, lowest first. An entry may import itself and the rows before its own.
LAYERS = [
    ["_rank_events"],
    ["_built_for", "_exceptions", "_native"],
    ["_torch_series"],
    ["_extension"],
    ["_worker"],
    ["_torch"],
    ["_serialization"],
    ["rpc"],
    ["autograd", "observe"],
    ["nn", "optim", "_split"],
    ["_checkpoint"],
    ["_recovery"],
    ["__init__"],
    ["_cli"],
    ["__main__"],
    ["_compat"],  # `__init__` loads it by name, for `install()`
]
HEIGHTS = {entry: height for height, row in enumerate(LAYERS) for entry in row}

# The second is the redirection that a program asks for with `install()`.
MAY_USE_TORCH_INTERNALS = ("python/gradwire/_torch/", "python/gradwire/_compat/_redirect.py")
# Any other private attribute that the package does not define is taken for torch's.
OTHER_LIBRARIES_PRIVATE_NAMES = {
    "_dynamic_class_reduce",  # cloudpickle
    "_dynamic_function_reduce",
    "_keep_in_fp32_modules",  # transformers
    "_keep_in_fp32_modules_strict",
    "_exit",  # the standard library
    "_fields",
    "_getframe",
    "_replace",
    "_slotnames",
}
# A subclass that overrides one of these would otherwise count as its definition.
TORCH_PRIVATE_METHODS = {
    "_apply",
    "_call_impl",
    "_load_from_state_dict",
    "_named_members",
    "_save_to_state_dict",
    "_step_supports_amp_scaling",
    "_unscale_grads_",
}

_PRIVATE = re.compile(r"_(?!_)\w+")
_PRIVATE_TORCH_PATH = re.compile(r"torch(\.\w+)*\._(?!_)[\w.]+")
_ATTRIBUTE_FUNCTIONS = ("getattr", "hasattr", "setattr", "delattr")


class Source(NamedTuple):
    """A parsed module or stub."""

    file: Path
    tree: ast.Module

    @property
    def name(self) -> str:
        return ".".join(self.file.with_suffix("").parts[1:]).removesuffix(".__init__")

    @property
    def package(self) -> list[str]:
        return list(self.file.parts[1:-1])


def imports_in(node: ast.AST, package: list[str]) -> Iterator[tuple[int, str, str]]:
    """The line and module of each import that runs, with the name taken from the module."""
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = package[: len(package) + 1 - node.level] if node.level else []
        module = ".".join([*parents, *filter(None, [node.module])])
        yield from ((node.lineno, module, alias.name) for alias in node.names)
    only_for_hints = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in getattr(node, "orelse", []) if only_for_hints else ast.iter_child_nodes(node):
        yield from imports_in(child, package)


def entry_of(module: str) -> str:
    return [*module.split("."), "__init__"][1]


def import_faults(sources: list[Source]) -> Iterator[str]:
    modules = {source.name for source in sources}
    graph: dict[str, set[str]] = {}
    for source in sources:
        if (entry := entry_of(source.name)) not in HEIGHTS:
            yield f"{source.file}: {entry} is not in LAYERS"
            continue
        if source.file.suffix == ".pyi":
            continue
        for line, module, name in imports_in(source.tree, source.package):
            imported = f"{module}.{name}" if f"{module}.{name}" in modules else module
            if imported.partition(".")[0] != PACKAGE:
                continue
            graph.setdefault(source.name, set()).add(imported)
            other = entry_of(imported)
            if other != entry and HEIGHTS.get(other, len(LAYERS)) >= HEIGHTS[entry]:
                yield f"{source.file}:{line}: {entry} may not import {imported}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "these modules import in a circle: " + " -> ".join(reversed(error.args[1]))


def names_defined_in(source: Source) -> Iterator[str]:
    yield from source.name.split(".")
    for node in ast.walk(source.tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def names_imported_from_torch(source: Source) -> Iterator[str]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).partition(".")[0] == "torch":
                    yield alias.asname or alias.name.partition(".")[0]


def attribute_access(node: ast.AST) -> tuple[str, str, bool] | None:
    """The object, the attribute's name if that is a constant, and whether the access writes."""
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value), node.attr, not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Call) and (function := ast.unparse(node.func)) in _ATTRIBUTE_FUNCTIONS:
        owner, name = node.args[:2]
        text = str(name.value) if isinstance(name, ast.Constant) else ""
        return ast.unparse(owner), text, function in ("setattr", "delattr")
    return None


def torch_internals_in(source: Source, own_names: set[str]) -> Iterator[tuple[int, str]]:
    """The line of each use, and what the module does there."""
    from_torch = set(names_imported_from_torch(source))
    for line, module, name in imports_in(source.tree, source.package):
        if _PRIVATE_TORCH_PATH.fullmatch(path := f"{module}.{name}".rstrip(".")):
            yield line, f"use {path}"
    for node in ast.walk(source.tree):
        line = getattr(node, "lineno", 0)
        if isinstance(node, ast.Constant) and _PRIVATE_TORCH_PATH.fullmatch(str(node.value)):
            yield line, f"use {node.value!s}"
        elif isinstance(node, ast.FunctionDef) and node.name in TORCH_PRIVATE_METHODS:
            yield line, f"override {node.name}"
        elif access := attribute_access(node):
            owner, name, writes = access
            is_torchs = owner.partition(".")[0] in from_torch
            if writes and is_torchs:
                yield line, f"patch {owner}"
            elif _PRIVATE.fullmatch(name) and (is_torchs or name not in own_names):
                yield line, f"use {owner}.{name}"


def torch_faults(sources: list[Source]) -> Iterator[str]:
    defined = {name for source in sources for name in names_defined_in(source)}
    own_names = (defined - TORCH_PRIVATE_METHODS) | OTHER_LIBRARIES_PRIVATE_NAMES
    for source in sources:
        if not source.file.as_posix().startswith(MAY_USE_TORCH_INTERNALS):
            for line, action in sorted(torch_internals_in(source, own_names)):
                yield f"{source.file}:{line}: only _torch may {action}"


def python_faults() -> Iterator[str]:
    files = sorted(Path("python", PACKAGE).rglob("*.py*"))
    sources = [Source(f, ast.parse(f.read_text())) for f in files if f.suffix in (".py", ".pyi")]
    yield from import_faults(sources)
    yield from torch_faults(sources)
