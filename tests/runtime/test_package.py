"""The shape of the package: what it installs, and which way its imports run."""

import ast

import pytest

import tile
from tests.runtime.common import ROOT, run_python

SIBLINGS = {"interop", "lowering", "runtime"}
# The modules that gather public names, or are written on top of them.
FACADES = {"__init__.py", "__main__.py", "jax.py", "tune.py", "kernels"}
LAYERS = {
    "lowering": [
        "target",
        "program",
        "layouts",
        "notes",
        "ops",
        "analysis",
        "passes",
        "schedule",
        "emit",
        "libdevice",
        "llvm",
        "workarounds",
        "compiler",
        "cpu",
        "__init__",
    ],
    "runtime": [
        "forks memo terms driver cuda",
        "settings holding modules gpu",
        "binding",
        "compiling",
        "host",
        "cpu",
        "native",
        "launch",
        "export",
        "tracing",
        "kernel pickling",
        "arrays",
        "tuning",
        "xla",
        "__init__ command_line",
    ],
}


def place_of(folder):
    return ROOT / "tile" / ("" if folder == "tile" else folder)


def sources(folder):
    for path in place_of(folder).rglob("*.py"):
        if folder != "tile" or path.relative_to(ROOT / folder).parts[0] not in SIBLINGS | FACADES:
            yield path


def imported_parts(path, package="tile"):
    """The first name after `package` of each import."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).partition(f"{package}.") for alias in node.names)
            yield from (rest.split(".")[0] for before, _, rest in names if rest and not before)


@pytest.mark.parametrize("folder", ["tile", "lowering", "interop"])
def test_only_the_runtime_imports_its_siblings(folder):
    forbidden = SIBLINGS - {folder}
    assert [path for path in sources(folder) if forbidden & set(imported_parts(path))] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_each_layer_imports_only_those_before_it(folder):
    layers = {name: depth for depth, names in enumerate(LAYERS[folder]) for name in names.split()}
    for path in sources(folder):
        own = path.relative_to(place_of(folder)).parts[0].removesuffix(".py")
        for name in imported_parts(path, f"tile.{folder}"):
            assert layers[name] <= layers[own], f"{path} imports {name}"


def test_importing_loads_nothing_heavy():
    loaded = run_python("-c", "import sys, tile; print(*sys.modules)").split()
    assert not {"llvmlite.binding", "cuda.bindings", "ml_dtypes", "torch", "cupy", "jax"} & set(
        loaded
    )


def test_ready_kernels_use_only_public_names():
    for path in (ROOT / "tile" / "kernels").glob("*.py"):
        assert set(imported_parts(path)) <= {"kernels"}, path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") or node.attr.startswith("__"), path
                assert ast.unparse(node.value) != "tile" or node.attr in tile.__all__, path
