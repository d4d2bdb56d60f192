"""Layouts of tiles that are held in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from tile.ir.types import Shape
from tile.lowering.layouts.digits import (
    Digit,
    Digits,
    Renaming,
    Weight,
    all_digits,
    axis_digits,
    copies,
    leading,
    minor_first,
    place_values,
    span,
    without,
)
from tile.lowering.layouts.registers import Layout
from tile.lowering.program import VECTOR_BYTES

BANK_BYTES = 128  # all 32 banks, once
SWIZZLE_ROWS = 8
SWIZZLE_PERIOD = SWIZZLE_ROWS * BANK_BYTES  # hardware swizzles need this alignment
MAX_BOX_EXTENT = 256


@dataclass(frozen=True)
class SharedLayout:
    """Elements lie densely in the order of `digits`, fastest first, and are then swizzled.

    Each pair in `swizzle` names a bit of the byte offset, and a lower bit that it flips. Both
    belong to binary digits that come before any odd one, so the flips can be applied to the sum.
    """

    shape: Shape
    itemsize: int
    digits: Digits
    swizzle: tuple[tuple[int, int], ...] = ()

    @property
    def bytes(self) -> int:
        return span(self.digits) * self.itemsize

    @cached_property
    def weight(self) -> Weight:
        """How many bytes a digit moves, before the swizzle."""
        return place_values(self.digits, self.itemsize)

    def offset(self, coordinates: tuple[int, ...]) -> int:
        """Where an element lies before the swizzle."""
        digits = (digit for digit in self.digits if not digit.is_copy)
        return sum(coordinates[d.axis] // d.step % d.radix * self.weight(d) for d in digits)

    def swizzled(self, offset: int) -> int:
        for source, target in self.swizzle:
            offset ^= ((offset >> source) & 1) << target
        return offset

    def renamed(self, shape: Shape, renaming: Renaming) -> SharedLayout:
        """Digits that have no new name leave gaps: this is then a part of the whole."""
        digits = tuple(renaming.get(digit, copies(digit.radix)) for digit in self.digits)
        while digits and digits[-1].is_copy:
            digits = digits[:-1]
        return replace(self, shape=shape, digits=digits)

    def piece(self, shape: Shape) -> SharedLayout:
        """The layout of any aligned box of this shape, from its own first element on."""
        return self.renamed(shape, {digit: digit for digit in all_digits(shape)})

    @property
    def alignment(self) -> int:
        """What TMA and the tensor cores need of the address of a layout that `panels` made."""
        return SWIZZLE_ROWS * self.swizzle_bytes or BANK_BYTES

    @property
    def minor_axis(self) -> int:
        return self.digits[0].axis if self.digits else 0

    @property
    def swizzle_bytes(self) -> int:
        """For a layout made by `panels`: the row length that names its swizzle, or 0."""
        return VECTOR_BYTES << len(self.swizzle) if self.swizzle else 0


def dense(shape: Shape, itemsize: int) -> SharedLayout:
    """Row-major, for code that computes its own addresses."""
    return SharedLayout(shape, itemsize, all_digits(shape))


def panel_box(shape: Shape, itemsize: int, minor: int) -> tuple[Digits, Digits]:
    """The digits across one panel, which is at most 128 bytes wide, and the digits down it."""
    binary = (digit for digit in axis_digits(shape, minor) if digit.radix == 2)
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1 and axis != minor]
    down = axis_digits(shape, long_axes[-1]) if long_axes else ()
    return leading(binary, BANK_BYTES // itemsize), down


def panels(shape: Shape, itemsize: int, minor: int) -> SharedLayout:
    """The layout that TMA writes and tensor cores read, with `minor` as the contiguous axis.

    The tile is cut into panels of up to 128 bytes by all its rows. Each row's 16-byte chunks are
    rotated by XOR, so that a column of chunks meets every bank:

        row 0   0 1 2 3 4 5 6 7
        row 1   1 0 3 2 5 4 7 6
        row 2   2 3 0 1 6 7 4 5   ...
    """
    across, down = panel_box(shape, itemsize, minor)
    rest = without(axis_digits(shape, minor), across)
    rest += without(all_digits(shape), across + down + rest)
    return SharedLayout(
        shape, itemsize, across + down + rest, panel_swizzle(across, down, itemsize)
    )


def widest_boxes(shape: Shape, itemsize: int, minor: int) -> SharedLayout:
    """With no swizzle, a panel may be as wide as TMA allows. Fewer copies then move the tile."""
    digits = all_digits(shape, minor_first(len(shape), minor))
    across = leading(axis_digits(shape, minor), MAX_BOX_EXTENT)
    beyond = without(axis_digits(shape, minor), across)
    if span(across) * itemsize % BANK_BYTES:
        return SharedLayout(shape, itemsize, digits)
    return SharedLayout(shape, itemsize, without(digits, beyond) + beyond)


def panel_swizzle(across: Digits, down: Digits, itemsize: int) -> tuple[tuple[int, int], ...]:
    chunks = span(across) * itemsize // VECTOR_BYTES if span(down) % SWIZZLE_ROWS == 0 else 0
    return tuple((7 + i, 4 + i) for i in range(max(chunks, 1).bit_length() - 1))


def exchange(source: Layout, target: Layout, itemsize: int, skipped: Digits) -> SharedLayout:
    """A layout that `source` writes and `target` reads, both without bank conflicts.

    The lowest digits are a vector that both hold in registers. The next fill the banks with the
    lanes that write together. Lanes that read together, but lie above those, each flip a bank digit
    that the readers do not use. `skipped` digits are left out, to be moved in separate rounds.
    """
    everything = without((d for d in source.register + source.thread if not d.is_copy), skipped)
    common = (digit for digit in _binary(everything) if digit in source.register)
    vector = leading((d for d in common if d in target.register), VECTOR_BYTES // itemsize)
    vector_bytes = span(vector) * itemsize
    together = (BANK_BYTES // max(vector_bytes, 4)).bit_length() - 1
    writers, readers = _binary(source.lane[:together]), _binary(target.lane[:together])

    order = tuple(dict.fromkeys(vector + writers + readers + _binary(everything) + everything))
    return _spread_over_banks(SharedLayout(source.shape, itemsize, order), vector, readers)


def for_reader(source: Layout, target: Layout, itemsize: int) -> SharedLayout:
    """A layout of which each of `target`'s warps reads one run, in the widest vectors.

    That suits a reader on another multiprocessor, which may hold only a piece of the tile. Lanes
    that write together, but lie above the banks, each flip a bank digit that they do not use.
    """
    vector = leading(_binary(target.register), VECTOR_BYTES // itemsize)
    everything = all_digits(source.shape)
    order = vector + _binary(target.lane) + _binary(everything) + everything
    layout = SharedLayout(source.shape, itemsize, tuple(dict.fromkeys(order)))
    written = span(takewhile(source.register.__contains__, vector)) * itemsize
    writers = _binary(source.lane[: (BANK_BYTES // max(written, 4)).bit_length() - 1])
    return _spread_over_banks(layout, vector, writers)


def _binary(digits: Digits) -> Digits:
    return tuple(digit for digit in digits if digit.radix == 2 and not digit.is_copy)


def _spread_over_banks(layout: SharedLayout, vector: Digits, lanes: Digits) -> SharedLayout:
    """Swizzled, so that `lanes` meet different banks and `vector` stays whole."""

    def bit(digit: Digit) -> int:
        return layout.weight(digit).bit_length() - 1

    others = _binary(without(layout.digits, vector))
    banks = [digit for digit in others if 4 <= layout.weight(digit) < BANK_BYTES]
    above = [digit for digit in lanes if layout.weight(digit) >= BANK_BYTES]
    pairs = zip(above, without(banks, lanes), strict=False)
    return replace(layout, swizzle=tuple((bit(high), bit(low)) for high, low in pairs))
