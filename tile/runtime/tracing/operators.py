"""The operators `torch.ops.tile.*`, each of which runs a recorded call of our host code.

A graph names the call with a string. All that the graph's compiler knows of the call is among the
operator's other arguments, and each process records the calls that it traces. So code from
Inductor's cache on disk runs the present kernels, whatever they were when it was compiled.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch

from tile.interop.arrays import is_array
from tile.interop.results import items_of, regrouped
from tile.interop.tracing import is_traced, untraced
from tile.interop.writes import note_writes
from tile.runtime.tracing.aliases import View, as_view, with_aliases
from tile.runtime.tracing.inductor import correct_writes
from tile.runtime.tracing.stand_ins import HeldFloat, example
from tile.runtime.tracing.templates import Hole, filler, leaves, outline, substituted, template_key

Dependency = tuple[Any, Callable[[], bool]]
dependencies: ContextVar[list[Dependency] | None] = ContextVar("dependencies", default=None)

_MOST_SEPARATE = 16  # tensors that an operator writes; the dispatcher limits its parameters

_calls: dict[str, Callable[[Sequence[Any]], Any]] = {}
_names: dict[Hashable, str] = {}
_lock = threading.Lock()
_PROCESS = uuid.uuid4().hex


def depend_on(subject: Any, is_current: Callable[[], bool]) -> None:
    """What is being traced holds only while the surroundings of `subject` stay as they are."""
    if (found := dependencies.get()) is not None:
        found.append((subject, is_current))


def _name(title: str, function: Callable[..., Any], template: Any, meaning: str) -> str:
    """It repeats from process to process, so that Inductor's cache is of use."""
    if torch.compiler.is_exporting():  # such a graph can be loaded with no tracing
        meaning += _PROCESS
    key = function, template_key(template), meaning
    with _lock:
        if key not in _names:
            digest = hashlib.sha256(f"{outline(template)}\n{meaning}".encode()).hexdigest()[:16]
            stem = title.encode("ascii", "ignore").decode().strip("<>")
            names = (f"{stem}_{digest}_{number}" for number in itertools.count())
            name, fill = next(each for each in names if each not in _calls), filler(template)
            _names[key], _calls[name] = name, lambda values: function(*fill(values))
        return _names[key]


@untraced
def _run(name: str, *values: Any) -> Any:
    if name not in _calls:
        raise RuntimeError(f"the tile kernel {name} was traced in another process; trace it again")
    return _calls[name](values)


@untraced
def _launch(name: str, read: Any, sizes: Any, floats: Any, written: Any, *more: Any) -> None:
    _run(name, *read, *sizes, *[each.item() for each in floats], written, *more)


@untraced
def _launch_on_list(name: str, read: Any, sizes: Any, floats: Any, written: Any = ()) -> None:
    _run(name, *read, *sizes, *[each.item() for each in floats], *written)


def _patterns(kinds: str, numbers: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """The shape, strides and dtype of each result. `kinds` is like "float16:4 int64:1"."""
    for dtype, rank in _parsed(kinds):
        yield numbers[:rank], numbers[rank : 2 * rank], dtype
        numbers = numbers[2 * rank :]


@cache
def _parsed(kinds: str) -> list[tuple[Any, int]]:
    pairs = (kind.split(":") for kind in kinds.split())
    return [(getattr(torch, dtype), int(rank)) for dtype, rank in pairs]


@untraced
def _compute(name: str, read: Any, sizes: Any, kinds: str, numbers: Any, device: Any) -> Any:
    found = [x for x in items_of(_run(name, *read, *sizes)) if x is not None]
    results: list[Any] = []
    for (shape, strides, dtype), x in itertools.zip_longest(_patterns(kinds, numbers), found):
        if not isinstance(x, torch.Tensor) or (x.dtype, [*x.shape]) != (dtype, shape):
            raise RuntimeError(f"{name} was to return a tensor of {dtype} and shape {tuple(shape)}")
        # The graph takes it for its own, and counts on its strides.
        is_shared = any(torch._C._is_alias_of(x, each) for each in (*read, *results))
        if is_shared or any(n > 1 and a != b for n, a, b in zip(shape, x.stride(), strides)):  # noqa: B905
            x = x.new_empty_strided(shape, strides).copy_(x)
        results.append(x)
    return results


def _empty(name: str, read: Any, sizes: Any, kinds: str, numbers: Any, device: Any) -> Any:
    return [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in _patterns(kinds, numbers)
    ]


def _no_gradient(context: Any, gradient: Any) -> None:
    raise RuntimeError("an exported tile kernel has no backward pass")


_library = torch.library.Library("tile", "FRAGMENT")
correct_writes("tile")


def _define(name: str, rest: str, run: Any, *tags: Any, fake: Any = lambda *operands: None) -> Any:
    tags += (torch.Tag.needs_exact_strides,)  # a kernel may be given them as numbers
    _library.define(f"{name}(str call, Tensor[] read, SymInt[] sizes, {rest}", tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tile::{name}", fake, lib=_library)
    return getattr(torch.ops.tile, name).default


@cache
def _writer(count: int | None, has_floats: bool) -> Any:
    """With no `count` it writes a list, which `torch.cond` cannot take."""
    tensors = ", ".join(f"Tensor(a{i}!) written{i}" for i in range(count or 0))
    return _define(
        f"launch_{count or 'list'}{'_with_floats' if has_floats else ''}",
        f"Tensor[] floats, {tensors or 'Tensor(a!)[] written'}) -> ()",
        _launch if count else _launch_on_list,
        *([_UNCAPTURED] if has_floats else []),
    )


_UNCAPTURED = torch.Tag.cudagraph_unsafe  # a CUDA graph would keep the first value of a float
# A kernel that writes nothing is there to print or assert.
_INSPECT = _define("inspect", "Tensor[] floats) -> ()", _launch_on_list, _UNCAPTURED)
_library._register_effectful_op(_INSPECT.name(), torch._library.effects.EffectType.ORDERED)
_COMPUTE = _define(
    "results", "str kinds, SymInt[] numbers, Device device) -> Tensor[]", _compute, fake=_empty
)
torch.library.register_autograd(_COMPUTE, _no_gradient, lib=_library)


class _Operands:
    """What a graph supplies to a call, in the order of the operators' parameters."""

    def __init__(self, arguments: Any, written: Sequence[Any] = ()) -> None:
        arguments = substituted(_as_operand, arguments)
        changed = with_aliases(written, [x for x in leaves(arguments) if is_traced(x)])
        views = {id(x): as_view(x) for x in changed}
        arguments = substituted(lambda x: views.get(id(x), x), arguments)
        targets = {id(x.base if isinstance(x, View) else x) for x in views.values()}
        found = {id(x): x for x in leaves(arguments)}.values()
        self.written = [x for x in found if id(x) in targets]
        self.read = [x for x in found if isinstance(x, torch.Tensor) and id(x) not in targets]
        self.sizes = [x for x in found if isinstance(x, torch.SymInt)]
        held = [x for x in found if isinstance(x, HeldFloat)]
        self.floats = [x.tensor for x in held]
        ordered = *self.read, *self.sizes, *held, *self.written
        holes = {id(x): Hole(index) for index, x in enumerate(ordered)}
        self.template = substituted(lambda x: holes.get(id(x), x), arguments)


def _as_operand(value: Any) -> Any:
    """Of numbers, only an operator's integers can be symbols."""
    if isinstance(value, torch.SymFloat) and dependencies.get() is not None:
        return example(value)  # a rehearsal, after which it may yet be held in a tensor
    if isinstance(value, torch.SymBool | torch.SymFloat):
        return value.node.pytype(value)
    if not isinstance(value, torch.Tensor | np.generic) and is_array(value):
        raise TypeError(f"PyTorch can trace only its own tensors, not a {type(value).__name__}")
    return value


def record_writes(
    title: str, function: Callable[..., Any], arguments: Any, written: Sequence[Any], meaning: str
) -> None:
    """Put `function(*arguments)` in the graph. It changes the `written` among their tensors."""
    operands = _Operands(arguments, written)
    name = _name(title, function, operands.template, meaning)
    common = name, operands.read, operands.sizes, operands.floats
    with torch.no_grad():
        if not operands.written:
            _INSPECT(*common)
        elif len(operands.written) <= _MOST_SEPARATE:
            _writer(len(operands.written), bool(operands.floats))(*common, *operands.written)
        else:
            _writer(None, bool(operands.floats))(*common, operands.written)
    note_writes({id(x): x for x in written}.values())


def record_result(title: str, function: Callable[..., Any], arguments: Any, like: Any) -> Any:
    """Put `function(*arguments)` in the graph. It returns new tensors, of which `like` tells."""
    operands = _Operands(arguments)
    name = _name(title, function, operands.template, "")
    read = [x.detach() for x in operands.read] if torch.is_grad_enabled() else operands.read
    tensors = [x for x in items_of(like) if x is not None]
    kinds = " ".join(f"{str(x.dtype).removeprefix('torch.')}:{x.ndim}" for x in tensors)
    numbers = [n for x in tensors for n in (*x.shape, *x.stride())]
    results = iter(_COMPUTE(name, read, operands.sizes, kinds, numbers, tensors[0].device))
    return regrouped(type(like), [None if x is None else next(results) for x in items_of(like)])
