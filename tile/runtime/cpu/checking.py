"""The interpreter with the checks of `tile.checked`: races between blocks, and broken promises."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tile.enums import ACQUIRES, RELEASES, MemoryScope
from tile.errors import TileBoundsError, TileRaceError
from tile.interop.view import ArrayView, overlapping_runs
from tile.ir.core import Function, Op
from tile.ops.arrays import FieldArray, RawArray
from tile.ops.debug import AssumeDivisible
from tile.ops.memory import Access, Atomic, IndexedAccess, Load, Store
from tile.ops.reductions import Fold
from tile.passes.origins import array_origins, written_parameters
from tile.runtime.binding.arguments import Argument
from tile.runtime.cpu.executor import Block, Triple, Wait
from tile.runtime.cpu.identities import check_identities
from tile.runtime.cpu.races import Event, History, Indices, Race, Shadow, Use


class Checker:
    """What the blocks of one checked launch share. The arguments are in host memory."""

    def __init__(self, function: Function, arguments: Sequence[Argument]) -> None:
        self.arguments = arguments
        self.origins = array_origins(function)
        self.history = History()
        views = [view for argument in arguments for view in argument.views]
        self.cell_bytes = _cell_bytes(function, views)

        # Memory is watched by address, since arguments may overlap. Reads alone cannot race.
        written = {view for k in written_parameters(function) for view in arguments[k].views}
        self.stretches: list[tuple[int, Shadow | None]] = []
        for run in overlapping_runs(views):
            cells = (run.high - run.low) // self.cell_bytes
            self.stretches.append((run.low, Shadow(cells) if written & {*run.views} else None))

    def start(self, block: Triple, grid: Triple) -> Block:
        self.history.begin_block()
        return _CheckedBlock(self, block, grid)

    def watch(self, op: Access, block: Block, addresses: Indices, writes: bool) -> None:
        """Take in the elements that `op` has just read or written."""
        if not addresses.size:
            return
        place = bisect_right(self.stretches, addresses[0], key=lambda stretch: stretch[0])
        low, shadow = self.stretches[place - 1]
        if shadow is None:
            return
        within = np.arange(op.array.dtype.itemsize // self.cell_bytes)
        cells = np.add.outer((addresses - low) // self.cell_bytes, within).ravel()
        is_atomic = op.scope in (MemoryScope.DEVICE, MemoryScope.SYS)
        event = Event(Use(writes, is_atomic), block.block, op.loc)

        if is_atomic and op.order in ACQUIRES:
            self.history.acquire(shadow, cells)
        if race := self.history.find_race(shadow, cells, event.use):
            raise _race_error(self._element(op, low + race.cell * self.cell_bytes), race, event)
        self.history.record(shadow, cells, event)
        if writes and not (is_atomic and op.reads):
            shadow.published[cells] = 0
        if writes and is_atomic and op.order in RELEASES:
            self.history.release(shadow, cells)

    def name(self, op: Access) -> str:
        return " or ".join(f"`{self.arguments[k].name}`" for k in sorted(self.origins[op.array]))

    def _element(self, op: Access, address: int) -> str:
        """An address in the user's terms, such as `out[3, 5]`."""
        for argument in (self.arguments[k] for k in sorted(self.origins[op.array])):
            for item, view in enumerate(argument.views):
                if (index := _index_at(view, address)) is not None:
                    name = f"{argument.name}[{item}]" if argument.is_list else argument.name
                    return f"`{name}[{', '.join(map(str, index)) or '()'}]`"
        return f"an element of {self.name(op)}"


class _CheckedBlock(Block):
    def __init__(self, checker: Checker, block: Triple, grid: Triple) -> None:
        super().__init__(block, grid)
        self.checker = checker

    def wait(self, reason: Wait) -> Iterator[Wait]:
        known = self.checker.history.known()
        yield reason
        self.checker.history.begin_block(known)

    def step(self, op: Op) -> Sequence[Any]:
        if isinstance(op, AssumeDivisible) and int(self[op.x]) % op.divisor:
            raise TileBoundsError(
                f"in block {self.block} the value is {self[op.x]}, which breaks the promise that "
                f"{op.divisor} divides it"
            )
        if isinstance(op, Fold) and not op.is_builtin:
            check_identities(op, self)
        if not isinstance(op, Access):
            return super().step(op)

        array = self[op.array]
        indices, active = self._lanes(op)
        inside = np.ones(active.shape, np.bool_)
        addresses = np.full(active.shape, array.ctypes.data, np.int64)
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            inside &= (index >= 0) & (index < extent)
            addresses += index * stride
        if not op.check_bounds and (active & ~inside).any():
            lane = tuple(np.argwhere(active & ~inside)[0])
            outside = tuple(int(np.broadcast_to(each, active.shape)[lane]) for each in indices)
            raise self._bounds_error(op, outside)

        results = super().step(op)
        writes = np.array(op.writes)
        if isinstance(op, Atomic) and op.kind == "cas":
            bits = f"u{array.itemsize}"
            writes = results[0].view(bits) == np.asarray(self[op.inputs[0]]).view(bits)
        self.checker.watch(op, self, addresses[active & inside & ~writes], writes=False)
        self.checker.watch(op, self, addresses[active & inside & writes], writes=True)
        return results

    def _lanes(self, op: Access) -> tuple[Sequence[Indices], Indices]:
        """The int64 indices along each axis, and the mask to whose shape they broadcast."""
        if isinstance(op, IndexedAccess):
            indices = [np.asarray(self[index], np.int64) for index in op.indices]
            return indices, np.asarray(self[op.mask])
        assert isinstance(op, Load | Store)
        shape = op.shape if isinstance(op, Load) else op.tile.shape
        runs = (self[start] + np.arange(n) for start, n in zip(op.offsets, shape, strict=True))
        return np.ix_(*runs), np.ones(shape, np.bool_)

    def _bounds_error(self, op: Access, index: tuple[int, ...]) -> TileBoundsError:
        name, shape = self.checker.name(op), self[op.array].shape
        access = f"block {self.block} {'writes' if op.writes else 'reads'}"
        if isinstance(op.array.op, RawArray):
            return TileBoundsError(
                f"{access} offset {index[0]} of the raw memory of {name}, which spans "
                f"{shape[0]} elements",
                hint="Raw memory has no bounds checks: switch such lanes off with `mask=`.",
            )
        return TileBoundsError(
            f"{access} element {index} of {'a view of ' if op.array.op else ''}{name}, "
            f"whose shape is {shape}",
            hint="`check_bounds=False` promises that every element is inside the array.",
        )


def _cell_bytes(function: Function, views: Sequence[ArrayView]) -> int:
    """The largest unit of memory that no access can split."""
    sizes = [n for view in views for n in (view.address, view.itemsize, *view.strides)]
    for op in function.body.walk():
        if isinstance(op, FieldArray):
            sizes += op.offset, op.dtype.itemsize, *op.strides
    return math.gcd(*sizes)


def _index_at(view: ArrayView, address: int) -> list[int] | None:
    """The index of an element that holds `address`, if it is easily found."""
    index, rest = [0] * len(view.shape), address - view.byte_range()[0]
    for axis in sorted(range(len(index)), key=lambda axis: -abs(view.strides[axis])):
        if stride := view.strides[axis]:
            steps = min(max(rest // abs(stride), 0), view.shape[axis] - 1)
            rest -= steps * abs(stride)
            index[axis] = steps if stride > 0 else view.shape[axis] - 1 - steps
    return index if view.size and 0 <= rest < view.itemsize else None


def _race_error(element: str, race: Race, later: Event) -> TileRaceError:
    def verb(event: Event) -> str:
        verb = "writes" if event.use.writes else "reads"
        return f"atomically {verb}" if event.use.is_atomic else verb

    earlier = race.earlier
    place = f" at {earlier.loc}{earlier.loc.excerpt()}" if earlier.loc else ""
    return TileRaceError(
        f"two blocks race on {element}: block {later.block} {verb(later)} it",
        later.loc,
        hint=f"and block {earlier.block} {verb(earlier)} it{place}\n"
        "  Give each block its own elements, use atomics, or order them by release and acquire.",
    )
