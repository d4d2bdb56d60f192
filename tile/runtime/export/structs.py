"""C types for dtypes. A record becomes a struct whose layout the C compiler checks."""

from __future__ import annotations

import hashlib
import math
from typing import Any, NamedTuple

from tile.dtypes import DType, Kind, bool_, float32, float64, tfloat32
from tile.errors import TileUnsupportedFeatureError
from tile.records.dtypes import RecordType, overlapping_fields
from tile.runtime.export.names import Names


class CType(NamedTuple):
    name: str
    alignment: int


class Structs:
    """`definitions` has each struct once, after those that it holds."""

    def __init__(self, names: Names) -> None:
        self.definitions: list[str] = []
        self._names = names
        self._known: dict[tuple[str, type | None], CType] = {}

    def type_of(self, dtype: DType, fallback_name: str) -> CType:
        """A float that C lacks is the unsigned integer with its bits."""
        if isinstance(dtype, RecordType):
            if (key := (dtype.name, dtype.struct)) not in self._known:
                name = fallback_name if dtype.label == "record" else dtype.label
                self._known[key] = self._define(dtype, self._names.add(name))
            return self._known[key]
        plain: dict[Any, str] = {
            bool_: "bool",
            float32: "float",
            tfloat32: "float",
            float64: "double",
        }
        integer = f"{'' if dtype.kind is Kind.SIGNED else 'u'}int{8 * dtype.itemsize}_t"
        return CType(plain.get(dtype, integer), dtype.itemsize)

    def _define(self, record: RecordType, name: str) -> CType:
        fields = sorted(record.fields.values(), key=lambda field: field.offset)
        sizes = [field.dtype.itemsize * math.prod(field.shape) for field in fields]
        ends = [field.offset + size for field, size in zip(fields, sizes, strict=True)]
        if overlapping_fields(record) or any(map(int.__gt__, ends, (x.offset for x in fields[1:]))):
            raise TileUnsupportedFeatureError(f"fields of {name} overlap, so it is no C struct")
        types = [self.type_of(field.dtype, f"{name}_{field.name}") for field in fields]
        alignment = max(each.alignment for each in types)
        is_packed = record.itemsize % alignment or any(
            field.offset % each.alignment for field, each in zip(fields, types, strict=True)
        )
        alignment = 1 if is_packed else alignment

        members, checks, names = [], [f"sizeof({name}) == {record.itemsize}"], Names(name)
        own_names = [names.add(field.name) for field in fields]

        def pad(start: int, stop: int, natural: int) -> None:
            if start + -start % min(natural, alignment) != stop:
                members.append(f"uint8_t {names.add(f'padding_{start}')}[{stop - start}];")

        for field, own, kind, start in zip(fields, own_names, types, [0, *ends], strict=False):
            pad(start, field.offset, kind.alignment)
            tag = "struct " if isinstance(field.dtype, RecordType) else ""
            members.append(f"{tag}{kind.name} {own}{''.join(f'[{n}]' for n in field.shape)};")
            checks.append(f"offsetof({name}, {own}) == {field.offset}")
        pad(ends[-1], record.itemsize, alignment)

        lines = [f"typedef struct {name} {{", *(f"    {each}" for each in members), f"}} {name};"]
        if is_packed:
            lines = ["#pragma pack(push, 1)", *lines, "#pragma pack(pop)"]
        lines += [f'TILE_CHECK({each}, "{name} has the kernel\'s layout");' for each in checks]
        # The headers of several kernels may have the same struct.
        text = "\n".join(lines)
        guard = f"TILE_STRUCT_{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        self.definitions.append(f"#ifndef {guard}\n#define {guard}\n{text}\n#endif\n")
        return CType(name, alignment)
