"""The options that memory operations share: padding, ordering and hints."""

from __future__ import annotations

import math

from tile.dtypes import DType, Kind
from tile.enums import EDGE_MODES, MemoryOrder, MemoryScope, PaddingMode
from tile.errors import TileTypeError, TileValueError
from tile.ir.core import Value
from tile.library.constants import const_bool, const_enum, const_int, known
from tile.library.promotion import convert, fit
from tile.library.values import Tile

LOAD_ORDERS = MemoryOrder.WEAK, MemoryOrder.RELAXED, MemoryOrder.ACQUIRE
STORE_ORDERS = MemoryOrder.WEAK, MemoryOrder.RELAXED, MemoryOrder.RELEASE
ATOMIC_ORDERS = tuple(order for order in MemoryOrder if order is not MemoryOrder.WEAK)

_SCOPES = MemoryScope.BLOCK, MemoryScope.DEVICE, MemoryScope.SYS
_NO_CONSTANT = (PaddingMode.UNDETERMINED, *EDGE_MODES)
_FILLS = {
    PaddingMode.NAN: math.nan,
    PaddingMode.POS_INF: math.inf,
    PaddingMode.NEG_INF: -math.inf,
    PaddingMode.NEG_ZERO: -0.0,
}


def check_hints(latency: object, allow_tma: object = None) -> None:
    """cuTile's hints are checked and then dropped, since the scheduler decides these things."""
    if latency is not None and (level := const_int(latency, "latency")) not in range(1, 11):
        raise TileValueError(f"latency must be from 1 to 10, not {level}")
    if allow_tma is not None:
        const_bool(allow_tma, "allow_tma")


def ordering(
    order: object, scope: object, allowed: tuple[MemoryOrder, ...]
) -> tuple[MemoryOrder, MemoryScope]:
    order = const_enum(order, MemoryOrder, "memory_order")
    scope = const_enum(scope, MemoryScope, "memory_scope")
    if order not in allowed:
        names = ", ".join(each.name for each in allowed)
        raise TileTypeError(f"memory_order must be one of {names} here, not {order.name}")
    scopes = (MemoryScope.NONE,) if order is MemoryOrder.WEAK else _SCOPES
    if scope not in scopes:
        names = " or ".join(each.name for each in scopes)
        raise TileTypeError(
            f"memory_order {order.name} needs memory_scope {names}, not {scope.name}"
        )
    return order, scope


def padding_modes(modes: object, rank: int) -> tuple[PaddingMode, ...]:
    """One mode, or one for each axis of the tile, as the latter."""
    if not isinstance(modes, tuple | list):
        return (const_enum(modes, PaddingMode, "padding_mode"),) * max(rank, 1)
    if len(modes) != rank or not rank:
        raise TileTypeError(f"padding_mode has {len(modes)} entries, but the array has {rank} axes")
    return tuple(const_enum(mode, PaddingMode, "padding_mode") for mode in modes)


def constant_mode(modes: tuple[PaddingMode, ...]) -> PaddingMode:
    """The mode of the axes that are padded with a constant."""
    first, *others = [x for x in dict.fromkeys(modes) if x not in _NO_CONSTANT] or _NO_CONSTANT[:1]
    if others:
        raise TileTypeError(f"a load pads with one constant, not {first.name} and {others[0].name}")
    return first


def padding_of_mode(mode: object, dtype: DType) -> Value:
    mode = const_enum(mode, PaddingMode, "padding_mode")
    if mode in EDGE_MODES:
        raise TileTypeError(f"padding_mode {mode.name} is for `tile.load` and tiled views")
    fill = _FILLS.get(mode, 0)
    return convert(fill, dtype) if fill == 0 else padding_of_value(fill, dtype)


def padding_of_value(fill: object, dtype: DType, what: str = "the padding") -> Value:
    number = known(fill)
    if isinstance(number, float) and not math.isfinite(number) and not _holds(dtype, number):
        raise TileTypeError(
            f"{dtype} cannot hold the padding {number}",
            hint="Give a `padding_value` that it can hold, such as its lowest or highest value.",
        )
    return fit(fill, dtype, what)


def _holds(dtype: DType, number: float) -> bool:
    is_float = dtype.kind in Kind.ANY_FLOAT
    return is_float and str(known(Tile(fit(number, dtype)))) == str(number)
