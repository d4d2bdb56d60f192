"""Which way the imports of the language run."""

import ast
import graphlib
from pathlib import Path

import tile

ROOT = Path(tile.__file__).parent
FOLDERS = "ir", "records", "cutile", "ops", "passes", "library", "frontend"
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
} | {f"tile.{path.stem}": path for path in ROOT.glob("[a-z]*.py")}


def imported_by(module):
    """The modules of the language that it imports as it loads."""
    for node in ast.parse(SOURCES[module].read_text()).body:
        if isinstance(node, ast.ImportFrom):
            names = node.module, *(f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name for name in names if name in SOURCES)


def layer(module):
    """The plain modules come with the first of `FOLDERS`."""
    folder = module.split(".")[1]
    return FOLDERS.index(folder) if folder in FOLDERS else 0


def test_imports_run_one_way():
    imports = {module: set(imported_by(module)) for module in SOURCES}
    graphlib.TopologicalSorter(imports).prepare()
    assert [(a, b) for a in imports for b in imports[a] if layer(b) > layer(a)] == []
