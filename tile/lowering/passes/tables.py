"""Computes tiles of constants while compiling, if they are dear, as an FFT's twiddles are."""

from __future__ import annotations

from collections.abc import Sequence

from tile.dtypes import Kind
from tile.ir.builder import emit
from tile.ir.core import Function, Op, Value
from tile.ir.rewrite import rewrite
from tile.lowering.analysis.free import Constants
from tile.ops.creation import Iota
from tile.ops.pointwise import Elementwise, Llvm, Pointwise
from tile.ops.tables import Lookup, Table
from tile.ops.views import reshaped

_MOST_ELEMENTS = 1 << 14


def tabulate_constants(function: Function) -> None:
    constants, tabulated = Constants(), set[Value]()

    def tabulate(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Pointwise) or not 1 < op.result.tile_type.size <= _MOST_ELEMENTS:
            return None
        is_wanted = _calls_library(op) or not tabulated.isdisjoint(op.operands)
        if not is_wanted or op.result.dtype.kind is not Kind.FLOAT:
            return None
        if (items := constants[op.result]) is None:
            return None
        looked_up = emit(Lookup(emit(Iota(items.size)), Table(items, op.result.dtype)))
        tabulated.add(result := reshaped(looked_up, op.result.shape))
        return [result]

    rewrite(function.body, tabulate)


def _calls_library(op: Pointwise) -> bool:
    found = isinstance(op, Elementwise) and op.function.code(op.inputs[-1].dtype)
    return bool(found and isinstance(found[0], Llvm) and "@__nv_" in found[0].text)
