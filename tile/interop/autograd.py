"""What PyTorch's autograd must know of launches: what they write, and their gradients.

A program that has not imported PyTorch has no tensors, so nothing here imports it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any, TypeVar, cast

from tile.interop.tracing import is_traced, loaded_torch, under_dynamo, untraced
from tile.library.aggregates import split

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[..., Any]

_PLAIN = {int, float, bool, type(None)}
_WITHOUT = "If no gradient is needed, detach the tensors or use torch.no_grad()."


def is_tensor(value: Any) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.Tensor)


def note_writes(owners: Iterable[Any]) -> None:
    """Count a write to those that are tensors, as one of PyTorch's in-place operations would."""
    for tensor in filter(is_tensor, owners):
        torch = loaded_torch()
        torch.autograd.graph.increment_version(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            whole = tensor if tensor._base is None else tensor._base
            if not whole.is_leaf:  # an optimiser's step on a leaf leaves no history wrong
                _overwriting(torch).apply(tensor)


@cache
def version_bumper() -> Callable[[tuple[Any, ...]], None]:
    """A quicker `note_writes`, for a tuple of tensors of which none requires a gradient."""
    torch = loaded_torch()
    try:
        torch._C._increment_version(())
    except (AttributeError, TypeError):
        return note_writes
    return cast(Callable[..., None], torch._C._increment_version)


@cache
def _overwriting(torch: Any) -> Any:
    class WrittenByKernel(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any) -> Any:
            context.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            error = RuntimeError(
                "a tile kernel changed a tensor in place, and autograd cannot differentiate that. "
                "Give the launch a backward pass with @tile.differentiable. To have gradients "
                "pass as if nothing had changed, launch on tensor.detach()."
            )
            return _missing_gradient(error, gradient, gradient.shape)

    return WrittenByKernel


def _missing_gradient(error: RuntimeError, gradient: Any, shape: Any) -> Any:
    """`torch.compile` traces a backward pass that may never run, so there the error must wait."""
    if not is_traced(gradient):
        raise error
    from tile.interop.traced_gradients import refuse

    return refuse(gradient, shape, str(error), isinstance(error, NotImplementedError))


def differentiable(**rules: Rule) -> Callable[[F], F]:
    """Let PyTorch's autograd through a host function that launches kernels and returns an array.

    Each keyword names a parameter, and gives the function that computes its gradient. That takes
    any of the parameters by name, and `result`, the `gradient` of the result, and the `shape` of
    its own parameter. Only what it takes is saved. A gradient that has no function is an error
    in the backward pass. So are forward mode, `vmap`, and `out=` with tensors that need gradients.
    """

    def decorate(function: F) -> F:
        operation = _Operation(function, rules)
        mark: Any = getattr(function, "_tile_opaque", (None, None))
        is_opaque, trace_whole = mark[0] is function, mark[1]  # a wrapper may have copied it
        bare = vars(function)["__wrapped__"] if is_opaque else function

        @wraps(function)
        def tracked(*args: Any, **kwargs: Any) -> Any:
            if under_dynamo():
                if is_opaque:
                    return trace_whole(tracked, args, kwargs)
                from tile.interop.traced_gradients import trace_call

                return trace_call(operation, args, kwargs)
            torch = loaded_torch()
            if torch is None:
                return bare(*args, **kwargs)
            if _is_tracked(torch, (*args, *kwargs.values()) if kwargs else args):
                return operation.call(torch, args, kwargs)
            may_be_traced = torch._C._len_torch_dispatch_stack()
            return (function if may_be_traced else bare)(*args, **kwargs)

        # Dynamo may start here. It keeps a few graphs for each code object.
        own: Any = tracked
        own.__code__ = own.__code__.replace()
        vars(tracked)["_tile_rules"] = rules
        operation.tracked = tracked
        return cast(F, tracked)

    return decorate


@cache
def _probes(torch: Any) -> tuple[Any, ...]:
    """What `_is_tracked` asks, looked up once."""
    transforms = torch._C._are_functorch_transforms_active
    return transforms, torch.autograd.forward_ad, torch.is_grad_enabled, torch._C.TensorBase


@untraced
def _is_tracked(torch: Any, values: Iterable[Any]) -> bool:
    """Every call pays for this, so the common answers come quickly."""
    are_transforms_active, forward, is_grad_enabled, tensor = _probes(torch)
    if are_transforms_active():
        return True
    if forward._current_level >= 0:
        tangents = (forward.unpack_dual(each).tangent for each in _tensors(torch, values))
        if any(each is not None for each in tangents):
            return True
    if is_grad_enabled():
        for value in values:
            if isinstance(value, tensor):
                if value.requires_grad:
                    return True
            elif type(value) not in _PLAIN:
                if type(value) is tuple and _PLAIN.issuperset(map(type, value)):
                    continue
                if any(x.requires_grad for x in _tensors(torch, [value])):
                    return True
    return False


def _tensors(torch: Any, values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(torch, value)
        elif hasattr(value, "__dataclass_fields__") and (parts := split(value)):
            yield from _tensors(torch, parts.items)


class _Operation:
    tracked: Callable[..., Any]  # the function as its callers have it

    def __init__(self, function: Callable[..., Any], rules: Mapping[str, Rule]) -> None:
        self.function, self.name, self.rules = function, function.__name__, rules
        self.signature = inspect.signature(function)
        self.needs = {name: set(inspect.signature(rule).parameters) for name, rule in rules.items()}
        known = self.signature.parameters.keys()
        each = self.signature.parameters.values()
        self.positional = tuple(x.name for x in each if x.kind < x.VAR_POSITIONAL)
        self.defaults = {x.name: x.default for x in each if x.default is not x.empty}
        for name, needs in self.needs.items():
            for unknown in sorted({name} - known | needs - known - {"result", "gradient", "shape"}):
                raise TypeError(f"{self.name}() has no parameter {unknown!r}")

    def lacks(self, name: str) -> str:
        return f"{self.name}() has no backward pass for `{name}` yet. {_WITHOUT}"

    @untraced
    def call(self, torch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.arguments.get("out") is not None:
            if _is_tracked(torch, [x for name, x in bound.arguments.items() if name != "out"]):
                raise RuntimeError(
                    f"{self.name}() gives no gradients with out=; use its result. {_WITHOUT}"
                )
            return self.function(*args, **kwargs)
        found = [
            (name, x) for name in bound.arguments for x in _tensors(torch, [bound.arguments[name]])
        ]
        call = _Call(self, bound, [name for name, _ in found])
        return _node(torch, self.name).apply(call, *(tensor for _, tensor in found))


class _Call:
    """One call of an operation. `names` has the parameter of each of the tensors."""

    def __init__(
        self, operation: _Operation, bound: inspect.BoundArguments, names: list[str]
    ) -> None:
        self.operation, self.bound, self.names = operation, bound, names

    def arguments(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """`torch.func` hands over other objects than the caller's."""
        given, pairs = self.bound.arguments, zip(self.names, tensors, strict=True)
        return given | {name: tensor for name, tensor in pairs if is_tensor(given[name])}

    def forward(self, *tensors: Any) -> Any:
        bound = inspect.BoundArguments(self.bound.signature, self.arguments(tensors))
        result = self.operation.function(*bound.args, **bound.kwargs)
        if not is_tensor(result):
            raise TypeError(
                f"the result of {self.operation.name}() is a {type(result).__name__}, which "
                f"cannot carry gradients to the tensors among its arguments. {_WITHOUT}"
            )
        return result


class _Backward:
    """What the rules of a call need. It keeps no tensor: those are saved in the context."""

    def __init__(self, context: Any, call: _Call, tensors: Sequence[Any], result: Any) -> None:
        self.operation, self.names = call.operation, call.names
        values = call.arguments(tensors) | {"result": result}
        self.inputs = [(x.shape, x.device) for x in tensors]
        self.places = {name for name, x in values.items() if is_tensor(x)}
        wanted = zip(self.names, context.needs_input_grad[1:], strict=True)
        needs = set().union(
            *(self.operation.needs.get(name, ()) for name, is_on in wanted if is_on)
        )
        self.saved = sorted(needs & self.places)
        self.others = {name: values[name] for name in needs & values.keys() - self.places}
        context.save_for_backward(*(values[name] for name in self.saved))

    def gradients(self, context: Any, gradient: Any) -> Iterator[Any]:
        operation, saved = self.operation, zip(self.saved, context.saved_tensors, strict=True)
        values = self.others | dict(saved, gradient=gradient)
        inputs = zip(self.names, self.inputs, context.needs_input_grad[1:], strict=True)
        for name, (shape, device), is_wanted in inputs:
            if not is_wanted:
                yield None
                continue
            try:
                if name not in operation.rules or name not in self.places:
                    raise NotImplementedError(operation.lacks(name))
                known = {"shape": shape} | values
                found = operation.rules[name](**{x: known[x] for x in operation.needs[name]})
            except NotImplementedError as error:
                found = _missing_gradient(error, gradient, shape)
            yield found.to(device)


@cache
def _node(torch: Any, name: str) -> Any:
    """An autograd function whose name tracebacks and `grad_fn` show."""

    def forward(call: _Call, *tensors: Any) -> Any:
        return call.forward(*tensors)

    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.plan = _Backward(context, inputs[0], inputs[1:], output)

    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        return None, *context.plan.gradients(context, gradient)

    def jvp(*arguments: Any) -> None:
        raise NotImplementedError(f"{name}() has no forward-mode derivative; use backward mode")

    def vmap(*arguments: Any) -> None:
        raise NotImplementedError(f"{name}() cannot run under vmap; give it the whole batch")

    methods: list[Rule] = [forward, setup_context, untraced(backward), jvp, vmap]
    members = {each.__name__: staticmethod(each) for each in methods}
    return type(f"tile_{name}", (torch.autograd.Function,), members)
