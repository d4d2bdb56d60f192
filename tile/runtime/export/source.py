"""The C file: each variant's recipe as three functions, and the one that the header declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from tile.lowering.program import Program
from tile.runtime.binding.arguments import geometry
from tile.runtime.driver import TensorMap
from tile.runtime.export.interface import Interface
from tile.runtime.export.names import string_literal
from tile.runtime.export.variants import Variant
from tile.runtime.launch.native import read_words
from tile.runtime.launch.recipes import (
    conditions,
    launched_grid,
    slot_offsets,
    slot_value,
)
from tile.runtime.terms import ArrayTerms, Number, Term


class _Function:
    """Writes a C function of the words `w`. A term is defined just before its first use."""

    def __init__(self, program: Program) -> None:
        self.lines: list[str] = []
        self._terms: dict[str, Term] = {}  # by expression
        self._undefined: dict[str, tuple[str, Sequence[Number]]] = {}
        self.inputs, _ = read_words(program, lambda index: Term(self, f"w[{index}]"))

    def _term(self, pattern: str, *operands: Number) -> Term:
        expression = pattern.format(*map(_spelled, operands))
        if expression not in self._terms:
            self._terms[expression] = term = Term(self, f"t{len(self._terms)}")
            self._undefined[term.name] = expression, operands
        return self._terms[expression]

    def operate(self, symbol: str, left: Number, right: Number) -> Term:
        return self._term(f"{{}} {symbol} {{}}", left, right)

    def select(self, condition: Term, chosen: Number, otherwise: Number) -> Term:
        return self._term("{} ? {} : {}", condition, chosen, otherwise)

    def use(self, value: Number) -> str:
        if isinstance(value, Term) and value.name in self._undefined:
            expression, operands = self._undefined.pop(value.name)
            for operand in operands:
                self.use(operand)
            self.lines.append(f"const int64_t {value} = {expression};")
        return _spelled(value)

    def array(self, values: list[Number], size: int) -> str:
        kind = f"uint{8 * size}_t"
        return f"(const {kind}[]){{{', '.join(f'({kind}){self.use(x)}' for x in values)}}}"

    def text(self, head: str) -> str:
        return "\n    ".join([f"static {head} {{", "(void)w;", *self.lines]) + "\n}\n"


def _spelled(value: Number) -> str:
    if isinstance(value, Term | str):
        return str(value)
    return "INT64_MIN" if value == -(2**63) else f"({int(value)})" if value < 0 else str(int(value))


def _holds(variant: Variant, name: str) -> str:
    code = _Function(variant.program)
    needs = list(conditions(variant.program, code.inputs))
    for array in () if variant.serves_large else code.inputs.operands:
        needs += [each == 0 for each in geometry(array)] if isinstance(array, ArrayTerms) else []
    for need in needs:
        if need is not True:
            code.lines.append(f"if (!{code.use(need)}) return false;")
    code.lines.append("return true;")
    return code.text(f"bool {name}(const int64_t *w)")


def _grid(program: Program, name: str) -> str:
    code = _Function(program)
    grid = launched_grid(program, code.inputs.grid, Term(code, "resident"))
    code.lines.append("(void)resident;")
    for index, extent in enumerate(grid):
        code.lines.append(f"grid[{index}] = {code.use(extent)};")
    return code.text(f"void {name}(const int64_t *w, int64_t resident, int64_t *grid)")


def _start(program: Program, name: str) -> str:
    code, (offsets, size) = _Function(program), slot_offsets(program)
    code.lines.append(f"_Alignas(64) unsigned char data[{size + 1}];")
    for slot, offset in zip(program.slots, offsets, strict=True):
        value = slot_value(slot, code.inputs)
        if isinstance(value, TensorMap):
            kind, rank, address, *rest = map(code.use, value.encoder_arguments(code.array))
            arguments = [f"data + {offset}", kind, rank, f"(void *)(uintptr_t){address}", *rest]
            code.lines.append(f"TILE_TRY(cuTensorMapEncodeTiled({', '.join(arguments)}));")
        else:
            code.lines.append(f"tile_put(data + {offset}, {code.use(value)}, {slot.size});")
    code.lines.append(f"void *slots[] = {{{', '.join(f'data + {x}' for x in offsets or [0])}}};")
    code.lines.append("return cuLaunchKernelEx(config, function, slots, NULL);")
    return code.text(f"int {name}(const int64_t *w, const tile_config *config, void *function)")


def _variant_entry(variant: Variant, number: int, ptx: str) -> str:
    program, target = variant.program, variant.target
    fields = {
        "ptx": ptx,
        "entry": string_literal(program.entry),
        "arch": target.number,
        "is_for_one_arch": int(target.is_for_one_arch),
        "threads": program.threads,
        "blocks_in_cluster": program.blocks_in_cluster,
        "shared_bytes": program.shared_bytes,
        "starts_early": int(program.starts_early),
        **{each: f"tile_{each}_{number}" for each in ("holds", "grid", "start")},
    }
    return f"{{{', '.join(f'.{name} = {value}' for name, value in fields.items())}}},"


def _parts(interface: Interface, variants: Sequence[Variant]) -> Iterator[str]:
    yield f'/* This file is generated. See {interface.name}.h. */\n#include "{interface.name}.h"\n'
    yield Path(__file__).with_name("support.c").read_text()
    texts = dict.fromkeys(each.program.ptx for each in variants)
    ptx_names = {ptx: f"tile_ptx_{number}" for number, ptx in enumerate(texts)}
    for ptx, name in ptx_names.items():
        yield f"static const char {name}[] =\n{string_literal(ptx)};\n"
    for number, variant in enumerate(variants):
        yield _holds(variant, f"tile_holds_{number}")
        yield _grid(variant.program, f"tile_grid_{number}")
        yield _start(variant.program, f"tile_start_{number}")
    entries = (_variant_entry(x, i, ptx_names[x.program.ptx]) for i, x in enumerate(variants))
    yield "\n    ".join(["static tile_variant tile_variants[] = {", *entries]) + "\n};\n"
    yield "\n    ".join(
        [
            f"int {interface.name}({', '.join(interface.defined)}) {{",
            f"int64_t tile_words[{interface.words}] = {{tile_x, tile_y, tile_z}};",
            *interface.statements,
            f"return tile_launch(tile_variants, {len(variants)}, tile_words, tile_stream);\n}}\n",
        ]
    )


def source(interface: Interface, variants: Sequence[Variant]) -> str:
    """The function takes the first variant that suits the GPU and the arguments."""
    return "\n".join(_parts(interface, variants))
