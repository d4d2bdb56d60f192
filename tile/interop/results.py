"""The result of a host function, which is one array or a tuple of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tile.interop.tracing import traceable


@traceable
def items_of(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


@traceable
def regrouped(kind: Any, items: Sequence[Any]) -> Any:
    """Undoes `items_of`, for a result whose type was `kind`."""
    if not issubclass(kind, tuple):
        return items[0]
    return kind(*items) if hasattr(kind, "_fields") else tuple(items)
