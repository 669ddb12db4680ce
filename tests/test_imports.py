"""Imports run one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import opskit

PACKAGE = Path(opskit.__file__).parent
LAYERS = ["capture", "compositions", "trace", "schedule"]
LAYERS += ["frontend", "backends", "runtime", "ir", "kernels", "internals"]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(node):
    """The package's modules that `node` imports as it runs, in its functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    if isinstance(node, ast.ImportFrom):
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        return {name if name in MODULES else node.module for name in names} & MODULES.keys()
    return set().union(*map(imported_by, ast.iter_child_nodes(node)))


IMPORTS = {name: imported_by(ast.parse(path.read_text("utf-8"))) for name, path in MODULES.items()}


def folder(module):
    return [*module.split("."), ""][1]


def test_a_layer_imports_only_from_those_below_it():
    pairs = {(folder(name), folder(other)) for name in IMPORTS for other in IMPORTS[name]}
    assert ("frontend", "backends") in pairs
    upward = {(a, b) for a, b in pairs if a in LAYERS and b not in LAYERS[LAYERS.index(a) :]}
    assert upward == {
        *((layer, "containers") for layer in ("frontend", "capture")),
        *((layer, "random") for layer in ("capture", "trace")),
    }


def test_no_module_imports_itself_by_way_of_others():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()
