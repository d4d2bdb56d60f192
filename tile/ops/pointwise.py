"""The family of ops that compute each element from the same element of their operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tile.dtypes import DType, Kind, bfloat16, bool_, float16, float32, float64
from tile.enums import RoundingMode
from tile.errors import TileTypeError
from tile.ir.builder import emit
from tile.ir.core import Execution, Op, Value, Values, op
from tile.ir.types import TileType, Type
from tile.ops import rounding
from tile.ops.creation import Literal, literal
from tile.ops.rounding import DIRECTED, NumpyArray, is_narrow

if TYPE_CHECKING:
    from fractions import Fraction


@dataclass(frozen=True)
class Llvm:
    """Lines of LLVM IR, each `$name = instruction`, but for the last, which gives the result.

    The operands are `$x`, `$y` and `$z`. `$T` is their type, `$bits` its width and `$suffix` its
    name in intrinsics. `$s` is "s" or "u" by signedness, and `$f` is libdevice's "f" for float32.
    """

    text: str


@dataclass(frozen=True)
class Ptx:
    """Lines of PTX that compute `$r` from `$x`, `$y` and `$z`. Other `$names` are temporaries.

    `$type`, `$rounding` and `$ftz` stand for modifiers. Decimal fractions are float32 constants.
    """

    text: str


Code = Llvm | Ptx


def libdevice(name: str, arity: int = 1) -> Llvm:
    """A call of `__nv_<name>f` for float32, and of `__nv_<name>` for float64."""
    arguments = ", ".join(f"$T ${operand}" for operand in "xyz"[:arity])
    return Llvm(f"call $T @__nv_{name}$f({arguments})")


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    """One elementwise function: its name, types, meaning and GPU code."""

    name: str
    # The meaning. Narrow floats arrive as float32, and the result is rounded to the dtype.
    numpy: Callable[..., Any]
    # The code for each dtype or kind that the function takes; the first match counts. A narrow
    # float is computed in float32, unless it is named itself or the key is `Kind.ANY`.
    gpu: Mapping[DType | Kind, Code]
    # The code under `flush_to_zero` or a rounding mode, and the modes that there are.
    modal: Code | None = None
    modes: tuple[RoundingMode, ...] = ()
    # For the directed modes: the exact error of a result, given that and the operands, and the
    # operands to negate so as to negate a sum, which gives the sign of a zero one.
    error: Callable[..., Fraction] | None = None
    addends: tuple[int, ...] = ()
    # The meaning for loose constants, if it is not that of `numpy` on float64.
    python: Callable[..., Any] | None = None
    # The kinds for which it is an error if the result for typed constants overflows.
    checks_overflow: Kind = Kind.NONE
    is_test: bool = False
    # For the simplifier: the right operand that leaves the left one as it is, and the one that is
    # itself the result for integers. -1 stands for all ones.
    neutral: float | None = None
    absorbing: int | None = None
    commutes: bool = False
    undoes_itself: bool = False

    @cache  # noqa: B019  (the functions last as long as the process)
    def code(self, dtype: DType) -> tuple[Code, DType] | None:
        """The GPU code for operands of `dtype`, and the dtype that it computes in."""
        for key, code in self.gpu.items():
            if key is dtype or key is Kind.ANY:
                return code, dtype
            if dtype.kind & key if isinstance(key, Kind) else _computes_in(dtype, key):
                return code, float32 if is_narrow(dtype) else dtype
        return None

    def __repr__(self) -> str:
        return self.name


def _computes_in(dtype: DType, wide: DType) -> bool:
    return wide is float32 and dtype.kind is Kind.FLOAT and is_narrow(dtype)


# Filled by the `@elementwise` definitions, each of which also makes the public operation.
FUNCTIONS: dict[str, ScalarFunction] = {}


class Pointwise(Op):
    """All operands have the result's shape: broadcasts are explicit."""

    is_foldable: ClassVar[bool] = True  # its result for constants may be computed while compiling

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        """The result for these operands, which may have any shapes that broadcast together."""
        raise NotImplementedError

    def reference(self, run: Execution) -> Sequence[Any]:
        return [self.evaluate(*(np.asarray(run[value]) for value in self.operands))]


@op
class Elementwise(Pointwise):
    """A function of operands of one dtype (but for the bool condition of `where`)."""

    function: ScalarFunction
    inputs: Values
    rounding: RoundingMode | None = None
    flush_to_zero: bool = False

    def result_types(self) -> Sequence[Type]:
        last = self.inputs[-1]
        expected = [last.type] * len(self.inputs)
        if self.function.name == "where":
            expected[0] = TileType(bool_, last.shape)
        if [value.type for value in self.inputs] != expected or not self.function.code(last.dtype):
            types = " and ".join(str(value.type) for value in self.inputs)
            raise TileTypeError(f"{self.function} cannot take {types}")
        return [TileType(bool_ if self.function.is_test else last.dtype, last.shape)]

    @property
    def is_call(self) -> bool:
        """Whether a GPU computes it by a function of libdevice."""
        found = self.function.code(self.inputs[-1].dtype)
        return found is not None and "@__nv_" in found[0].text

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        dtype, function = self.inputs[-1].dtype, self.function
        if dtype.kind not in Kind.ANY_FLOAT or Kind.ANY in function.gpu:
            return np.asarray(function.numpy(*inputs)).astype(self.result.dtype.numpy, copy=False)
        if is_narrow(dtype):
            inputs = tuple(x.astype(np.float32) for x in inputs)
        if function.is_test:
            return np.asarray(function.numpy(*inputs))
        return self._flushed(inputs) if self.flush_to_zero else self._rounded(inputs)

    def _flushed(self, inputs: Sequence[NumpyArray]) -> NumpyArray:
        inputs = [rounding.flush(x) for x in inputs]
        result = rounding.flush(self._rounded(inputs))
        is_least = np.abs(result) == rounding.LEAST_NORMAL
        if self.function.error and is_least.any():
            # The GPU rounds to 24 bits before it looks at the size. Doubling shows what that gives.
            scaled = self.function.addends or (0,)
            doubled = self._rounded([x * 2 if k in scaled else x for k, x in enumerate(inputs)])
            return np.where(is_least, rounding.flush(doubled.astype(np.float64) / 2), result)
        return result

    def _rounded(self, inputs: Sequence[NumpyArray]) -> NumpyArray:
        dtype, result = self.result.dtype, np.asarray(self.function.numpy(*inputs))
        mode = self.rounding if self.rounding in DIRECTED else None
        if mode:
            result = self._redirected(result.astype(inputs[0].dtype), mode, inputs)
        computed_in = float32 if result.dtype == np.float32 else float64
        return result if computed_in is dtype else rounding.cast(result, computed_in, dtype, mode)

    def _redirected(
        self, nearest: NumpyArray, mode: RoundingMode, inputs: Sequence[NumpyArray]
    ) -> NumpyArray:
        function = self.function
        assert function.error is not None
        if mode is RoundingMode.RM and function.addends:
            negated = [-x if k in function.addends else x for k, x in enumerate(inputs)]
            nearest = np.where(nearest == 0, -function.numpy(*negated), nearest)
        return rounding.redirect(nearest.astype(inputs[0].dtype), mode, function.error, *inputs)


@op
class Cast(Pointwise):
    """Convert values. Floats saturate on their way to integers (NaN gives 0) and small floats."""

    x: Value
    dtype: DType
    rounding: RoundingMode | None = None

    def result_types(self) -> Sequence[Type]:
        return [TileType(self.dtype, self.x.shape)]

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        return rounding.cast(inputs[0], self.x.dtype, self.dtype, self.rounding)


@op
class ImpliedCast(Cast):
    """The rounding of a sum of products to 16 bits, which the kernel did not spell out.

    It alone may be dropped, where the sum goes on.
    """


@op
class Bitcast(Pointwise):
    """The same bits. A 4-bit float is the low half of a byte."""

    x: Value
    dtype: DType

    def result_types(self) -> Sequence[Type]:
        source, target = self.x.dtype, self.dtype
        if bool_ in (source, target):
            raise TileTypeError(f"cannot bitcast {source} to {target}: a bool has no bit pattern")
        if source.itemsize != target.itemsize:
            raise unequal_widths(source, target)
        return [TileType(target, self.x.shape)]

    def evaluate(self, *inputs: NumpyArray) -> NumpyArray:
        return inputs[0].view(self.dtype.numpy)


def unequal_widths(source: DType, target: DType) -> TileTypeError:
    is_packed = min(source.bitwidth, target.bitwidth) < 8
    return TileTypeError(
        f"cannot bitcast {source} to {target}: "
        f"they have {source.bitwidth} and {target.bitwidth} bits",
        hint="Use `pack_to_bytes` or `unpack_from_bytes`." if is_packed else "",
    )


def may_skip_rounding(value: Value) -> bool:
    """Whether a rewrite might keep more bits of a 16-bit float, unless an `astype` stops it."""
    op = value.op
    is_fusible = isinstance(op, Elementwise) and op.function.name in ("add", "mul")
    return value.dtype in (float16, bfloat16) and (is_fusible or isinstance(op, ImpliedCast))


def folded(op: Pointwise) -> NumpyArray | None:
    """The result of an op on literals."""
    literals = [value.op for value in op.operands if isinstance(value.op, Literal)]
    if len(literals) < len(op.operands) or not op.is_foldable:
        return None
    with np.errstate(all="ignore"):
        return op.evaluate(*(each.array for each in literals))


def emit_folded(op: Pointwise) -> Value:
    """Emit an op, or its result if the operands are literals."""
    constant = folded(op)
    return emit(op) if constant is None else literal(constant, op.result.dtype)


def apply(name: str, *inputs: Value) -> Value:
    """Emit an elementwise function, by its public name, on operands that already match."""
    return emit_folded(Elementwise(FUNCTIONS[name], inputs))


def cast(x: Value, dtype: DType, mode: RoundingMode | None = None) -> Value:
    return x if x.dtype is dtype else emit_folded(Cast(x, dtype, mode))
