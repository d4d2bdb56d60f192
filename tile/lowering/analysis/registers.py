"""The one model of registers: what tiles keep alive, and how much of that a thread has room for.

Only some points are measured: products, folds and the ends of loops. Between them, a chain of
elementwise ops runs an element at a time, and its intermediate tiles never exist whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tile.ir.core import Function, Op, Region, Value
from tile.ir.types import Shape, TileType
from tile.ir.uses import inputs
from tile.lowering.analysis.dependence import Dependences, is_loaded, users, viewed
from tile.lowering.analysis.engines import products_of, suits_tensor_cores, suits_warpgroups
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.sizes import tile_bytes
from tile.lowering.layouts import products
from tile.lowering.ops.pieces import Join, Piece
from tile.lowering.target import MOST_REGISTERS, REGISTER_FILE, WARP, WARPGROUP, Feature, Target
from tile.ops.control import Loop
from tile.ops.matmul import Mma
from tile.ops.memory import Load
from tile.ops.pointwise import Pointwise
from tile.ops.views import Broadcast, View

GROUP_THREADS = WARPGROUP * WARP
COMFORTABLE_REGISTERS = 128  # for tiles, where operands and addresses need registers too
BESIDE_TILES = 24  # registers for counters, addresses and the like
_MOST_FOR_TILES, _AMONG_TWELVE_WARPS, _CROWDED_REGISTERS = 208, 96, 192
# A producer's registers a thread, by the consumers' warpgroups: with TMA alone, and otherwise.
_PRODUCER_REGISTERS = {2: (40, 72), 3: (32, 56), 4: (24, 56)}
LEAST_REGISTERS = 24


def producer_registers(warps: int, copies_by_threads: bool) -> int:
    return _PRODUCER_REGISTERS[warps // WARPGROUP][copies_by_threads]


def consumer_registers(warps: int, producer: int, blocks: int = 1) -> int:
    """What a producer leaves. Registers move between whole warpgroups, in eights."""
    launched = REGISTER_FILE // blocks // WARP // (warps + WARPGROUP) // 8 * 8
    return (launched * (warps + WARPGROUP) - producer * WARPGROUP) // warps // 8 * 8


def tile_registers(warps: int, copies_by_threads: bool = False) -> int:
    """The registers that a consumer's thread has for tiles, on a target where registers move."""
    registers = MOST_REGISTERS
    if warps >= 2 * WARPGROUP:
        registers = consumer_registers(warps, producer_registers(warps, copies_by_threads))
    return min(registers - BESIDE_TILES, _MOST_FOR_TILES)


def fits_warpgroups(op: Mma, warps: int, target: Target) -> bool:
    """An accumulator in flight cannot spill."""
    if not suits_warpgroups(op, target) or warps % WARPGROUP:
        return False
    return products.warpgroup_accumulator(op.acc.shape, warps).registers <= tile_registers(warps)


def fits_registers(function: Function, target: Target, may_crowd: bool = False) -> bool:
    """Whether two warpgroups can hold the matrices that products and loops keep."""
    if any(suits_warpgroups(op, target) for op in products_of(function)):
        return peak_words(function) <= 2 * GROUP_THREADS * tile_registers(2 * WARPGROUP)
    if suits_twelve_warps(function, target):
        return True
    if may_crowd and fits_crowded(function, 2 * WARPGROUP, target):
        return True
    # The results of `mma.sync` cannot be cut into boxes, so an epilogue's inputs are loaded whole.
    points = (Mma, Load) if products_of(function) else ()
    return peak_words(function, points) <= 2 * GROUP_THREADS * COMFORTABLE_REGISTERS


def suits_twelve_warps(function: Function, target: Target) -> bool:
    """Whether so many should share the rows of `mma.sync`, which eight could not share evenly."""
    mmas = products_of(function)
    if target.has(Feature.WGMMA) or not (mmas and target.has(Feature.ASYNC_COPY)):
        return False  # copies through registers would leave too few
    if not all(op.acc.shape[-2] == 192 and suits_tensor_cores(op, target) for op in mmas):
        return False
    if not all(is_loaded(op.b) for op in mmas):
        return False  # as would an operand on its way to shared memory
    return peak_words(function, (Mma, Load)) <= 3 * GROUP_THREADS * _AMONG_TWELVE_WARPS


def fits_crowded(function: Function, warps: int, target: Target) -> bool:
    """Whether blocks of so many warps can do with the most registers that `mma.sync` leaves.

    That takes a multiprocessor with just eight warps, and operands that lie in shared memory. It is
    worth it, as a warp with twice the results reads far fewer operands for each.
    """
    mmas, threads = products_of(function), warps * WARP
    loaded = {viewed(x) for op in mmas for x in (op.a, op.b) if is_loaded(x)}
    return (
        bool(mmas)
        and target.has(Feature.ASYNC_COPY)
        and all(suits_tensor_cores(op, target) for op in mmas)
        and sum(map(tile_bytes, loaded)) < target.shared_bytes_of(2 * WARPGROUP // warps)
        and peak_words(function, ()) <= threads * COMFORTABLE_REGISTERS
        and peak_words(function, (Mma, Load)) <= threads * _CROWDED_REGISTERS
    )


def peak_words(
    function: Function, at: tuple[type[Op], ...] = (Mma,), only_matrices: bool = True
) -> int:
    """The most 32-bit words that a block's tiles take: after the ops `at`, and between trips."""
    model, peak = RegisterModel(function, 1, only_matrices=only_matrices), 0.0
    for region, kept in model.regions(function.body):
        pressure = Pressure(model, region, kept)
        for op in region.ops:
            pressure.define(op)
            if isinstance(op, Mma) and Mma in at:  # its operands are in use until it ends
                peak = max(peak, pressure.live - pressure.freed_by([op.acc]))
            elif isinstance(op, (*at, Loop)):
                peak = max(peak, pressure.live - pressure.freed_by(inputs(op)))
            pressure.use(inputs(op))
    return int(peak)


def is_matrix(value: Value) -> bool:
    return isinstance(value.type, TileType) and sum(extent > 1 for extent in value.shape) > 1


class RegisterModel:
    """The registers that each tile takes in a thread.

    Once layouts are known, `elements` has what a thread holds of each shape. Until then, tiles are
    taken to be spread evenly.
    """

    def __init__(
        self,
        function: Function,
        threads: int,
        elements: Mapping[Shape, int] | None = None,
        only_matrices: bool = False,
    ) -> None:
        self._threads, self._elements, self._only_matrices = threads, elements or {}, only_matrices
        self._holders: dict[Value, tuple[Value, ...]] = {}
        self.weightless = free_values(function) | _shared_operands(function)

    def elements(self, shape: Shape, size: int) -> float:
        return self._elements.get(shape) or size / self._threads

    def registers(self, holder: Value) -> float:
        return self.elements(holder.shape, holder.tile_type.size) * holder.dtype.itemsize / 4

    def holders(self, value: Value) -> tuple[Value, ...]:
        """The tiles whose registers hold a value. A view has none of its own."""
        if value not in self._holders:
            self._holders[value] = self._find_holders(value)
        return self._holders[value]

    def _find_holders(self, value: Value) -> tuple[Value, ...]:
        if not isinstance(value.type, TileType) or value.is_scalar or value in self.weightless:
            return ()
        op = value.op
        if isinstance(op, View | Piece):
            return self.holders(op.x)
        if isinstance(op, Pointwise):  # a piece of a sum is updated in place
            for x in op.operands:
                if isinstance(x.op, Piece) and x.type == value.type and x.op.x.op is None:
                    return self.holders(x)
        if isinstance(op, Join):
            return tuple(dict.fromkeys(x for piece in op.pieces for x in self.holders(piece)))
        return (value,) if is_matrix(value) or not self._only_matrices else ()

    def all_holders(self, values: Iterable[Value]) -> list[Value]:
        return [holder for value in values for holder in self.holders(value)]

    def regions(
        self, region: Region, kept: frozenset[Value] = frozenset()
    ) -> Iterator[tuple[Region, frozenset[Value]]]:
        """Each region, with the tiles from outside it that stay alive all through it."""
        yield region, kept
        live = set(self.all_holders(region.yields))
        for op in reversed(region.ops):
            live.difference_update(op.results)
            own = {x for inner in op.walk() for x in _definitions(inner)}
            needed = set(self.all_holders(inputs(op))) - own
            for inner in op.regions:
                repeated = _used_inside(self, inner) - own if isinstance(op, Loop) else set()
                yield from self.regions(inner, kept | live | repeated)
            live |= needed


def _definitions(op: Op) -> list[Value]:
    return [*op.results, *(x for region in op.regions for x in region.arguments)]


def _used_inside(model: RegisterModel, region: Region) -> set[Value]:
    return set(model.all_holders(x for op in region.ops for x in inputs(op)))


def _shared_operands(function: Function) -> set[Value]:
    """The tiles that only products will use, and will read from shared memory."""
    if not (mmas := products_of(function)):
        return set()
    dependences, takers = Dependences(function), users(function.body)

    def is_only_shared(value: Value, is_staged: bool) -> bool:
        def shares(user: Op | None) -> bool:
            if isinstance(user, View | Piece | Join) and not isinstance(user, Broadcast):
                return is_only_shared(user.result, is_staged)
            if not isinstance(user, Mma) or value is user.acc:
                return False
            made = viewed(value).op
            is_invariant = made is not None and dependences.loops(made) != dependences.loops(user)
            return is_staged or is_invariant or value is not user.a

        return all(map(shares, takers[value]))

    sources = {viewed(x) for op in mmas for x in (op.a, op.b)}
    return {x for x in sources if is_only_shared(x, is_loaded(x))}


class Pressure:
    """The registers in use while the ops of a region run, in any order."""

    def __init__(self, model: RegisterModel, region: Region, kept: frozenset[Value]) -> None:
        self._model = model
        used = [*(x for op in region.ops for x in inputs(op)), *region.yields]
        self._uses = Counter([*model.all_holders(used), *kept])
        inner, own = {x for op in region.walk() for x in _definitions(op)}, set(region.ops)
        self.live = sum(model.registers(x) for x in self._uses if x not in inner)
        for op in region.walk():  # what inner regions make and use up counts only in them
            for x in _definitions(op) if op not in own else _definitions(op)[len(op.results) :]:
                del self._uses[x]

    def copy(self) -> Pressure:
        twin = object.__new__(Pressure)
        twin._model, twin._uses, twin.live = self._model, self._uses.copy(), self.live
        return twin

    def is_live(self, tile: Value) -> bool:
        return any(self._uses[holder] > 0 for holder in self._model.holders(tile))

    def made_by(self, op: Op) -> float:
        own = (x for x in op.results if self._uses[x] and self._model.holders(x) == (x,))
        return sum(map(self._model.registers, own))

    def freed_by(self, values: Iterable[Value]) -> float:
        uses = Counter(self._model.all_holders(values))
        return sum(self._model.registers(x) for x, n in uses.items() if self._uses[x] == n)

    def define(self, op: Op) -> None:
        self.live += self.made_by(op)

    def use(self, values: Iterable[Value]) -> None:
        for holder in self._model.all_holders(values):
            self._uses[holder] -= 1
            if not self._uses[holder]:
                self.live -= self._model.registers(holder)
