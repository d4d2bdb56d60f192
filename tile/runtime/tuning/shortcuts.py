"""Recalls a tuned kernel's choice for arguments like earlier ones, without binding them.

It only picks a configuration. The launch that follows checks the arguments as any launch does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from tile.runtime.binding.arguments import Argument
from tile.runtime.host.python import PythonWriter
from tile.runtime.host.writer import WORD
from tile.runtime.launch.dispatch import explain_error
from tile.runtime.launch.forms import Form, Reading, Unset, forms_of
from tile.runtime.launch.launchers import MAX_FORMS
from tile.runtime.launch.source import Signature
from tile.runtime.terms import Number

MAX_CHOICES = 4096
UNSET = Unset()


class Choice(NamedTuple):
    is_current: Callable[[], bool]
    launch: Callable[..., None]  # of grid, stream and the kernel's arguments
    presets: tuple[Any, ...]  # a value for each parameter that the caller may leave out


class Shortcuts:
    """`entry(grid, stream, *args, **kwargs)` launches with the choice that it recalls, and else
    calls `choose(grid, stream, given)`, where `given` has the caller's arguments by name.

    `key` is the user's: names of parameters, or a function of `given`.
    """

    def __init__(
        self,
        pyfunc: FunctionType,
        choose: Callable[[Any, Any, dict[str, Any]], None],
        key: Collection[str] | Callable[[dict[str, Any]], Hashable],
    ) -> None:
        self._key, self._choices = key, dict[Hashable, Choice]()
        self._forms: set[tuple[Form, ...]] = set()
        signature = Signature(pyfunc, ["grid", "stream"], default=UNSET)
        self._names, values = list(signature.names.values()), ", ".join(signature.names)
        given = f"given({signature.by_name()})"
        own_key = f"own_key({given})" if callable(key) else None
        body = [
            f"key = read({values})",
            f"choice = key and find((key, callable(grid), {own_key}))",
            f"if not (choice and choice[0]()): return choose(grid, stream, {given})",
            *(f"if {x} is UNSET: {x} = choice[2][{i}]" for i, x in enumerate(signature.names)),
            f"choice[1]({signature.forwarded()})",
        ]
        names = {"read": _nothing, "find": self._choices.get, "choose": choose, "own_key": key}
        self.entry = signature.define(body, names | {"given": _given, "UNSET": UNSET})
        self.spread = signature.spreading(self.entry, body)

    def add(
        self, grid: Any, given: Mapping[str, Any], bound: Sequence[Argument], choice: Choice
    ) -> None:
        scope, values = self.entry.__globals__, {x: given.get(x, UNSET) for x in self._names}
        if not (forms := forms_of(values, bound, () if callable(self._key) else self._key)):
            return
        if len(self._choices) >= MAX_CHOICES or len(self._forms) >= MAX_FORMS:
            self._choices.clear()
            self._forms, scope["read"] = set(), _nothing
        if forms not in self._forms:
            self._forms.add(forms)
            with suppress(PermissionError):  # a system that lets no process make code
                scope["read"] = _reader(forms, scope["read"])
        if key := scope["read"](*values.values()):
            own_key = self._key(dict(given)) if callable(self._key) else None
            self._choices[key, callable(grid), own_key] = choice


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not UNSET}


def _nothing(*values: Any) -> None:
    return None


def _reader(forms: Sequence[Form], other: Callable[..., Hashable]) -> Callable[..., Hashable]:
    """A function of such arguments that gives all on which the choice depends, or else None."""
    code = PythonWriter(len(forms))
    code.on_error = unreadable = code.label()
    reading = Reading(code, forms, code.arguments)
    reading.objects.append(code.object(object()))  # it stands for the form
    extents = (extent for _, _, array in reading.arrays for extent in array.shape)
    reading.note(*map(_bucket, extents), size=WORD)
    code.give(reading.key())
    code.on_error = code.exit
    code.place(reading.other_form)
    code.pass_on(other)
    code.place(unreadable)
    explain_error(code, lambda *values: False)  # binding them will say what is wrong
    return code.finish()


def _bucket(extent: Number) -> Number:
    """One less than the next power of two."""
    bits = extent - 1
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | (bits >> shift)
    return bits
