"""A plan repeats one launch on other addresses and scalars, by patching its packed parameters.

A slot that `_patches` leaves out keeps its bytes. It may depend on anything that the launcher's key
or the plan's own tests hold fixed: layouts, constants, the grid, the stream and the thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tile.interop.autograd import is_tensor, note_writes, version_bumper
from tile.interop.libraries import Library, Torch
from tile.interop.streams import DEFAULT
from tile.interop.view import ArrayView
from tile.lowering.program import TENSOR_MAP_BYTES, AddressSlot, ScalarSlot, TensorMapSlot
from tile.runtime.gpu import Gpu
from tile.runtime.launch.general import Launched
from tile.runtime.launch.reading import Reading
from tile.runtime.launch.recipes import tensor_map
from tile.runtime.launch.source import define
from tile.runtime.modules import Loaded

MAX_TENSOR_MAPS = 256  # per parameter of a plan

Views = Mapping[int, ArrayView]  # by position among the arguments


class Plan:
    """The source of a plan, on the variables of a `Reading`.

    `arrays` are the objects behind the launch's views. The plan keeps none of them alive.
    """

    def __init__(self, launched: Launched, reading: Reading, arrays: Sequence[Any]) -> None:
        ordering, arguments = launched.ordering, launched.arguments
        self._parameters, self._values = reading.parameters, reading.patches
        self.names = {"start": ordering.gpu.driver.prepare(launched.launch)}
        views = {i: argument.views[0] for i, argument in enumerate(arguments) if argument.views}
        objects = zip(reading.arrays, arrays, views.values(), strict=True)
        self._matched: set[str] = set()
        self.tests = [*self._layout_tests(objects), *self._overlap_tests(launched, views)]
        self.is_current = launched.is_current
        self.tests.append(f"{self._name(self.is_current)}()")
        self.patches = [*self._patches(launched, views), *self._writes(launched, reading, views)]
        self.start = "start()"  # a true result means that nothing was launched
        if ordering.uses_driver:
            self.start = f"{self._name(ordering.around)}(start, ({', '.join(reading.arrays)},))"
        elif ordering.guarded:
            guards = (f"{self._name(guard)}({reading.arrays[i]})" for i, guard in ordering.guarded)
            self.start = f"(start() or {' or '.join(guards)})"
        self.loaded = loaded = ordering.gpu.load(launched.program)
        name = self._name(loaded)  # which keeps it loaded
        if ordering.stream != DEFAULT and not loaded.is_permanent:
            hold = self._name(partial(_hold_program, ordering.gpu, loaded, ordering.stream))
            self.start = f"({self.start} or (not {name}.is_permanent and {hold}()))"

    def function(self) -> Callable[..., object]:
        """Of the reading's `parameters`. A true result means that nothing was launched."""
        refusal = f"if not ({' and '.join(self.tests)}): return True"
        return define(
            self._parameters, [refusal, *self.patches, f"return {self.start}"], self.names
        )

    def _name(self, value: Any) -> str:
        self.names[name := f"plan_{len(self.names)}"] = value
        return name

    def _layout_tests(self, objects: Iterable[tuple[str, Any, ArrayView]]) -> Iterator[str]:
        by_library: dict[Library, dict[str, Any]] = {}
        firsts: dict[int, str] = {}  # the variable that first holds each object
        for variable, array, view in objects:
            assert view.library
            if firsts.setdefault(id(array), variable) == variable:
                by_library.setdefault(view.library, {})[variable] = array
            else:
                yield f"{variable} is {firsts[id(array)]}"

        for library, group in by_library.items():
            if matcher := library.matcher(list(group.values())):
                yield f"{self._name(matcher)}({', '.join(group)})"
                self._matched.update(group)
                continue
            for variable, code in itertools.product(group, library.layout_codes):
                value = eval(code.format(variable), {}, group)
                # Two struct classes of one layout have equal dtypes.
                equals = "is" if isinstance(value, np.dtype) else "=="
                yield f"{code.format(variable)} {equals} {self._name(value)}"

    def _overlap_tests(self, launched: Launched, views: Views) -> Iterator[str]:
        for (i, first), (j, second) in itertools.combinations(views.items(), 2):
            if first.size and second.size and launched.translation.written & {i, j}:
                (low, high), (other_low, other_high) = first.byte_range(), second.byte_range()
                distance = first.address - second.address
                least, most = distance + other_low - high, distance + other_high - low
                difference = f"{self._values[i]} - {self._values[j]}"
                overlap = f"{self._name(least)} < {difference} < {self._name(most)}"
                yield overlap if least < distance < most else f"not {overlap}"

    def _writes(self, launched: Launched, reading: Reading, views: Views) -> Iterator[str]:
        plain = []
        for variable, (position, view) in zip(reading.arrays, views.items(), strict=True):
            if position not in launched.translation.written or not is_tensor(view.owner):
                continue
            if not isinstance(view.library, Torch):
                yield f"{self._name(note_writes)}(({variable}._view.owner,))"
            elif variable in self._matched and not view.owner.requires_grad:
                plain.append(variable)
            else:
                note, bump = self._name(note_writes), self._name(version_bumper())
                yield f"({note} if {variable}.requires_grad else {bump})(({variable},))"
        if plain:
            yield f"{self._name(version_bumper())}(({', '.join(plain)},))"

    def _patches(self, launched: Launched, views: Views) -> Iterator[str]:
        gpu, launch = launched.ordering.gpu, launched.launch
        for slot, offset in zip(launched.program.slots, launch.offsets, strict=True):
            memory = memoryview(launch.parameters)[offset:]
            if isinstance(slot, TensorMapSlot):
                field = self._name(memory[:TENSOR_MAP_BYTES])
                maps = self._name(_TensorMaps(gpu, slot, views[slot.parameter]))
                yield f"{field}[:] = {maps}[{self._values[slot.parameter]}]"
            elif isinstance(slot, AddressSlot | ScalarSlot):
                dtype = slot.dtype.numpy if isinstance(slot, ScalarSlot) else np.uint64
                yield f"{self._name(_field(memory, dtype))}[0] = {self._values[slot.parameter]}"


def _hold_program(gpu: Gpu, loaded: Loaded, stream: int) -> None:
    gpu.modules.make_permanent(loaded)
    with gpu.active():
        gpu.hold_program(loaded, stream)


def _field(memory: memoryview, dtype: Any) -> Any:
    """Its first item. A memoryview is the quicker to assign to, but knows no narrow floats."""
    field = np.frombuffer(memory, dtype, 1)
    return field.data if field.dtype.char in "?iIlLd" else field


class _TensorMaps(dict[int, bytes]):
    """The encoded maps of one parameter, by address."""

    def __init__(self, gpu: Gpu, slot: TensorMapSlot, view: ArrayView) -> None:
        self.gpu, self.pattern = gpu, tensor_map(slot, view)

    def __missing__(self, address: int) -> bytes:
        if len(self) >= MAX_TENSOR_MAPS:
            self.clear()
        with self.gpu.active():
            self[address] = self.gpu.driver.encode(self.pattern._replace(address=address))
        return self[address]
