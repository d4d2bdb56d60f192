"""Elements as the raw words that memory instructions, shuffles and tensor cores take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from tile.dtypes import DType, bool_, uint8, uint16, uint32
from tile.lowering.emit.scalar import llvm_type
from tile.lowering.emit.words import Word
from tile.lowering.emit.writer import Typed, Writer, operand_list

UNSIGNED: dict[int, DType] = {1: uint8, 2: uint16, 4: uint32}  # by their bytes


def word_types(dtype: DType, count: int) -> list[str]:
    """The registers that hold `count` elements. PTX has none of 8 bits."""
    size = count * dtype.itemsize
    width = 8 if dtype.itemsize == 8 else 4 if size >= 4 else 2
    return [f"i{8 * width}"] * max(1, size // width)


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype is bool_ else llvm_type(dtype)


def _convert(writer: Writer, instruction: str, source: str, name: str, target: str) -> str:
    return name if source == target else writer.pure(f"{instruction} {source} {name} to {target}")


def pack(writer: Writer, dtype: DType, elements: Sequence[str]) -> list[Typed]:
    types = word_types(dtype, len(elements))
    each = len(elements) // len(types)
    return [
        Typed(type, _pack_word(writer, dtype, tuple(elements[i * each : (i + 1) * each]), type))
        for i, type in enumerate(types)
    ]


def _pack_word(writer: Writer, dtype: DType, elements: tuple[str, ...], word: str) -> str:
    def build() -> str:
        if dtype.itemsize == 1 and (moved := _moved_in_pairs(writer, dtype, elements)):
            return moved
        stored = _stored_type(dtype)
        values = [_convert(writer, "zext", llvm_type(dtype), x, stored) for x in elements]
        if len(values) == 1:
            return _convert(
                writer, "zext" if stored == "i8" else "bitcast", stored, values[0], word
            )
        type, vector = f"<{len(values)} x {stored}>", "poison"
        for i, value in enumerate(values):
            vector = writer.pure(f"insertelement {type} {vector}, {stored} {value}, i32 {i}")
        return _convert(writer, "bitcast", type, vector, word)

    return writer.once(("packed", dtype, elements), build)


def _moved_in_pairs(writer: Writer, dtype: DType, elements: tuple[str, ...]) -> str | None:
    """Two or four bytes as a word, if they are already side by side in twos."""
    halves = []
    for first, second in zip(elements[::2], elements[1::2], strict=False):
        place = place_of(writer, first)
        if not place or place_of(writer, second) != (place[0], place[1] + 8, place[2]):
            return None
        source = Word(writer, *place[0]) >> place[1]
        halves.append(_convert(writer, "trunc", source.type, source.name, "i16"))
    return pack(writer, uint16, halves)[0].name if halves else None


def place_of(writer: Writer, element: str) -> tuple[Typed, int, int] | None:
    """The word that a narrow element was unpacked from, its first bit, and the bits in use."""
    place: tuple[Typed, int, int] | None = writer.recall(("place", element))
    return place


def unpack(writer: Writer, dtype: DType, words: Sequence[str], count: int) -> list[str]:
    stored, word, each = _stored_type(dtype), word_types(dtype, count)[0], count // len(words)
    elements: list[str] = []
    for name in words:
        if each == 1:
            values = [
                _convert(writer, "trunc" if stored == "i8" else "bitcast", word, name, stored)
            ]
        else:
            type = f"<{each} x {stored}>"
            vector = _convert(writer, "bitcast", word, name, type)
            values = [writer.value(f"extractelement {type} {vector}, i32 {i}") for i in range(each)]
        if dtype is bool_:
            values = [writer.value(f"icmp ne i8 {value}, 0") for value in values]
        else:
            writer.known["packed", dtype, tuple(values)] = name
            for i, value in enumerate(values if dtype.itemsize < 4 else ()):
                bits = 8 * dtype.itemsize
                writer.known["place", value] = Typed(word, name), i * bits, each * bits
        elements += values
    return elements


def _suffix(size: int, words: int) -> str:
    return f"{f'.v{words}' if words > 1 else ''}.b{8 * size // words}"


def _operands(first: int, count: int) -> str:
    return operand_list(first, count) if count > 1 else f"${first}"


def load(
    space: str,
    address: Word,
    offset: int,
    dtype: DType,
    count: int,
    when: str = "true",
    otherwise: Sequence[str] = (),
) -> list[str]:
    """Read `count` elements with one instruction; threads that do not read get `otherwise`."""
    writer, types = address.writer, word_types(dtype, count)
    suffix = _suffix(count * dtype.itemsize, len(types))
    text = f"ld.{space}{suffix} {_operands(0, len(types))}, [${len(types)}+{offset}];"
    if when == "true":
        words = writer.ptx(text, address, outputs=types)
    else:
        words = writer.ptx(text, address, updates=pack(writer, dtype, otherwise), when=when)
    return unpack(writer, dtype, words, count)


def store(
    space: str,
    address: Word,
    offset: int,
    dtype: DType,
    elements: Sequence[str],
    when: str = "true",
) -> None:
    words = pack(address.writer, dtype, elements)
    suffix = _suffix(len(elements) * dtype.itemsize, len(words))
    text = f"st.{space}{suffix} [$0+{offset}], {_operands(1, len(words))};"
    address.writer.ptx(text, address, *words, when=when)


def shuffle(writer: Writer, dtype: DType, element: str, mode: str, lane: Word) -> str:
    """An element as another lane of the warp holds it."""

    def exchange(half: str) -> str:
        intrinsic = f"llvm.nvvm.shfl.sync.{mode}.i32"
        return writer.call("i32", intrinsic, "i32 -1", f"i32 {half}", lane.typed, "i32 31")

    ((type, word),) = pack(writer, dtype, [element])
    if type == "i64":
        halves, moved = _convert(writer, "bitcast", type, word, "<2 x i32>"), "poison"
        for i in range(2):
            half = exchange(writer.value(f"extractelement <2 x i32> {halves}, i32 {i}"))
            moved = writer.value(f"insertelement <2 x i32> {moved}, i32 {half}, i32 {i}")
        word = _convert(writer, "bitcast", "<2 x i32>", moved, type)
    else:
        word = _convert(
            writer, "trunc", "i32", exchange(_convert(writer, "zext", type, word, "i32")), type
        )
    return unpack(writer, dtype, [word], 1)[0]


def _per_register(dtype: DType, count: int) -> int:
    each = max(1, 4 // dtype.itemsize)
    return 1 if dtype is bool_ or count % each else each


def to_registers(writer: Writer, dtype: DType, elements: Sequence[str]) -> list[Typed]:
    """A tile as it should cross a branch: packed, or each narrow element would take a register."""
    if _per_register(dtype, len(elements)) == 1:
        return [Typed(llvm_type(dtype), element) for element in elements]
    return pack(writer, dtype, elements)


def from_registers(writer: Writer, dtype: DType, count: int, names: Iterator[str]) -> list[str]:
    """The reverse of `to_registers`. It takes as many `names` as that gave."""
    held = list(islice(names, count // _per_register(dtype, count)))
    return held if len(held) == count else unpack(writer, dtype, held, count)
