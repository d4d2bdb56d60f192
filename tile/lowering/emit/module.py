"""The LLVM module around a kernel's body: parameters, strings, attributes and line information."""

from __future__ import annotations

import re

from tile.dtypes import bool_
from tile.errors import Location, TileUnsupportedFeatureError
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.writer import Writer
from tile.lowering.notes import Notes
from tile.lowering.program import (
    TENSOR_MAP_ALIGNMENT,
    GridSlot,
    ScalarSlot,
    Slot,
    Specialisation,
    TensorMapSlot,
)
from tile.lowering.schedule.plan import Plan

SHARED_BASE = "%shared"
_PARAMETER_BYTES, _PARAMETER_BYTES_BEFORE_PTX_81 = 32764, 4096


class Module:
    def __init__(self, plan: Plan, specialisation: Specialisation, notes: Notes) -> None:
        # A prefix keeps names such as `vprintf` from meaning anything to LLVM or ptxas.
        self.entry = "tile_" + re.sub(r"[^A-Za-z0-9_]", "_", plan.roles[0].function.name)
        self.plan, self.specialisation, self.notes = plan, specialisation, notes
        self.writer = Writer()
        self.writer.entry.append(f"{SHARED_BASE} = ptrtoint ptr addrspace(3) @shared to i32")
        self._slots: dict[Slot, str] = {}
        self._strings: dict[str, str] = {}
        self._metadata: dict[str, str] = {}
        self._subprogram = ""

    def parameter(self, slot: Slot) -> str:
        """The LLVM name of a launch parameter. Only those that the body uses are passed."""
        return self._slots.setdefault(slot, f"%p{len(self._slots)}")

    def tensor_maps(self) -> list[str]:
        return [name for slot, name in self._slots.items() if not _is_small(slot)]

    def string(self, text: str) -> str:
        """A generic pointer to a constant C string."""
        name = self._strings.setdefault(text, f"@text{len(self._strings)}")
        return self.writer.pure(f"addrspacecast ptr addrspace(1) {name} to ptr")

    def zeroed(self, name: str, size: int) -> str:
        """The address of global memory that the module's launches share. It starts as zeros."""
        self.writer.declarations[name] = (
            f"@{name} = addrspace(1) global [{size} x i8] zeroinitializer, align 16"
        )
        return self.writer.pure(f"ptrtoint ptr addrspace(1) @{name} to i64")

    def _node(self, text: str) -> str:
        return self._metadata.setdefault(text, f"!{len(self._metadata) + 3}")

    def locate(self, loc: Location | None) -> None:
        """Attribute the instructions that follow to a line of the user's source."""
        if loc is None:
            return
        # ptxas reads only ASCII, and no quotes, in a file's name.
        path = re.sub(r'[^ -~]|["\\]', "_", loc.file)
        file = self._node(f'!DIFile(filename: "{path}", directory: "")')
        if not self._subprogram:
            unit = self._node(
                f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, "
                "emissionKind: DebugDirectivesOnly)"
            )
            self._subprogram = self._node(
                f'distinct !DISubprogram(name: "{self.entry}", file: {file}, line: {loc.line}, '
                f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {unit})"
            )
        scope = self._node(
            f"!DILexicalBlockFile(scope: {self._subprogram}, file: {file}, discriminator: 0)"
        )
        self.writer.suffix = (
            f", !dbg {self._node(f'!DILocation(line: {loc.line}, scope: {scope})')}"
        )

    def _check_size(self, slots: list[Slot]) -> None:
        """The line that asks for a later PTX, if the parameters or an instruction need one."""
        size = TENSOR_MAP_ALIGNMENT * bool(self.tensor_maps())  # at most, to align the first
        for slot in slots:
            size += -size % min(slot.size, 8) + slot.size
        if size > _PARAMETER_BYTES:
            raise TileUnsupportedFeatureError(
                f"the arguments of kernel `{self.plan.roles[0].function.name}` take {size} bytes, "
                f"and a launch can pass {_PARAMETER_BYTES}",
                hint="Pass many arrays as a list, and a large record in an array.",
            )
        self.writer.require_ptx(81 if size > _PARAMETER_BYTES_BEFORE_PTX_81 else 0)

    def finish(self, is_alone: bool) -> tuple[str, tuple[Slot, ...]]:
        """The module's text, and the parameters of its entry.

        ptxas cannot see that shared memory leaves a block alone, and would spill to fit a second.
        """
        body = self.writer.text()
        used = set(re.findall(r"%p\d+", body))
        slots = sorted((slot for slot, name in self._slots.items() if name in used), key=_is_small)
        self._check_size(slots)
        parameters = ", ".join(f"{_parameter_type(slot)} {self._slots[slot]}" for slot in slots)
        debug = f" !dbg {self._subprogram}" if self._subprogram else ""
        bounds = f'"nvvm.reqntid"="{self.plan.threads}"'
        if blocks := self.plan.blocks_per_sm or int(is_alone):
            bounds += f' "nvvm.minctasm"="{blocks}"'
        if (blocks := self.plan.blocks_in_cluster) > 1:
            bounds += f' "nvvm.cluster_dim"="{blocks},1,1"'
        lines = [
            'target triple = "nvptx64-nvidia-cuda"',
            "@shared = external addrspace(3) global [0 x i8], align 1024",
            *(_string_constant(name, text) for text, name in self._strings.items()),
            *self.writer.declarations.values(),
            f"define ptx_kernel void @{self.entry}({parameters}) #0{debug} {{",
            "entry:",
            body,
            "ret void",
            "}",
            f"attributes #0 = {{ convergent nounwind {bounds} }}",
            "attributes #1 = { convergent nounwind }",
            "!0 = distinct !{!0, !1}",
            '!1 = !{!"llvm.loop.unroll.disable"}',
            '!2 = !{i32 2, !"Debug Info Version", i32 3}',
            "!llvm.module.flags = !{!2}",
            *(["!llvm.dbg.cu = !{!4}"] if self._subprogram else []),
            *(f"{name} = {text}" for text, name in self._metadata.items()),
        ]
        return "\n".join(lines), tuple(slots)


def _is_small(slot: Slot) -> bool:
    return not isinstance(slot, TensorMapSlot) or slot.is_list


def _parameter_type(slot: Slot) -> str:
    if not _is_small(slot):
        return 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
    if isinstance(slot, ScalarSlot):
        return "i8" if slot.dtype is bool_ else llvm_type(slot.dtype)
    return "i32" if isinstance(slot, GridSlot) else "i64"


def _string_constant(name: str, text: str) -> str:
    data = text.encode(errors="replace") + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'{name} = private addrspace(1) constant [{len(data)} x i8] c"{escaped}"'
