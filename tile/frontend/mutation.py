"""Changing a list or a dict, so that every name for it sees the change.

Where it was made, that is done in place. Under a run-time branch or loop, the path gets a version
of its own, which is merged like any other value. A name that may or may not stand for what has
changed becomes unusable.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from tile.errors import TileTypeError
from tile.frontend.containers import OF_THE_HOST, Container, containers_in, identities_in
from tile.frontend.limits import check_length
from tile.frontend.scopes import Unusable, here, running_frames
from tile.ir.builder import cursor
from tile.library.aggregates import split

T = TypeVar("T")

_clock = itertools.count(1)
_last_change: ContextVar[int] = ContextVar("last_change", default=0)


def change(container: Any, edit: Callable[[Any], T]) -> T:
    kind = type(container).__name__
    if OF_THE_HOST in container.identities:
        raise TileTypeError(
            f"a kernel cannot change a {kind} from outside it",
            hint=f"Change a copy, made with `{kind}(...)`, or store results in an array.",
        )
    current = container if container.home is cursor().ops else container.version(container)
    if any(identity.has_versions for identity in current.identities):
        _point_names_at(current, container)
    _last_change.set(time := now())
    for identity in current.identities:
        identity.changed_at = time
    result = edit(current)
    check_length(len(current))
    return result


def _point_names_at(current: Container, old: Container) -> None:
    kind, replaced = type(old).__name__, {id(old): current}
    lost = Unusable(
        f"may or may not hold the {kind} that line {here().line} changes, depending on a run-time "
        "branch or loop",
        f"Change the {kind} through one name only, or return it from the function that does.",
    )

    def updated(value: Any) -> Any:
        if id(value) not in replaced and (parts := split(value)):
            items = [updated(item) for item in parts.items]
            is_same = all(new is item for new, item in zip(items, parts.items, strict=True))
            replaced[id(value)] = value if is_same else parts.rebuild(items)
            kept.append(value)
        return replaced.get(id(value), value)

    kept: list[Any] = []  # so that no `id` is used again
    for frame in running_frames():
        is_here = frame.ops is cursor().ops
        for name, value in frame.variables.items():
            if not _versions_in(value, current):
                continue
            value = updated(value) if is_here and current is not old else value
            is_exact = all(each is current for each in _versions_in(value, current))
            frame.variables[name] = value if is_exact else lost


def _versions_in(value: Any, container: Container) -> list[Container]:
    return [each for each in containers_in(value) if each.identities & container.identities]


def now() -> int:
    return next(_clock)


def up_to_date(value: Any, since: int) -> Any:
    """What has become of a value that no variable holds, such as what a loop runs over."""
    if _last_change.get() < since or all(
        identity.changed_at < since for identity in identities_in(value)
    ):
        return value
    if isinstance(value, Container) and any(x.changed_at > since for x in value.identities):
        return _latest(value)
    parts = split(value)
    assert parts is not None
    return parts.rebuild([up_to_date(item, since) for item in parts.items])


def _latest(container: Container) -> Container:
    if not any(identity.has_versions for identity in container.identities):
        return container
    held = (value for frame in reversed(running_frames()) for value in frame.variables.values())
    for version in (each for value in held for each in _versions_in(value, container)):
        if len(version.identities | container.identities) == 1:
            return version
    raise TileTypeError(
        f"this may or may not hold a {type(container).__name__} that has changed meanwhile, "
        "depending on a run-time branch or loop",
        hint="Run over a copy, made with `list(...)`, or over the indices.",
    )
