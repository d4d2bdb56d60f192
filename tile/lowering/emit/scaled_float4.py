"""Multiplies 4-bit floats by a few bfloat16 scales, in one instruction for each pair.

Unpacked, the floats are too small by a large power of two. The scales take that factor over, unless
one of a warp's would overflow. Either way the product is rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from tile.dtypes import DType, bfloat16, float4_e2m1fn
from tile.lowering.emit import packing
from tile.lowering.emit.fields import BitField, Element, Origins
from tile.lowering.emit.packed import Packer, float4_factor
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer
from tile.ops.pointwise import Cast

_FROM_TWO_UP = 0x40004000  # the highest bit of the exponent, in each half
_LEAST_RUN = 8  # of a thread's values for each scale


def float4_fields(
    origins: Origins, values: Sequence[Element], scales: Sequence[str]
) -> list[BitField]:
    """The bits of the values, if all were 4-bit floats, and their scales are few."""
    if len(set(scales)) * _LEAST_RUN > len(scales):
        return []
    made = map(origins.origin, values)
    codes = [x[1][0] for x in made if x and isinstance(x[0], Cast)]
    are_float4 = len(codes) == len(values) and all(x.tile.dtype is float4_e2m1fn for x in codes)
    return list(map(origins.pattern, codes)) if are_float4 else []


def scale_float4(
    writer: Writer, packer: Packer, fields: Sequence[BitField], scales: Sequence[str]
) -> list[str]:
    distinct = list(dict.fromkeys(scales))
    couples = ((distinct * 2)[i : i + 2] for i in range(0, len(distinct), 2))
    words = [Word(writer, *packing.pack(writer, bfloat16, couple)[0]) for couple in couples]
    is_large = Typed("i1", (reduce(or_, words) & _FROM_TWO_UP).test("ne", 0))
    (is_any_large,) = writer.ptx("vote.sync.any.pred $0, $1, -1;", is_large, outputs=["i1"])

    def multiply(
        unpack: Callable[[DType, BitField, BitField], str], factors: Sequence[str]
    ) -> list[Typed]:
        # Or LLVM would unpack before the branch, where nothing mixes with those instructions.
        sources = dict.fromkeys(field.word for field in fields)
        copies = {x: _hidden_copy(writer, x) for x in sources}
        own = [replace(field, word=copies[field.word]) for field in fields]
        pairs = zip(own[::2], own[1::2], packing.pack(writer, bfloat16, factors), strict=True)
        return [
            Typed("i32", packer.apply("mul", bfloat16, unpack(bfloat16, low, high), factor.name))
            for low, high, factor in pairs
        ]

    def usually() -> list[Typed]:
        raised = [packer.apply("mul", bfloat16, x.name, float4_factor(bfloat16)) for x in words]
        halves = packing.unpack(writer, bfloat16, raised, 2 * len(raised))
        return multiply(packer.tiny_float4, [halves[distinct.index(x)] for x in scales])

    products = writer.branch(is_any_large, lambda: multiply(packer.float4, scales), usually)
    return packing.unpack(writer, bfloat16, products, len(fields))


def _hidden_copy(writer: Writer, word: Typed) -> Typed:
    return Typed("i32", writer.hidden(word)) if word.type == "i32" else word
