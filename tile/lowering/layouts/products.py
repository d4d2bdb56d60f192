"""The register layouts of matrix products. Rows and columns are a tile's last two axes."""

from __future__ import annotations

from tile.ir.types import Shape
from tile.lowering.layouts.digits import (
    Digit,
    Digits,
    all_digits,
    axis_digits,
    copies,
    leading,
    radices,
    span,
    without,
)
from tile.lowering.layouts.registers import Layout, complete, deal
from tile.lowering.target import WARPGROUP

ROWS, COLUMNS = -2, -1


def steps(shape: Shape, axis: int, *sizes: int) -> Digits:
    return tuple(Digit(axis % len(shape), size) for size in sizes)


def accumulator_digits(shape: Shape) -> Digits:
    """The register digits of one 16x8 instruction, in the order of its operands."""
    return steps(shape, COLUMNS, 1) + steps(shape, ROWS, 8)


def accumulator(shape: Shape, warp: Digits) -> Layout:
    """The result of `mma.sync` and `wgmma`, 16x8 at a time. Each cell reads lane.register.

         column  0     1     2     3    ...   7
        row  0   0.0   0.1   1.0   1.1  ...   3.1
        row  1   4.0   4.1   5.0   5.1  ...   7.1
         ...
        row  8   0.2   0.3   1.2   1.3  ...   3.3

    A row lies in four neighbouring lanes, so a row sum takes two shuffles.
    """
    lane = steps(shape, COLUMNS, 2, 4) + steps(shape, ROWS, 1, 2, 4)
    return complete(shape, accumulator_digits(shape), lane, warp)


def depth(itemsize: int) -> int:
    """How far along K one tensor-core instruction goes: eight 32-bit words, or eight doubles."""
    return 8 * max(1, 4 // itemsize)


def left_digits(shape: Shape, itemsize: int) -> Digits:
    word = axis_digits((depth(itemsize) // 8,), 0)
    along_k = steps(shape, COLUMNS, *(digit.step for digit in word))
    return along_k + steps(shape, ROWS, 8) + steps(shape, COLUMNS, depth(itemsize) // 2)


def right_digits(shape: Shape, itemsize: int) -> Digits:
    word = axis_digits((depth(itemsize) // 8,), 0)
    return steps(shape, ROWS, *(digit.step for digit in word), depth(itemsize) // 2)


def _not_along(digits: Digits, shape: Shape, axis: int) -> Digits:
    return tuple(copies(d.radix) if d.axis == axis % len(shape) else d for d in digits)


def left_operand(result: Layout, shape: Shape, itemsize: int) -> Layout:
    """A in registers. For 16-bit data this is the accumulator's layout, so results chain."""
    word = depth(itemsize) // 8
    lane = steps(shape, COLUMNS, word, 2 * word) + steps(shape, ROWS, 1, 2, 4)
    return complete(
        shape, left_digits(shape, itemsize), lane, _not_along(result.warp, shape, COLUMNS)
    )


def right_operand(result: Layout, shape: Shape, itemsize: int) -> Layout:
    """B in registers, for `mma.sync`. Neighbouring columns come next, to share an `ldmatrix`."""
    word = depth(itemsize) // 8
    lane = steps(shape, ROWS, word, 2 * word) + steps(shape, COLUMNS, 1, 2, 4)
    return complete(
        shape, right_digits(shape, itemsize), lane, _not_along(result.warp, shape, ROWS)
    )


def scalar_operand(result: Layout, shape: Shape, k_axis: int, chunk: Digits) -> Layout:
    """What each thread needs of an operand to update its own results over one `chunk` of K."""
    lane, warp = (_not_along(digits, shape, k_axis) for digits in (result.lane, result.warp))
    whole = complete(shape, chunk, lane, warp)
    return whole.dropping(without(axis_digits(shape, k_axis % len(shape)), chunk))


def _outer_digits(shape: Shape, rows: int, columns: int) -> tuple[Digits, Digits, Digits]:
    """The batch digits, and those of the rows and columns beyond a block of the given size."""
    rank = len(shape)
    return (
        all_digits(shape, range(rank - 2)),
        tuple(digit for digit in axis_digits(shape, rank - 2) if digit.step >= rows),
        tuple(digit for digit in axis_digits(shape, rank - 1) if digit.step >= columns),
    )


def warpgroup_accumulator(shape: Shape, warps: int, least_columns: int = 64) -> Layout:
    """Four warps take 64 rows. Further warpgroups take more rows if there are any."""
    batch, rows, columns = _outer_digits(shape, 64, least_columns)
    groups = deal(batch + rows + columns[::-1], radices(warps // WARPGROUP))
    return accumulator(shape, steps(shape, ROWS, 16, 32) + groups)


def warp_accumulator(shape: Shape, warps: int, width: int) -> Layout:
    """Give each warp a block that is about `width` times as wide as it is high."""
    batch, rows, columns = _outer_digits(shape, 16, 8)
    by_size = sorted(rows + columns, key=lambda d: -d.step * (width if d in rows else 1))
    return accumulator(shape, deal(batch + tuple(by_size), radices(warps)))


def scalar_accumulator(shape: Shape, warps: int) -> Layout:
    """Give each thread blocks of up to 4x4, so that a few wide reads feed many multiply-adds."""
    batch, rows, columns = _outer_digits(shape, 1, 1)
    share = span(batch + rows + columns) // (32 * warps)
    across = leading((digit for digit in columns if digit.radix == 2), min(4, share))
    down = leading((digit for digit in rows if digit.radix == 2), min(4, share // span(across)))
    columns, rows = without(columns, across), without(rows, down)
    lane = deal(columns[:3] + rows + columns + batch, [2] * 5)
    rest = sorted(without(rows + columns, lane), key=lambda digit: digit.step, reverse=True)
    return complete(
        shape, across + down, lane, deal(without(batch, lane) + tuple(rest), radices(warps))
    )
