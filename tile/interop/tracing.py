"""How our host code looks to PyTorch's tracers. Nothing here imports PyTorch.

Dynamo, which reads bytecode for `torch.compile`, is kept out of it. Where a function has a form
that a graph can hold, Dynamo follows that; any other runs as it is between two graphs. The tracers
that come later run our code on tensors with no data.

`torch.compiler.disable` would need PyTorch imported, and add a quarter to the cost of a launch.
The marks that it leaves cost nothing, so we set those once PyTorch loads its tracer.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakSet

from tile.ir.builder import is_building
from tile.library.elementwise.arithmetic import cdiv
from tile.records.structs import Struct

T = TypeVar("T")

_TRACER = "torch._dynamo"
_lock = threading.RLock()
_waiting: WeakSet[FunctionType] = WeakSet()


def untraced(subject: T) -> T:
    """Mark a function, or the methods and properties of a class."""
    if isinstance(subject, type):
        for member in vars(subject).values():
            untraced(getattr(member, "fget", None) or getattr(member, "__func__", member))
    elif isinstance(subject, FunctionType):
        if "_torchdynamo_inline" not in vars(subject):
            vars(subject)["_torchdynamo_disable"] = True  # a traced caller does not inline it
        traceable(subject)
    return subject


def traceable(function: T) -> T:
    """Dynamo follows a call of it, but never starts in it. It asks `under_dynamo` first of all."""
    assert isinstance(function, FunctionType)
    with _lock:
        if _Lookout.has_seen_tracer:
            _skip(function)
        else:
            _waiting.add(function)
    return function


def traced_as(substitute: Callable[..., Any]) -> Callable[[T], T]:
    """Dynamo follows `substitute` in the function's place, at no cost to other calls.

    It is not for public functions: `functools.wraps` would copy the mark to a user's wrapper.
    """

    def mark(function: T) -> T:
        vars(function)["_torchdynamo_inline"] = substitute
        return traceable(function)

    return mark


def _skip(function: FunctionType) -> None:
    """Have neither its own frames traced, nor those that it calls. PyTorch 2.7 brought this."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


class _Lookout:
    """An import finder that finds nothing."""

    has_seen_tracer = _TRACER in sys.modules

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        if name == _TRACER:
            with _lock:
                cls.has_seen_tracer = True
                while _waiting:
                    _skip(_waiting.pop())


if not _Lookout.has_seen_tracer:
    sys.meta_path.insert(0, _Lookout)


@traced_as(lambda: True)
def under_dynamo() -> bool:
    return False


def graphs_hold_launches() -> bool:
    return bool(sys.modules["torch"].__version__ >= "2.11")


vars(graphs_hold_launches)["_dynamo_marked_constant"] = True


def require_graphs() -> None:
    """With an older PyTorch, every call of ours runs between two graphs."""
    if not graphs_hold_launches():
        _break_graph()


@untraced
def _break_graph() -> None:
    pass


# Grids are computed with `cdiv`. This form of it does not ask whether a symbolic size divides.
traced_as(lambda: False)(is_building)
traced_as(lambda x, y: -(-x // y))(inspect.unwrap(cdiv))
untraced(Struct)


def loaded_torch() -> Any:
    """The module, once it is far enough into its import for anyone to have a tensor."""
    module = sys.modules.get("torch")
    return module if hasattr(module, "autograd") else None


def is_tracing() -> bool:
    """Whether PyTorch may be running us on tensors with no data. It is quick to ask."""
    return (torch := loaded_torch()) is not None and torch._C._len_torch_dispatch_stack() > 0


def is_traced(value: Any) -> bool:
    """Whether it is a fake tensor, or one that wraps a fake."""
    torch = loaded_torch()
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    if type(value) is torch.Tensor and not is_tracing():
        return False
    return bool(torch._subclasses.fake_tensor.is_fake(value))


def is_symbolic(value: Any) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
