"""What a kernel is given when it is translated."""

from __future__ import annotations

from dataclasses import dataclass, field

from tile.ir.types import Type


@dataclass(frozen=True)
class Placeholder:
    """Stands for a run-time argument: a scalar, an array or a list of arrays."""

    type: Type
    static_extents: dict[int, int] = field(default_factory=dict)  # by axis, counted from 0
    static_strides: dict[int, int] = field(default_factory=dict)  # in elements
    is_python_float: bool = False  # a float64 parameter that promotes as float32
