"""A recipe as machine code, which needs no Python while it runs.

    int64_t start(const int64_t *words, const void *table);

It packs the parameters, encodes the tensor maps and launches, and returns 0 or the driver's
error. It checks no facts. Any number of threads may call it at once, with any context current.
`words_of` says what the words are.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tile.lowering.program import TENSOR_MAP_ALIGNMENT, ArrayFacts, Program, Recipe
from tile.runtime.driver import EntryPoints, TensorMap
from tile.runtime.gpu import Gpu
from tile.runtime.host.machine_code import machine_code
from tile.runtime.host.writer import WORD, HostWriter, address_of
from tile.runtime.launch.recipes import Inputs, launched_grid, slot_offsets, slot_value
from tile.runtime.terms import ArrayTerms, Number, Term

STREAM_WORD, OPERAND_WORD = 3, 4

_CONFIG_BYTES, _ATTRIBUTE_BYTES = 56, 72  # of CUlaunchConfig and CUlaunchAttribute
_PROGRAMMATIC_STREAM_SERIALISATION = 6


class Start(NamedTuple):
    """A C function of the words and of `table`, which returns 0 if all is well.

    `failed` is given any other result, and raises. If it is None, such a result means that nothing
    has run, so the launch can be made again in a way that says what is wrong.
    """

    address: int
    table: int
    owners: Any  # of the code, of the table, and of all that they refer to
    failed: Callable[[int], None] | None = None


def words_of(inputs: Inputs, stream: Number) -> list[Number]:
    """The grid's three extents, the stream, and then each operand.

    A scalar is one word, whose lowest bytes are its own. An array is its address, its extents,
    and its strides in bytes.
    """
    words = [*inputs.grid, stream]
    for operand in inputs.operands:
        is_scalar = isinstance(operand, int | Term)
        words += [operand] if is_scalar else [operand.address, *operand.shape, *operand.strides]
    return words


def native_launch(gpu: Gpu, program: Program) -> Start:
    """For a program with no lists. The GPU must be active. The result keeps the program loaded."""
    loaded, entries = gpu.load(program), gpu.driver.entry_points(gpu.ordinal)
    code = HostWriter(2)
    words, code.table_address = code.parameters
    inputs, stream = read_words(program, lambda index: code.load(words + WORD * index))

    before, status, end = code.variable(), code.variable(), code.label()

    def call(function: int, *arguments: Number) -> None:
        code.store(status, result := code.call(code.constant(function), *arguments, size=4))
        code.jump(end, result)

    context = code.constant(entries.context)
    call(entries.get_context, before)
    with code.when(code.load(before) != context):
        call(entries.set_context, context)
    grid = launched_grid(program, inputs.grid, code.constant(loaded.resident_blocks))
    config = _configuration(code, program, grid, stream)
    pointers = code.array(list(_packed(code, program, inputs, entries, call)))
    call(entries.launch, config, code.constant(loaded.function), pointers, 0)

    code.place(end)
    with code.when((code.load(before) != context) & (code.load(before) != 0)):
        code.call(code.constant(entries.set_context), code.load(before), size=4)
    code.leave(code.load(status))
    function, table = machine_code(code.text()), code.packed_table()
    return Start(function.address, address_of(table), (function, table, loaded, gpu))


def read_words(recipe: Recipe, word: Callable[[int], Term]) -> tuple[Inputs, Term]:
    """The inverse of `words_of`."""
    words = map(word, itertools.count())

    def take(count: int) -> list[Term]:
        return list(itertools.islice(words, count))

    *grid, stream = take(OPERAND_WORD)
    operands: list[Any] = []
    for parameter in recipe.parameters:
        (first,) = take(1)
        if isinstance(parameter.facts, ArrayFacts):
            rank = len(parameter.facts.stride_divisors)
            operands.append(ArrayTerms(first, take(rank), take(rank), parameter.itemsize))
        else:
            operands.append(first)
    return Inputs(operands, grid), stream


def _configuration(
    code: HostWriter, program: Program, grid: Sequence[Number], stream: Term
) -> Term:
    """A CUlaunchConfig. Programs that differ only in these numbers share their machine code."""
    config, attribute = code.buffer(_CONFIG_BYTES), code.buffer(_ATTRIBUTE_BYTES)
    threads, shared_bytes = code.constant(program.threads), code.constant(program.shared_bytes)
    for index, number in enumerate([*grid, threads, 1, 1, shared_bytes]):
        code.store(config + 4 * index, number, 4)
    for index, word in enumerate([stream, attribute, code.constant(program.starts_early)], 4):
        code.store(config + WORD * index, word)
    code.store(attribute, _PROGRAMMATIC_STREAM_SERIALISATION)
    code.store(attribute + WORD, 1)
    return config


def _packed(
    code: HostWriter,
    program: Program,
    inputs: Inputs,
    entries: EntryPoints,
    call: Callable[..., None],
) -> Iterator[Term]:
    """The address of each slot, once it is filled."""
    offsets, size = slot_offsets(program)
    parameters = code.buffer(size, TENSOR_MAP_ALIGNMENT)
    for slot, offset in zip(program.slots, offsets, strict=True):
        place, value = parameters + offset, slot_value(slot, inputs)
        if isinstance(value, TensorMap):
            arguments = value.encoder_arguments(code.array)
            call(entries.encode, place, *arguments)
        else:
            code.store(place, value, slot.size)
        yield place
