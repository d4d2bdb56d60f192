"""Keeps a sum of matrix products in the tensor core's own accumulator, however it is spelled.

Implied roundings to 16 bits between the products of one sum are dropped, which makes it more
accurate. An explicit cast is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tile.dtypes import DType, Kind, bfloat16, float16, float32
from tile.enums import RoundingMode
from tile.ir.builder import append, emit
from tile.ir.core import Function, Op, Region, Value
from tile.ir.rewrite import clone, rewrite
from tile.ir.uses import use_counts
from tile.ops.control import Loop
from tile.ops.matmul import Mma
from tile.ops.pointwise import Cast, Elementwise, ImpliedCast, apply
from tile.passes.identities import uniform_literal


def fold_accumulators(function: Function) -> bool:
    """Apply the rewrites to simplified IR, and say whether any did apply."""
    changes = [
        _Folder(function).apply(rule) for rule in (_Folder.add, _Folder.chain, _Folder.carry)
    ]
    return any(changes)


class _Folder:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.uses = use_counts(function.body)
        regions = [function.body, *(inner for op in function.body.walk() for inner in op.regions)]
        self.homes: dict[Op | None, Region] = {
            op: region for region in regions for op in region.ops
        }

    def apply(self, rule: Callable[[_Folder, Op], Sequence[Value] | None]) -> bool:
        replaced: dict[Value, Value] = {}
        if any(isinstance(op, Mma) for op in self.homes):
            rewrite(self.function.body, partial(rule, self), replaced)
        return bool(replaced)

    def product(self, value: Value) -> Mma | None:
        """The product that a value is, perhaps rounded to 16 bits, if nothing else uses it."""
        while isinstance(cast := value.op, Cast) and self.uses[value] == 1 and _is_plain(cast):
            value = cast.x
        return value.op if isinstance(value.op, Mma) and self.uses[value] == 1 else None

    def add(self, op: Op) -> Sequence[Value] | None:
        """c + mma(a, b, 0)  ->  mma(a, b, c), unless the product accumulates with fewer bits."""
        if (
            not isinstance(op, Elementwise)
            or op.function.name != "add"
            or op.result.dtype.kind is not Kind.FLOAT
        ):
            return None
        if op.rounding not in (None, RoundingMode.RN) or op.flush_to_zero:
            return None
        for term, addend in (op.inputs, op.inputs[::-1]):
            if (mma := self.product(term)) and (steps := self._steps_from_zero(mma, op)):
                total = _converted(addend, mma.acc.dtype)
                for step in steps:
                    if isinstance(step, Mma):
                        total = emit(Mma(step.a, step.b, total))
                    else:
                        total = apply("negative", total)
                    self.uses[total], self.homes[total.op] = 1, self.homes[op]
                self.uses[total] = self.uses[op.result]
                return [_converted(total, op.result.dtype)]
        return None

    def _steps_from_zero(self, last: Mma, user: Op) -> list[Op] | None:
        """The products that lead from zero to `last`, and the negations that subtract some."""
        steps: list[Op] = []
        value = last.result
        while not ((start := uniform_literal(value)) and start.number == 0):
            step = value.op
            if not step or self.uses[value] != 1 or self.homes.get(step) is not self.homes[user]:
                return None
            if isinstance(step, Mma) and not step.fast_accumulation:
                value = step.acc
            elif isinstance(step, Elementwise) and step.function.name == "negative":
                value = step.inputs[0]
            else:
                return None
            steps.insert(0, step)
        negations = [step for step in steps if not isinstance(step, Mma)]
        return [*negations[:1], *steps] if len(negations) % 2 else steps

    def chain(self, op: Op) -> Sequence[Value] | None:
        """mma(a, b, widen(narrow(product)))  ->  mma(a, b, product)"""
        if (
            isinstance(op, Mma)
            and isinstance(op.acc.op, Cast)
            and (earlier := self.product(op.acc))
        ):
            twin = emit(Mma(op.a, op.b, earlier.result, op.fast_accumulation))
            self.uses[twin] = self.uses[op.result]
            return [twin]
        return None

    def carry(self, op: Op) -> Sequence[Value] | None:
        """A loop that narrows its sum on every trip, only to widen it again, narrows it once."""
        if not isinstance(op, Loop) or not (slots := self._narrow_slots(op)):
            return None
        initial, yields = list(op.initial), list(op.body.yields)
        for slot, (widened, last) in slots.items():
            initial[slot] = _converted(initial[slot], float32)
            yields[slot - len(initial)] = last.result
            op.carried[slot].type = widened.result.type
        op.initial, op.body.yields = tuple(initial), tuple(yields)
        wide = append(clone(op, {})).results
        for slot, (widened, _) in slots.items():
            wide[slot].type = widened.result.type
        return [
            _converted(new, old.dtype) if i in slots else new
            for i, (new, old) in enumerate(zip(wide, op.results, strict=True))
        ]

    def _narrow_slots(self, loop: Loop) -> dict[int, tuple[Cast, Mma]]:
        casts = {op.x: op for op in loop.body.ops if isinstance(op, Cast) and op.dtype is float32}
        return {
            slot: (casts[carried], last)
            for slot, (carried, updated) in enumerate(zip(loop.carried, loop.updated, strict=True))
            if carried in casts and self.uses[carried] == 1 and carried.dtype.itemsize == 2
            if (last := self.product(updated)) and self.only_starts(casts[carried].result, last)
        }

    def only_starts(self, value: Value, last: Mma) -> bool:
        """Whether the one use of `value` is as the first term of the sum that ends in `last`."""
        start = last.acc
        while isinstance(start.op, Mma):
            start = start.op.acc
        return start is value and self.uses[value] == 1


def _is_plain(cast: Cast) -> bool:
    is_between_floats = {cast.x.dtype, cast.dtype} in ({float32, float16}, {float32, bfloat16})
    return is_between_floats and (cast.dtype is float32 or isinstance(cast, ImpliedCast))


def _converted(value: Value, dtype: DType) -> Value:
    kind = ImpliedCast if dtype.bitwidth < value.dtype.bitwidth else Cast
    return value if value.dtype is dtype else emit(kind(value, dtype))
