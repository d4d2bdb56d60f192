"""Layouts of tiles that are held in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tile.ir.types import Shape
from tile.lowering.layouts.digits import (
    Digit,
    Digits,
    Renaming,
    all_digits,
    along,
    axis_digits,
    copies,
    leading,
    minor_first,
    place_values,
    radices,
    row_major,
    span,
    sums,
    without,
)

LANE_DIGITS = 5


@dataclass(frozen=True)
class Layout:
    """Which digits of a tile's index count registers, lanes and warps; least significant first."""

    shape: Shape
    register: Digits
    lane: Digits
    warp: Digits

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.register, self.lane, self.warp))

    @property
    def thread(self) -> Digits:
        return self.lane + self.warp

    @property
    def registers(self) -> int:
        """How many elements each thread holds."""
        return span(self.register)

    @property
    def has_copies(self) -> bool:
        return any(digit.is_copy for digit in self.thread)

    @cached_property
    def coordinates(self) -> list[tuple[int, ...]]:
        """For each register, the element that thread 0 holds there."""
        axes = [sums(self.register, along(axis)).tolist() for axis in range(len(self.shape))]
        return list(zip(*axes, strict=True)) if axes else [()]

    @cached_property
    def elements(self) -> NDArray[np.int64]:
        """The flat index of the element in each thread (row) and register (column)."""
        flat = row_major(self.shape)
        return np.add.outer(sums(self.thread, flat), sums(self.register, flat))

    def offsets(self, digits: Sequence[Digit]) -> list[int]:
        """How the register number changes as `digits` count. Those it lacks change nothing."""
        return list(_offsets(self.register, tuple(digits)))

    def groups(self, digits: Sequence[Digit]) -> list[list[int]]:
        """All the registers, in groups within which just `digits` count."""
        within = self.offsets(digits)
        firsts = self.offsets(without(self.register, digits))
        return [[first + offset for offset in within] for first in firsts]

    def renamed(self, shape: Shape, renaming: Renaming) -> Layout:
        """The layout of `shape` in which each thread holds the renamed elements.

        Threads whose digit has no new name hold copies, and digits that are new go to registers.
        """
        lane, warp = (
            tuple(renaming.get(digit, copies(digit.radix)) for digit in digits)
            for digits in (self.lane, self.warp)
        )
        kept = tuple(renaming[digit] for digit in self.register if digit in renaming)
        return Layout(shape, kept + without(all_digits(shape), kept + lane + warp), lane, warp)

    def dropping(self, digits: Sequence[Digit]) -> Layout:
        """What is left when `digits` have been folded away. The shape stays as a frame."""
        lane, warp = (
            tuple(copies(digit.radix) if digit in digits else digit for digit in part)
            for part in (self.lane, self.warp)
        )
        return Layout(self.shape, without(self.register, digits), lane, warp)

    def collecting(self, digits: Digits) -> Layout:
        """The layout in which each thread holds all values of `digits`, in its last digits."""
        rest = self.dropping(digits)
        return replace(rest, register=rest.register + digits)

    def run(self, axis: int, holders: Sequence[Digit]) -> Digits:
        """The lowest digits of `axis` that are all among `holders`: a run of neighbours."""
        digits = axis_digits(self.shape, axis)
        missing = (i for i, digit in enumerate(digits) if digit not in holders)
        return digits[: next(missing, len(digits))]

    def vector(self, axis: int | None, limit: int) -> Digits:
        """The digits of the longest vector along `axis`, up to `limit`, that one thread holds."""
        run = () if axis is None else self.run(axis, self.register)
        return leading((digit for digit in run if digit.radix == 2), limit)

    def __str__(self) -> str:
        parts = {"registers": self.register, "lanes": self.lane, "warps": self.warp}
        extents = {
            name: "x".join(
                str(span(d for d in digits if d.axis == axis and not d.is_copy))
                for axis in range(len(self.shape))
            )
            for name, digits in parts.items()
        }
        return ", ".join(f"{extent or 1} {name}" for name, extent in extents.items())


@lru_cache(maxsize=4096)
def _offsets(register: Digits, digits: Digits) -> list[int]:
    offsets: list[int] = sums(digits, place_values(register)).tolist()
    return offsets


def deal(candidates: Sequence[Digit], wanted: Sequence[int]) -> Digits:
    """For each wanted radix, the first candidate that has it; or copies, when none is left."""
    dealt: Digits = ()
    for radix in wanted:
        suitable = (digit for digit in without(candidates, dealt) if digit.radix == radix)
        dealt += (next(suitable, copies(radix)),)
    return dealt


def complete(shape: Shape, register: Digits, lane: Digits, warp: Digits) -> Layout:
    """A layout with the digits given, and the rest in registers.

    A tile may be too small for some of them. Threads then hold copies.
    """
    existing = all_digits(shape)
    register = tuple(digit for digit in register if digit in existing)
    lane, warp = (
        tuple(digit if digit in existing else copies(digit.radix) for digit in digits)
        for digits in (lane, warp)
    )
    return Layout(shape, register + without(existing, register + lane + warp), lane, warp)


@lru_cache(maxsize=1024)
def blocked(
    shape: Shape, warps: int, axis: int | None = None, vector: int = 1, shrinks: bool = True
) -> Layout:
    """The layout for global memory: a vector along `axis` per thread, then neighbouring lanes.

    Shape (4, 16) with vectors of 2 on one warp. Each cell reads lane.register:

         column  0     1     2     3    ...  15
        row  0   0.0   0.1   1.0   1.1  ...   7.1
        row  1   8.0   8.1   9.0   9.1  ...  15.1

    Warps prefer the other axes, so that a row can be reduced with shuffles alone. If the tile
    is too small to give every thread a vector, the vector `shrinks`.
    """
    axes = minor_first(len(shape), axis)
    digits = all_digits(shape, axes)
    binary = [digit for digit in digits if digit.radix == 2]
    share = max(1, span(binary) // (warps << LANE_DIGITS)) if shrinks else vector
    register = leading((digit for digit in binary if digit.axis == axis), min(vector, share))
    lane = deal(without(digits, register), [2] * LANE_DIGITS)
    rest = sorted(without(digits, register + lane), key=lambda digit: digit.axis == axes[0])
    return complete(shape, register, lane, deal(rest, radices(warps)))


def patches(shape: Shape, warps: int, axis: int | None, vector: int, lanes: int = 32) -> Layout:
    """Like `blocked`, but a thread's elements are neighbours along the other axes too.

    It then needs few elements around its patch, and few of a row and a column that cross there.
    A thread with a large patch leaves only so many `lanes` along `axis`.
    """
    axes = minor_first(len(shape), axis)
    binary = [digit for digit in all_digits(shape, axes) if digit.radix == 2]
    share = max(1, span(binary) // (warps << LANE_DIGITS))
    register = leading((digit for digit in binary if digit.axis == axis), min(vector, share))
    far = [d for d in binary if d.axis == axis and d.step >= span(register) * lanes]
    register += leading(reversed(far), share // span(register) ** 2) if lanes < 32 else ()
    by_reach = sorted(without(binary, register), key=lambda digit: (digit.axis == axis, digit.step))
    register = leading((*register, *by_reach), share)
    lane = deal(without(binary, register), [2] * LANE_DIGITS)
    rest = without(all_digits(shape, axes), register + lane)
    return complete(shape, register, lane, deal(rest, radices(warps)))


def across_warps(shape: Shape, warps: int, axis: int, components: int) -> Layout:
    """`axis` counts warps. A thread holds neighbours, and all of any axis of a few `components`."""
    others = without(all_digits(shape), ways := axis_digits(shape, axis))
    long = [digit for digit in reversed(others) if shape[digit.axis] > components]
    warp = deal((*ways, *long), radices(warps))
    lane = deal(without((*long, *ways, *others), warp), [2] * LANE_DIGITS)
    return complete(shape, (), tuple(reversed(lane)), warp)
