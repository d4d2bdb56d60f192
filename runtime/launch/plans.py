"""A plan repeats one launch on other addresses and scalars, by patching its packed parameters.

A slot that `_patches` leaves out keeps its bytes. It may depend on anything that the launcher's key
or the plan's own tests hold fixed: layouts, constants, the grid, the stream and the thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tile.interop.libraries import Library
from tile.interop.view import ArrayView
from tile.lowering.program import NO_COUNTER, AddressSlot, CounterSlot, ScalarSlot, TensorMapSlot
from tile.runtime.gpu import Gpu
from tile.runtime.launch.general import Launched
from tile.runtime.launch.packing import TENSOR_MAP_BYTES, tensor_map
from tile.runtime.launch.source import define

MAX_TENSOR_MAPS = 256  # per parameter of a plan

# Of each argument's address or value, and then of the arrays. A true result means no launch.
Plan = Callable[..., object]
Views = Mapping[int, ArrayView]  # by position among the arguments


def make_plan(launched: Launched, arrays: Sequence[Any]) -> Plan:
    """`arrays` are the objects behind the launch's views. The plan keeps none of them alive."""
    arguments, ordering = launched.arguments, launched.ordering
    views = {i: argument.views[0] for i, argument in enumerate(arguments) if argument.views}
    listed = "".join(f"array{i}, " for i in views)
    names = {"start": ordering.gpu.driver.prepare(launched.launch), "around": ordering.around}
    body = [
        *_layout_tests(views, arrays, names),
        *_overlap_tests(views, launched, names),
        *_patches(views, launched, names),
        f"return around(start, ({listed}))" if ordering.is_needed() else "return start()",
    ]
    return define("".join(f"x{i}, " for i in range(len(arguments))) + listed, body, names)


def _layout_tests(views: Views, arrays: Sequence[Any], names: dict[str, Any]) -> Iterator[str]:
    by_library: dict[Library, dict[str, Any]] = {}
    firsts: dict[int, str] = {}  # the variable that first holds each object
    for (i, view), array in zip(views.items(), arrays, strict=True):
        assert view.library
        variable = f"array{i}"
        if firsts.setdefault(id(array), variable) == variable:
            by_library.setdefault(view.library, {})[variable] = array
        else:
            yield f"if {variable} is not {firsts[id(array)]}: return True"

    for library, group in by_library.items():
        if matcher := library.matcher(list(group.values())):
            names[name := f"match_{next(iter(group))}"] = matcher
            yield f"if not {name}({', '.join(group)}): return True"
            continue
        for variable, (index, code) in itertools.product(group, enumerate(library.layout_codes)):
            expression, name = code.format(variable), f"{variable}_{index}"
            names[name] = eval(expression, {}, group)
            # Two struct classes of one layout have equal dtypes.
            differs = "is not" if isinstance(names[name], np.dtype) else "!="
            yield f"if {expression} {differs} {name}: return True"


def _overlap_tests(views: Views, launched: Launched, names: dict[str, Any]) -> Iterator[str]:
    for (i, first), (j, second) in itertools.combinations(views.items(), 2):
        if first.size and second.size and launched.translation.written & {i, j}:
            (low, high), (other_low, other_high) = first.byte_range(), second.byte_range()
            distance = first.address - second.address
            least, most = distance + other_low - high, distance + other_high - low
            names |= {f"least{i}_{j}": least, f"most{i}_{j}": most}
            changed = "not " if least < distance < most else ""
            yield f"if {changed}least{i}_{j} < x{i} - x{j} < most{i}_{j}: return True"


def _patches(views: Views, launched: Launched, names: dict[str, Any]) -> Iterator[str]:
    gpu = launched.ordering.gpu
    names["memory"] = memory = memoryview(launched.launch.parameters)
    for slot, offset in zip(launched.program.slots, launched.launch.offsets, strict=True):
        if isinstance(slot, TensorMapSlot):
            names[f"maps{offset}"] = _TensorMaps(gpu, slot, views[slot.parameter])
            yield f"memory[{offset}:{offset + TENSOR_MAP_BYTES}] = maps{offset}[x{slot.parameter}]"
        elif isinstance(slot, AddressSlot | ScalarSlot):
            dtype = slot.dtype.numpy if isinstance(slot, ScalarSlot) else np.dtype(np.uint64)
            field = np.frombuffer(memory, dtype, 1, offset)
            # A memoryview is the quicker to assign to, but knows no narrow floats.
            names[f"slot{offset}"] = field.data if dtype.char in "?iIlLd" else field
            yield f"slot{offset}[0] = x{slot.parameter}"
        elif isinstance(slot, CounterSlot):
            names["counter"] = np.frombuffer(memory, np.int32, 1, offset).data
            if names["counter"][0] != NO_COUNTER:  # the stream may start or stop capturing
                names["active"] = gpu.active
                names["choose"] = gpu.load(launched.program).counters.choose
                yield f"with active(): counter[0] = choose({launched.launch.stream})"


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
