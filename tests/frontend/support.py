"""Translating kernels that tests write as text."""

import itertools
import linecache
import textwrap

import tile
from tile.frontend import Placeholder, translate
from tile.ir.types import ArrayType, ListType, TileType
from tile.passes.verifier import verify
from tile.records.dtypes import record_dtype

PRELUDE = """\
import contextlib, dataclasses, enum, functools, math, operator
import numpy as np
import tile
"""


@tile.struct
class Body:
    pos: tile.float32[3]
    mass: tile.float32

    def speed(self):
        return tile.sqrt(tile.sum(self.pos * self.pos, -1))


# What the parameters of `kernel_of` stand for.
PARAMETERS = {
    "a": Placeholder(ArrayType(tile.float32, 1)),
    "m": Placeholder(ArrayType(tile.float16, 2)),
    "ints": Placeholder(ArrayType(tile.int32, 1)),
    "arrays": Placeholder(ListType(tile.float32, ArrayType(tile.float32, 1))),
    "records": Placeholder(ArrayType(record_dtype(Body.dtype), 1)),
    "n": Placeholder(TileType(tile.int32)),
}

_COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")
_serial = itertools.count()


def define(source, **names):
    """Run source text as a notebook runs a cell, and return its globals."""
    file = f"<cell {next(_serial)}>/example.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(_COMPILED_PRELUDE, names)
    exec(compile(source, file, "exec"), names)
    return names


def kernel_of(body, outside="", **names):
    """The function `kernel` with this body, from line 2 on. `outside` follows it."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    source = f"def kernel({', '.join(PARAMETERS)}):\n{body}\n{textwrap.dedent(outside)}\n"
    return define(source, **names)["kernel"]


def ir_of(body, outside="", **names):
    function = translate(kernel_of(body, outside, **names), list(PARAMETERS.values()))
    verify(function)
    return function


def ops_of(function, kind):
    return [op for op in function.body.walk() if isinstance(op, kind)]
