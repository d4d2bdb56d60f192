"""The host's own objects, such as a configuration or the `self` of a method."""

from __future__ import annotations

from typing import Any

from tile.aggregates import Group, Parts


class HostObject(Group):
    """A kernel reads its attributes and calls its methods, but cannot change it.

    `passed` holds those attributes that came as run-time arguments.
    """

    def __init__(self, target: Any, passed: dict[str, Any] | None = None) -> None:
        self._target, self._passed = target, passed or {}

    def parts(self) -> Parts:
        names = tuple(self._passed)
        return Parts(
            (id(self._target), names),
            tuple(self._passed.values()),
            lambda items: HostObject(self._target, dict(zip(names, items, strict=True))),
        )

    def __getattr__(self, name: str) -> Any:
        """For `static_eval`."""
        if name.startswith("__") or "_target" not in vars(self):
            raise AttributeError(name)
        return self._passed[name] if name in self._passed else getattr(self._target, name)

    def __repr__(self) -> str:
        return f"<{type(self._target).__name__} object>"


def target_of(value: Any) -> Any:
    return value._target if isinstance(value, HostObject) else value


def passed_of(value: HostObject) -> dict[str, Any]:
    return value._passed
