"""The exported function's parameters: how the header declares them, and how they become words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tile.dtypes import Kind
from tile.errors import TileUnsupportedFeatureError
from tile.frontend import Placeholder
from tile.ir.types import ArrayType, ListType
from tile.library.aggregates import split
from tile.records.dtypes import RecordType
from tile.records.structs import Struct
from tile.runtime.binding.arguments import Argument, Binding
from tile.runtime.export.names import Names, comment
from tile.runtime.export.structs import Structs
from tile.runtime.launch.native import OPERAND_WORD

MAX_ARRAYS = 64  # the code that looks for overlaps grows with the square of this

_HEADER = """\
/* The tile kernel {kernel}, for {archs}. This file is generated.
 * Compile {name}.c as C11, and link with the CUDA driver (-lcuda) of release 525 or later. */
#ifndef TILE_KERNEL_{name}
#define TILE_KERNEL_{name}

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef TILE_CHECK
#ifdef __cplusplus
#define TILE_CHECK static_assert
#else
#define TILE_CHECK _Static_assert
#endif
enum {{
    TILE_BAD_GRID = -1,     /* a negative extent, or more than 2^31 - 1 blocks */
    TILE_BAD_ARGUMENT = -2, /* a null or misaligned pointer, or an impossible extent or stride */
    TILE_NO_PROGRAM = -3    /* nothing was compiled that suits this GPU and these arrays */
}};
#endif

{definitions}
/* Queues the kernel on a CUstream of the current context. Any thread may call it.
 * It returns 0, one of the codes above, or the driver's CUresult. On failure nothing is launched.
 * An array is a device pointer, with extents and strides in host memory. Strides count elements,
 * and null stands for row-major ones. */
#ifdef __cplusplus
extern "C"
#endif
int {name}(
    {parameters});

#endif
"""


class Interface:
    """`binding` has the examples, and `written` says which of its arguments the kernel changes."""

    def __init__(self, name: str, binding: Binding, written: frozenset[int]) -> None:
        self.name, self._written = name, written
        self._names = Names(name, "stream", "grid_x", "grid_y", "grid_z")
        self._structs = Structs(self._names)
        self._declared = ["void *stream, int64_t grid_x, int64_t grid_y, int64_t grid_z"]
        self.defined = ["void *tile_stream, int64_t tile_x, int64_t tile_y, int64_t tile_z"]
        self.statements: list[str] = []  # which check the parameters and fill `tile_words`
        self.alignments: dict[int, int] = {}  # of each array's items, by its position
        self.words, self._position = OPERAND_WORD, 0
        for placeholder in _placeholders(binding.template):
            self._add(placeholder, binding.arguments[self._position])
        if len(self.alignments) > MAX_ARRAYS:
            raise TileUnsupportedFeatureError(
                f"an exported kernel takes at most {MAX_ARRAYS} arrays"
            )

    def _add(self, placeholder: Placeholder, argument: Argument) -> None:
        dtype, own = placeholder.type.dtype, f"tile_{self._position}"
        if isinstance(placeholder.type, ListType):
            raise TileUnsupportedFeatureError(
                f"argument '{argument.name}' is a list, which an exported kernel cannot take",
                hint="Pass a tuple of the arrays.",
            )
        if isinstance(placeholder.type, ArrayType):
            self._add_array(placeholder, placeholder.type.rank, argument.name, own)
        elif isinstance(dtype, RecordType):
            self._add_record(dtype, argument.name.removesuffix("[0]"), own)
        else:
            kind = self._structs.type_of(dtype, "").name
            is_narrow = dtype.kind & Kind.ANY_FLOAT and dtype.itemsize < 4
            self._declare(f"{kind} {{0}}", argument.name, own, f"{dtype} bits" if is_narrow else "")
            self._add_word(f"tile_bits(&{own}, sizeof {own}, {int(dtype.kind is Kind.SIGNED)})")

    def _declare(self, pattern: str, wanted: str, own: str, remark: str = "") -> None:
        suffixes = "", "_shape", "_strides"
        names = [
            self._names.add(wanted + x) for i, x in enumerate(suffixes) if f"{{{i}}}" in pattern
        ]
        self._declared.append(pattern.format(*names) + (f" /* {remark} */" if remark else ""))
        self.defined.append(pattern.format(*(own + each for each in suffixes)))

    def _add_word(self, value: str) -> None:
        self.statements.append(f"tile_words[{self.words}] = {value};")
        self.words, self._position = self.words + 1, self._position + 1

    def _refuse_if(self, condition: str) -> None:
        self.statements.append(f"if ({condition}) return TILE_BAD_ARGUMENT;")

    def _add_record(self, record: RecordType, wanted: str, own: str) -> None:
        kind = self._structs.type_of(record, f"{self.name}_{wanted}")
        self._declare(f"const {kind.name} *{{0}}", wanted, own, "in host memory")
        self._refuse_if(f"!{own}")
        for leaf in record.leaves:
            layout = f"{leaf.dtype.itemsize}, {int(leaf.dtype.kind is Kind.SIGNED)}"
            for offset in leaf.element_offsets:
                self._add_word(f"tile_bits((const char *){own} + {offset}, {layout})")

    def _add_array(self, array: Placeholder, rank: int, wanted: str, own: str) -> None:
        dtype = array.type.dtype
        kind = self._structs.type_of(dtype, f"{self.name}_{wanted}")
        is_record = isinstance(dtype, RecordType)
        pattern = f"{'' if self._position in self._written else 'const '}"
        pattern += f"{kind.name if is_record else 'void'} *{{0}}"
        pattern += ", const int64_t *{1}, const int64_t *{2}" if rank else ""
        extents = ", ".join(str(array.static_extents.get(axis, ":")) for axis in range(rank))
        remark = f"{kind.name if is_record else dtype}[{extents}]"
        remark += "".join(f", stride {i} is {n}" for i, n in array.static_strides.items())
        self._declare(pattern, wanted, own, remark)

        layout = f"{own}_shape, {own}_strides" if rank else "NULL, NULL"
        item = f"{rank}, {dtype.itemsize}, {kind.alignment}"
        self._refuse_if(f"!tile_array(tile_words + {self.words}, {own}, {layout}, {item})")
        in_bytes = {rank + axis: n * dtype.itemsize for axis, n in array.static_strides.items()}
        for index, value in (array.static_extents | in_bytes).items():
            self._refuse_if(f"tile_words[{self.words + 1 + index}] != {value}")
        self.alignments[self._position] = kind.alignment
        self.words, self._position = self.words + 1 + 2 * rank, self._position + 1

    def header(self, kernel: str, archs: Sequence[str], constants: Mapping[str, Any]) -> str:
        """The integers among the `constants` are named too, since the grid depends on them."""
        named = "".join(
            f"enum {{ {self._names.add(f'{self.name}_{name}')} = {int(value)} }};\n"
            for name, value in constants.items()
            if isinstance(value, int) and abs(value) < 2**31
        )
        return _HEADER.format(
            name=self.name,
            kernel=comment(kernel),
            archs=", ".join(archs),
            definitions="\n".join([*self._structs.definitions, named]),
            parameters=",\n    ".join(self._declared),
        )


def _placeholders(template: Sequence[Any]) -> Iterator[Placeholder]:
    for value in template:
        if isinstance(value, Placeholder):
            yield value
        elif not isinstance(value, Struct) and (parts := split(value)):
            yield from _placeholders(parts.items)
