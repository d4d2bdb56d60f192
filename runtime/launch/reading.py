"""The source with which a launcher reads its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tile.interop.arrays import OwnArray
from tile.interop.libraries import Library
from tile.record_types import elements_of
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.constant_keys import constant_key, is_record
from tile.runtime.binding.facts import INTEGER_CLASS_CODES

Arguments = Mapping[str, Argument]  # by name


class Reading:
    """Reads values that are built like those of one launch, and raises on any others."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.key: list[str] = []  # expressions that a plan does not check again
        self.sizes: list[str] = []  # one for each array; they only narrow the search for a plan
        self.layouts: list[str] = []  # all else about the arrays, which a plan tests its own way
        self.patches: list[str] = []  # an address or a scalar for each run-time argument
        self.arrays: list[str] = []
        self.addresses: list[str] = []
        self.names: dict[str, Any] = {"constant_key": constant_key, "elements_of": elements_of}
        self._libraries: set[Library] = set()

    @property
    def parameters(self) -> str:
        """What a plan is given."""
        return ", ".join(self.patches + self.arrays)

    def covers(self, arguments: Sequence[Argument]) -> bool:
        """Whether it reads all of a launch's arguments, and so also what decides its stream."""
        libraries = [view.library for argument in arguments for view in argument.views]
        return len(arguments) == len(self.patches) and bool(libraries) and all(libraries)

    def read(self, variable: str, name: str, value: Any, arguments: Arguments) -> None:
        """`variable` holds something of the type of `value`, which the launch bound as `name`."""
        argument = arguments.get(name)
        if argument is None:
            if _has_parts(name, arguments):
                self._read_parts(variable, name, value, arguments)
            elif type(value) in (int, bool, str, type(None)):
                self.key.append(variable)
            else:
                self.key.append(f"constant_key({variable})")
        elif not argument.views:
            self.patches.append(variable)
            if isinstance(argument.scalar, np.integer):
                number = variable if type(value) is int else f"int({variable})"
                self.key += [code.format(number) for code in INTEGER_CLASS_CODES]
        elif not argument.is_list and type(value) is not OwnArray and argument.views[0].library:
            self._read_array(variable, argument.views[0].library)

    def _read_parts(self, variable: str, name: str, value: Any, arguments: Arguments) -> None:
        if is_record(value):
            self.key += f"{variable}.dtype", f"id({variable}.dtype)"
            self.statements.append(f"{variable}_elements = elements_of({variable})")
            variable, value = f"{variable}_elements", tuple(elements_of(value))
        if isinstance(value, tuple):
            self.statements.append(f"if len({variable}) != {len(value)}: raise TypeError")
            parts = {f"[{index}]": item for index, item in enumerate(value)}
        else:
            parts = {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
        for index, (access, item) in enumerate(parts.items()):
            part = f"{variable}_{index}"
            self.names[f"type_{part}"] = type(item)
            self.statements.append(f"{part} = {variable}{access}")
            self.statements.append(f"if type({part}) is not type_{part}: raise TypeError")
            self.read(part, name + access, item, arguments)

    def _read_array(self, variable: str, library: Library) -> None:
        address = f"address_{variable}"
        self.statements.append(f"{address} = {library.address_code.format(variable)}")
        self.key.append(f"{address} & 15")
        self.sizes.append(library.size_code.format(variable))
        self.layouts += [code.format(variable) for code in library.layout_codes]
        self.patches.append(address)
        self.arrays.append(variable)
        self.addresses.append(address)
        if library not in self._libraries:
            self._libraries.add(library)
            self.names[f"stream_{variable}"] = library.current_stream
            self.key.append(f"stream_{variable}({library.ordinal_code.format(variable)})")


def _has_parts(name: str, names: Collection[str]) -> bool:
    return any(each.startswith((f"{name}[", f"{name}.")) for each in names)
