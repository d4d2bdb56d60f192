"""A recipe followed in Python: a program's parameters as bytes, and the shape of its launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tile.lowering.program import AddressSlot, Program, Slot, TensorMapSlot
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid
from tile.runtime.driver import Bytes, Driver, Launch, TensorMap
from tile.runtime.gpu import Gpu
from tile.runtime.launch.recipes import Inputs, launched_grid, slot_offsets, slot_value, tensor_map
from tile.runtime.terms import ArrayTerms, Strided


def list_tables(
    driver: Driver, program: Program, arguments: Sequence[Argument]
) -> dict[Slot, Bytes]:
    """For each slot that is the address of a table, what that table holds."""
    tables: dict[Slot, Bytes] = {}
    for slot in program.slots:
        if isinstance(slot, AddressSlot | TensorMapSlot) and arguments[slot.parameter].is_list:
            views = arguments[slot.parameter].views
            if isinstance(slot, AddressSlot):
                rows = [(view.address, *view.shape, *view.strides) for view in views]
                tables[slot] = np.array(rows, np.int64).reshape(-1).view(np.uint8)
            else:
                maps = bytearray().join(driver.encode(tensor_map(slot, view)) for view in views)
                tables[slot] = np.frombuffer(maps, np.uint8)
    return tables


def scalar_bits(scalar: np.generic) -> int:
    """As a signed word, so that an integer that fits in one keeps its value."""
    is_signed = scalar.dtype.kind == "i" or scalar.dtype.itemsize == 8
    return int.from_bytes(scalar.tobytes(), "little", signed=is_signed)


def operand_of(argument: Argument) -> Strided | int:
    if argument.scalar is not None:
        return scalar_bits(argument.scalar)
    return ArrayTerms(0, [len(argument.views)], [], 0) if argument.is_list else argument.views[0]


def pack(
    gpu: Gpu,
    program: Program,
    arguments: Sequence[Argument],
    tables: dict[Slot, int],
    grid: Grid,
    stream: int,
) -> Launch:
    """`arguments` are in device memory, and so are the `list_tables`, at `tables`."""
    loaded, inputs = gpu.load(program), Inputs(list(map(operand_of, arguments)), grid)
    offsets, size = slot_offsets(program)
    parameters = bytearray(size)
    for slot, offset in zip(program.slots, offsets, strict=True):
        value = tables[slot] if slot in tables else slot_value(slot, inputs)
        parameters[offset : offset + slot.size] = (
            gpu.driver.encode(value)
            if isinstance(value, TensorMap)
            else (int(value) % 256**slot.size).to_bytes(slot.size, "little")
        )
    x, y, z = launched_grid(program, grid, loaded.resident_blocks)
    return Launch(
        loaded.function,
        (x, y, z),
        program.threads,
        program.shared_bytes,
        stream,
        parameters,
        offsets,
        program.starts_early,
    )
