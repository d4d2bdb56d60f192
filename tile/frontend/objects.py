"""The host's own objects, such as a configuration or the `self` of a method.

The attributes of their stand-ins start with `tile_`, so that they hide none of the object's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from tile.errors import TileError
from tile.ir.builder import is_building
from tile.library.aggregates import STATIC
from tile.library.builtin import Opaque


class HostObject(Opaque):
    """One that a kernel finds outside it. It reads the attributes and calls the methods."""

    def __init__(self, target: Any) -> None:
        self.tile_target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostObject) and other.tile_target is self.tile_target

    def __hash__(self) -> int:
        return id(self.tile_target)

    def __getattr__(self, name: str) -> Any:
        """For `static_eval`, where one may lie within a group."""
        if name.startswith("__") or name == "tile_target":
            raise AttributeError(name)
        return getattr(self.tile_target, name)

    def __repr__(self) -> str:
        return f"<{type(self.tile_target).__name__} object>"


class Reads:
    """The attributes that a kernel has been found to read of an argument, and theirs in turn."""

    def __init__(self) -> None:
        self.names: dict[str, Reads] = {}


class UnreadAttribute(TileError):
    """The arguments must be bound again, now that one more attribute is known to be read."""


@dataclass(frozen=True)
class OwnMethod:
    function: FunctionType


@dataclass(frozen=True, eq=False, repr=False)
class PassedObject(Opaque):
    """One that is an argument. Only the attributes that the kernel reads were passed with it."""

    tile_class: type = field(metadata=STATIC)
    tile_reads: Reads = field(metadata=STATIC)
    tile_lacks: frozenset[str] = field(metadata=STATIC)
    tile_attributes: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "tile_")) or name in ("_fields", "_make"):
            raise AttributeError(name)
        if name in self.tile_attributes:
            value = self.tile_attributes[name]
            return MethodType(value.function, self) if isinstance(value, OwnMethod) else value
        if name in self.tile_lacks or not is_building():
            raise AttributeError(f"{self.tile_class.__name__} has no attribute {name!r}")
        self.tile_reads.names.setdefault(name, Reads())
        raise UnreadAttribute(f"the attribute `{name}` was not passed")

    def __repr__(self) -> str:
        return f"<{self.tile_class.__name__} object>"


def target_of(value: Any) -> Any:
    return value.tile_target if isinstance(value, HostObject) else value


def class_of(value: Any) -> type:
    return value.tile_class if isinstance(value, PassedObject) else type(target_of(value))
