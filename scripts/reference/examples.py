"""Runs an example on the interpreter, and writes its results beside its lines."""

import ast
import contextlib
import io
import linecache
import re
import textwrap
import typing

import numpy as np

import tile

# What an example may use with no introduction. The page shows those that it does.
TILES = {
    "v": "[3, -1, 2, 0]",
    "w": "[2, 2, 5, 1]",
    "f": "[0.25, 0.5, -0.75]",
    "g": "[1.0, 2.5, 4.0]",
    "m": "[[1, 2, 3], [4, 5, 6]]",
    "z": "[3 + 4j, -1j]",
}
ARRAYS = {"a": [10, 11, 12, 13, 14, 15], "b": [[0, 1, 2], [3, 4, 5]]}
_SEPARATOR = "\f"


def _print(value):
    if isinstance(value, tuple):
        print("(", end="")
        for place in tile.static_iter(range(len(value))):
            print(", " if place else "", end="")
            _print(value[place])
        print(")", end="")
    elif isinstance(value, tile.Tile) and value.dtype == tile.bool_:
        print("<", value, ">", sep="", end="")
    elif value is not None:
        print(value, end="")


def _show(value):
    _print(value)
    print(_SEPARATOR, end="")


def _tidied(printed):
    def as_bools(match):
        return match[1].replace("0", "False").replace("1", "True")

    text = re.sub(r"<([][01, ]+)>", as_bools, printed.strip())
    return re.sub(r"\d+\.\d{6}\b", lambda number: str(round(float(number[0]), 3)), text)


def _execute(source, names):
    file = f"<example {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)


def run_example(code, on_host):
    """The text to show. Each statement that is an expression gets its value as a comment."""
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    used = set() if on_host else used
    arrays = {name: np.int32(items) for name, items in ARRAYS.items() if name in used}
    lines = [f"# {name} is an int32 array of {ARRAYS[name]}" for name in arrays]
    lines += [f"{name} = tile.astile({items})" for name, items in TILES.items() if name in used]
    lines += code.strip().splitlines()

    shown = [node for node in ast.parse("\n".join(lines)).body if isinstance(node, ast.Expr)]
    showing = lines.copy()
    for node in shown:
        showing[node.lineno - 1] = "show((" + showing[node.lineno - 1]
        showing[node.end_lineno - 1] += "))"
    source, output = "\n".join(showing) + "\n", io.StringIO()
    names = {"__name__": "example", "np": np, "tile": tile, "typing": typing, "show": _show}
    with tile.device("interpreter"), contextlib.redirect_stdout(output):
        if on_host:
            _execute(source, names | {"show": lambda x: print(_on_host(x), end=_SEPARATOR)})
        else:
            _execute(f"def example({', '.join(arrays)}):\n{textwrap.indent(source, '    ')}", names)
            tile.kernel(names["example"])[1](*arrays.values())

    *results, _ = output.getvalue().split(_SEPARATOR)
    for node, result in zip(shown, map(_tidied, results), strict=True):
        lines[node.end_lineno - 1] += f"  # {result}" if result else ""
    changed = {name: x.tolist() for name, x in arrays.items() if x.tolist() != ARRAYS[name]}
    return "\n".join(lines + [f"# {name} is now {items}" for name, items in changed.items()])


def _on_host(value):
    if value is None:
        return ""
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)
