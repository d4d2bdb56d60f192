"""Loads an operand where it is used, when it reaches its product through a branch or round a loop.

    x = load(a, 0)                             at = 0
    for k:                                     for k:
        acc = mma(x, .., acc)          ->          acc = mma(load(a, at), .., acc)
        x = load(a, k + 1)                         at = k + 1

The scheduler then runs the load as far ahead as it likes. Whatever was done to the tile on every
path, such as a transpose or a cast, moves with the load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tile.enums import RELEASES
from tile.ir.builder import appending_to, emit
from tile.ir.core import Function, Op, Region, Value, Values
from tile.ir.rewrite import applied_to, rewrite
from tile.ir.types import TileType
from tile.lowering.analysis.dependence import Dependences, elementwise_sources
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.registers import is_matrix
from tile.lowering.notes import Notes, Obstacle
from tile.lowering.program import Specialisation
from tile.ops.control import Control, Loop
from tile.ops.creation import Iota, Literal
from tile.ops.matmul import Mma
from tile.ops.memory import Access, Gather, Load
from tile.ops.pointwise import Pointwise
from tile.ops.views import View
from tile.passes.dead_code import remove_dead_code

_MOST_OPS = 64
_UNLIKE = Obstacle(
    "it is made in different ways on different paths",
    "Carry or choose the index, and load the tile just before the product.",
)
_MAY_CHANGE = Obstacle(
    "its array may be written meanwhile",
    "Load it just before the product, or from an array that the kernel does not write.",
)


def sink_carried_loads(function: Function, specialisation: Specialisation, notes: Notes) -> None:
    while _sink_one(function, Facts(function, specialisation), notes):
        remove_dead_code(function)


def _sink_one(function: Function, facts: Facts, notes: Notes) -> bool:
    dependences = Dependences(function)
    products = [op for op in dependences.region if isinstance(op, Mma)]
    operands = [x for op in products for x in (op.a, op.b)]
    computing = [op for x in operands for op in elementwise_sources(x)]
    operands += [x for op in computing if isinstance(op, Pointwise | View) for x in op.operands]

    declined: dict[Op, Obstacle] = {}
    for web in _webs(function):
        if web.holders.keys().isdisjoint(operands):
            continue
        recipe = _Recipe(facts)
        if web.spans_release(dependences):
            recipe.obstacle = _MAY_CHANGE
        elif (build := recipe.unify(web.sources)) and recipe.reads:
            rewrite(function.body, lambda _: None, web.carry(recipe.leaves, build, dependences))
            return True
        declined |= dict.fromkeys(web.loads(), recipe.obstacle)
    for load, obstacle in declined.items():
        notes.decline(load, "an operand crosses a branch or a trip in registers", obstacle)
    return False


Leaves = dict[Values, Value]  # by the values that the sources have there, the one to use
Build = Callable[[Leaves], Value]


class _Recipe:
    """What several tiles have in common: the same ops, on scalars that may differ."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._builds: dict[Values, Build | None] = {}
        self.leaves: list[Values] = []
        self.reads = False
        self.obstacle = _UNLIKE  # if they cannot be unified

    def unify(self, values: Values) -> Build | None:
        if values not in self._builds:
            self._builds[values] = None
            self._builds[values] = self._unify(values) if len(self._builds) < _MOST_OPS else None
        return self._builds[values]

    def _unify(self, values: Values) -> Build | None:
        first, ops = values[0], [value.op for value in values if value.op]
        if len(set(values)) == 1:
            return lambda _: first
        if len({value.type for value in values}) > 1:
            return None
        kinds = {(type(op), *op.attributes.values()) for op in ops}
        is_alike = len(ops) == len(values) and len(kinds) == 1
        is_tile = isinstance(first.type, TileType) and bool(first.shape)
        if not is_tile and not (is_alike and isinstance(first.op, Literal)):
            self.leaves.append(values)
            return lambda leaves: leaves[values]
        if not is_alike or not all(map(self._may_sink, ops)):
            return None
        self.reads |= isinstance(first.op, Access)
        columns = list(zip(*(op.operands for op in ops), strict=True))
        operands = [each for column in columns if (each := self.unify(column))]
        if len(operands) < len(columns):
            return None

        def build(leaves: Leaves) -> Value:
            if values not in leaves:
                leaves[values] = emit(applied_to(ops[0], [each(leaves) for each in operands]))
            return leaves[values]

        return build

    def _may_sink(self, op: Op) -> bool:
        if isinstance(op, Load | Gather):
            if op.must_stay() or self._facts.groups(op.array) & self._facts.written:
                self.obstacle = _MAY_CHANGE
            return self.obstacle is not _MAY_CHANGE
        return isinstance(op, Pointwise | View | Literal | Iota)


class _Web:
    """Tiles that branches and loops merge: those that hold the result, and those that flow in."""

    def __init__(self) -> None:
        self.holders: dict[Value, Control] = {}
        self.columns: list[tuple[Control, Values, Values]] = []

    @property
    def sources(self) -> Values:
        flowing = (x for _, _, sources in self.columns for x in sources)
        return tuple(dict.fromkeys(x for x in flowing if x not in self.holders))

    def loads(self) -> list[Op]:
        """Those that make its matrices. A state that is computed from itself has none."""
        ops = [op for x in self.sources if is_matrix(x) for op in elementwise_sources(x)]
        is_state = any(isinstance(op, Mma) or self.holders.keys() & op.operands for op in ops)
        reads = (op for op in ops if isinstance(op, Load | Gather) and is_matrix(op.result))
        return [] if is_state else list(reads)

    def spans_release(self, dependences: Dependences) -> bool:
        """After a release, someone else may overwrite what was to be read before it."""
        ops = [inner for op in self.holders.values() for inner in op.walk()]
        ops += [op for x in self.sources for op in elementwise_sources(x)]
        places = [dependences.position[op] for op in ops]
        between = list(dependences.position)[min(places) : max(places) + 1]
        return any(isinstance(op, Access) and op.order in RELEASES for op in between)

    def carry(
        self, leaves: Sequence[Values], build: Build, dependences: Dependences
    ) -> dict[Value, Value]:
        """Merge the leaves too, and give the tile that each holder can be rebuilt as."""
        own = {x: tuple(leaf[i] for leaf in leaves) for i, x in enumerate(self.sources)}
        own |= {x: tuple(Value(leaf[0].type, x.op) for leaf in leaves) for x in self.holders}
        for op, holders, sources in self.columns:
            op.results += own[holders[-1]]
            if isinstance(op, Loop):
                op.initial += own[sources[0]]
                op.body.arguments += own[holders[0]]
            for region, source in zip(op.regions, sources[-len(op.regions) :], strict=True):
                region.yields += own[source]

        def rebuild(holder: Value, region: Region, place: int) -> Value:
            ops: list[Op] = []
            with appending_to(ops):
                tile = build(dict(zip(leaves, own[holder], strict=True)))
            region.ops[place:place] = ops
            return tile

        rebuilt = {}
        for holder, op in self.holders.items():
            outer = dependences.region[op]
            place = (outer, outer.ops.index(op) + 1) if holder.op else (op.regions[0], 0)
            rebuilt[holder] = rebuild(holder, *place)
        return rebuilt


def _webs(function: Function) -> list[_Web]:
    web_of: dict[Value, _Web] = {}
    for op in function.body.walk():
        for holders, sources in op.merges() if isinstance(op, Control) else ():
            assert isinstance(op, Control)
            web = _Web()
            web.holders, web.columns = dict.fromkeys(holders, op), [(op, holders, sources)]
            for other in dict.fromkeys(web_of[x] for x in holders + sources if x in web_of):
                web.holders |= other.holders
                web.columns += other.columns
            web_of |= {x: web for _, held, flowing in web.columns for x in held + flowing}
    return list(dict.fromkeys(web_of.values()))
