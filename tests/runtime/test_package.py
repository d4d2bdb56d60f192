"""The shape of the package: what it loads. The order of its imports is in pyproject.toml."""

import ast

import tile
from tests.runtime.common import ROOT, run_python


def imported_parts(path):
    """The first name after `tile` of each import."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).partition("tile.") for alias in node.names)
            yield from (rest.split(".")[0] for before, _, rest in names if rest and not before)


def test_importing_loads_nothing_heavy():
    loaded = run_python("-c", "import sys, tile; print(*sys.modules)").split()
    assert not {"llvmlite.binding", "cuda.bindings", "ml_dtypes", "torch", "cupy", "jax"} & set(
        loaded
    )


def test_ready_kernels_use_only_public_names():
    for path in (ROOT / "tile" / "kernels").glob("*.py"):
        assert set(imported_parts(path)) <= {"kernels"}, path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and not ast.unparse(node).startswith("torch."):
                assert not node.attr.startswith("_") or node.attr.startswith("__"), path
                assert ast.unparse(node.value) != "tile" or node.attr in tile.__all__, path
