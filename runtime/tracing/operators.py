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
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from tile.interop.arrays import is_array
from tile.interop.autograd import note_writes
from tile.interop.tracing import is_traced, untraced
from tile.interop.view import ArrayView, overlapping_runs
from tile.runtime.tracing.stand_ins import HeldFloat, StandIns, example
from tile.runtime.tracing.templates import Hole, filler, leaves, outline, substituted, template_key

Dependency = tuple[Any, Callable[[], bool]]
dependencies: ContextVar[list[Dependency] | None] = ContextVar("dependencies", default=None)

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
def _launch(name: str, read: Any, sizes: Any, floats: Any, written: Any = ()) -> None:
    _run(name, *read, *sizes, *[each.item() for each in floats], *written)


@untraced
def _compute(name: str, read: Any, sizes: Any, shape: Any, dtype: Any, device: Any) -> Any:
    result = _run(name, *read, *sizes)
    if not isinstance(result, torch.Tensor) or (result.dtype, [*result.shape]) != (dtype, shape):
        raise RuntimeError(f"{name} was to return a tensor of {dtype} and shape {tuple(shape)}")
    return result.contiguous()


def _empty(name: str, read: Any, sizes: Any, shape: Any, dtype: Any, device: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device=device)


def _no_gradient(context: Any, gradient: Any) -> None:
    raise RuntimeError("an exported tile kernel has no backward pass")


_library = torch.library.Library("tile", "FRAGMENT")


def _define(name: str, rest: str, run: Any, *tags: Any, fake: Any = lambda *operands: None) -> Any:
    tags += (torch.Tag.needs_exact_strides,)  # a kernel may be given them as numbers
    _library.define(f"{name}(str call, Tensor[] read, SymInt[] sizes, {rest}", tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tile::{name}", fake, lib=_library)
    return getattr(torch.ops.tile, name).default


_UNCAPTURED = torch.Tag.cudagraph_unsafe  # a CUDA graph would keep the first value of a float
_WRITES = "Tensor[] floats, Tensor(a!)[] written) -> ()"
_LAUNCH = _define("launch", _WRITES, _launch)
_LAUNCH_WITH_FLOATS = _define("launch_with_floats", _WRITES, _launch, _UNCAPTURED)
# A kernel that writes nothing is there to print or assert.
_INSPECT = _define("inspect", "Tensor[] floats) -> ()", _launch, _UNCAPTURED)
_library._register_effectful_op(_INSPECT.name(), torch._library.effects.EffectType.ORDERED)
_COMPUTE = _define(
    "compute", "SymInt[] shape, ScalarType dtype, Device device) -> Tensor", _compute, fake=_empty
)
torch.library.register_autograd(_COMPUTE, _no_gradient, lib=_library)


class _Operands:
    """What a graph supplies to a call, in the order of the operators' parameters."""

    def __init__(self, arguments: Any, written: Sequence[Any] = ()) -> None:
        arguments = substituted(_as_operand, arguments)
        found = {id(x): x for x in leaves(arguments)}.values()
        tensors = [x for x in found if isinstance(x, torch.Tensor)]
        self.written = _with_aliases(written, tensors)
        self.read = [x for x in tensors if not any(x is each for each in self.written)]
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


def _with_aliases(written: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """PyTorch may hand an operator a copy of what it writes. Views of that must be of the copy."""

    def base(tensor: Any) -> Any:
        return tensor if tensor._base is None else tensor._base

    def meet(*pair: Any) -> bool:
        views: list[ArrayView] = list(map(stand_ins.view, pair))
        return any(len(run.views) == 2 for run in overlapping_runs(views))

    stand_ins, changed = StandIns(), {id(x): x for x in written}
    bases = {id(base(x)) for x in written}
    for target, other in itertools.product(changed.values(), filter(is_traced, tensors)):
        if base(other) is not base(target) and torch._C._is_alias_of(target, other):
            is_copied_too = id(base(other)) in bases
            if meet(base(target), base(other)) if is_copied_too else meet(target, other):
                raise ValueError(
                    "PyTorch cannot trace a write to memory that two arguments share, unless "
                    "both are views of one tensor; detach() and view(dtype) make another tensor"
                )
    return [x for x in tensors if id(base(x)) in bases]


def record_writes(
    title: str, function: Callable[..., Any], arguments: Any, written: Sequence[Any], meaning: str
) -> None:
    """Put `function(*arguments)` in the graph. It changes the `written` among their tensors."""
    operands = _Operands(arguments, written)
    name = _name(title, function, operands.template, meaning)
    common = name, operands.read, operands.sizes, operands.floats
    with torch.no_grad():
        if operands.written:
            (_LAUNCH_WITH_FLOATS if operands.floats else _LAUNCH)(*common, operands.written)
        else:
            _INSPECT(*common)
    note_writes({id(x): x for x in written}.values())


def record_result(title: str, function: Callable[..., Any], arguments: Any, like: Any) -> Any:
    """Put `function(*arguments)` in the graph. It returns a new tensor, of which `like` tells."""
    operands = _Operands(arguments)
    name = _name(title, function, operands.template, "")
    read = [x.detach() for x in operands.read] if torch.is_grad_enabled() else operands.read
    return _COMPUTE(name, read, operands.sizes, like.shape, like.dtype, like.device)
