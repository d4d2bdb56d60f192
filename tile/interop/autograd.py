"""The gradients of launches, for PyTorch's autograd.

A program that has not imported PyTorch has no tensors, so nothing here imports it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any, TypeVar, cast

from tile.interop.results import items_of, regrouped
from tile.interop.tracing import loaded_torch, traceable, under_dynamo, untraced
from tile.interop.writes import is_tensor, lost_value, missing_gradient, note_writes
from tile.library.aggregates import split

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[..., Any]
Place = str | tuple[str, int]  # a parameter, or an item of one

_PLAIN = {int, float, bool, type(None)}
_OF_THE_CALL = {"result", "gradient", "shape", "saved", "wanted"}  # what else a rule may take
_STOP_AUTOCAST = "out", "dtype", "compute_dtype"
_WITHOUT = "If no gradient is needed, detach the tensors or use torch.no_grad()."


def differentiable(
    *,
    autocast: Sequence[str] = (),
    forward: Rule | None = None,
    if_given: Any = None,
    **rules: Rule,
) -> Callable[[F], F]:
    """Let PyTorch's autograd through a host function that launches kernels.

    Each keyword names a parameter, and gives the function that computes its gradient. That takes
    any of the parameters by name, and `result`, the `gradient` of the result, and the `shape` of
    its own parameter. Only what it takes is saved. If the result is a tuple of arrays, so is
    `gradient`, with None for those that were not used. One function may serve several parameters
    at once: it returns a dict, and may take the names that are `wanted`. So must the function for
    a tuple or list of tensors, whose items have the names `(parameter, index)`.

    `if_given` maps a parameter to other such functions, for the calls in which it is not None.

    `forward` runs in the function's place when gradients are needed. It returns the result and a
    tuple of other new arrays, which a gradient's function takes as `saved`. Under `torch.autocast`,
    the parameters named in `autocast` are converted, unless the call gives `out` or a dtype.

    The function may change a tensor in place and return it, as PyTorch's `mul_` does.

    A gradient that has no function is an error in the backward pass. So are forward mode, `vmap`,
    and `out=` with tensors that need gradients.
    """

    def decorate(function: F) -> F:
        operation = _Operation(function, rules, forward, tuple(autocast), if_given or {})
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
            if autocast and torch._C._is_any_autocast_enabled():
                args, kwargs = operation.narrowed(torch, args, kwargs)
            if _is_tracked(torch, (*args, *kwargs.values()) if kwargs else args):
                return operation.call(torch, args, kwargs)
            may_be_traced = torch._C._len_torch_dispatch_stack()
            return (function if may_be_traced else bare)(*args, **kwargs)

        # Dynamo may start here. It keeps a few graphs for each code object.
        own: Any = tracked
        own.__code__ = own.__code__.replace()
        vars(tracked)["_tile_rules"] = rules, forward, if_given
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

    def __init__(
        self,
        function: Callable[..., Any],
        rules: Mapping[str, Rule],
        forward: Rule | None,
        autocast: tuple[str, ...],
        if_given: Mapping[str, Mapping[str, Rule]],
    ) -> None:
        self.function, self.name, self.rules = function, function.__name__, rules
        self.forward, self.autocast = forward, autocast
        self.variants = {
            name: _Operation(function, own, forward, autocast, {}) for name, own in if_given.items()
        }
        self.signature = inspect.signature(function)
        self.needs = {name: set(inspect.signature(rule).parameters) for name, rule in rules.items()}
        each = self.signature.parameters.values()
        self.positional = tuple(x.name for x in each if x.kind < x.VAR_POSITIONAL)
        self.defaults = {x.name: x.default for x in each if x.default is not x.empty}
        self.is_variadic = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in each)
        taken = set().union(*self.needs.values()) - _OF_THE_CALL
        named = {*rules, *autocast, *if_given, *taken}
        for unknown in sorted(named - self.signature.parameters.keys()):
            raise TypeError(
                f"{self.name}() has no parameter {unknown!r}. Beside those, the function for a "
                f"gradient may take {', '.join(sorted(_OF_THE_CALL))}"
            )

    @traceable
    def variant(self, given: Mapping[str, Any]) -> _Operation:
        """The operation that has the rules for these arguments."""
        for name, other in self.variants.items():
            if given.get(name) is not None:
                return other
        return self

    def gradients_by(self, name: str, taken: Mapping[str, Any]) -> dict[Any, Any]:
        """What the rule for a parameter gives, by parameter."""

        def run(arguments: Mapping[str, Any]) -> dict[str, Any]:
            given = self.rules[name](**arguments)
            return given if isinstance(given, dict) else {name: given}

        torch = loaded_torch()
        is_transformed = torch._C._are_functorch_transforms_active()
        if not (torch.is_grad_enabled() or is_transformed):
            return run(taken)
        from tile.interop.second_derivatives import under_transforms, with_history

        if is_transformed:
            return under_transforms(run, taken, self.name)
        tracked = [x for x in _tensors(torch, taken.values()) if x.requires_grad]
        return with_history(run, taken, tracked, self.name) if tracked else run(taken)

    def lacks(self, name: str) -> str:
        return f"{self.name}() has no backward pass for `{name}` yet. {_WITHOUT}"

    @traceable
    def narrowed(self, torch: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments, as autocast would give them to one of PyTorch's own products."""
        given = {**dict(zip(self.positional, args)), **kwargs}  # noqa: B905
        chosen = {name: given[name] for name in self.autocast if given.get(name) is not None}
        are_tensors = all(isinstance(x, torch.Tensor) for x in chosen.values())
        if not are_tensors or any(given.get(name) is not None for name in _STOP_AUTOCAST):
            return args, kwargs
        for name, x in chosen.items():
            is_eligible = x.dtype in (torch.float32, torch.float16, torch.bfloat16)
            if is_eligible and torch.is_autocast_enabled(x.device.type):
                given[name] = x.to(torch.get_autocast_dtype(x.device.type))
        return self.replaced(given, args, kwargs)

    @traceable
    def replaced(
        self, given: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The same call, with the values that `given` has for its parameters."""
        named = [given[name] for name in self.positional[: len(args)]]
        return (*named, *args[len(named) :]), {
            name: given.get(name, x) for name, x in kwargs.items()
        }

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not self.is_variadic:  # `bind` is slow, and a wrong call fails when it is made
            return {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    @traceable
    def run_for_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result, and what else is to be saved."""
        if self.forward is None:
            return self.function(*args, **kwargs), ()
        return self.forward(*args, **kwargs)

    @untraced
    def call(self, torch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self.by_name(args, kwargs)
        if given.get("out") is not None:
            if _is_tracked(torch, [x for name, x in given.items() if name != "out"]):
                raise RuntimeError(
                    f"{self.name}() gives no gradients with out=; use its result. {_WITHOUT}"
                )
            return self.function(*args, **kwargs)
        found = [
            (place, x)
            for name, value in given.items()
            if type(value) not in _PLAIN
            for place, item in _items(name, value)
            for x in _tensors(torch, [item])
        ]
        call = _Call(self.variant(given), given, (args, kwargs), [name for name, _ in found])
        node = _node(torch, self.name, torch._C._are_functorch_transforms_active())
        outputs = node.apply(call, *[tensor for _, tensor in found])
        note_writes(found[place][1] for place in call.written if place not in call.returned)
        return regrouped(call.kind, outputs[: call.count])


def _items(name: str, value: Any) -> list[tuple[Place, Any]]:
    if type(value) in (tuple, list):
        return [((name, k), x) for k, x in enumerate(value)]
    return [(name, value)]


def _parameter(place: Place) -> str:
    return place if isinstance(place, str) else place[0]


def _at(arguments: Mapping[str, Any], place: Place) -> Any:
    return arguments[place] if isinstance(place, str) else arguments[place[0]][place[1]]


def _with(arguments: Mapping[str, Any], values: Iterable[tuple[Place, Any]]) -> dict[str, Any]:
    """A copy of `arguments` with these values in their places."""
    changed = dict(arguments)
    for place, x in values:
        if isinstance(place, str):
            changed[place] = x
        else:
            items, k = changed[place[0]], place[1]
            changed[place[0]] = type(items)([*items[:k], x, *items[k + 1 :]])
    return changed


class _Call:
    """One call of an operation. `names` has the parameter or item that holds each tensor."""

    kind: type  # of its result
    count: int  # of the arrays in that
    written: list[int]  # the places of the tensors that it changed
    returned: list[int]  # those of them that are results too

    def __init__(
        self, operation: _Operation, given: dict[str, Any], spelling: Any, names: list[Place]
    ) -> None:
        self.operation, self.given, self.spelling, self.names = operation, given, spelling, names
        self.places = {name for name in names if is_tensor(_at(given, name))}  # none deeper

    def arguments(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """`torch.func` hands over other objects than the caller's."""
        pairs = zip(self.names, tensors, strict=True)
        return _with(self.given, [pair for pair in pairs if pair[0] in self.places])

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        """The arrays of the result, and then those that are only saved."""
        args, kwargs = self.operation.replaced(self.arguments(tensors), *self.spelling)
        versions = _versions(tensors)
        result, saved = self.operation.run_for_gradients(args, kwargs)
        items = items_of(result)
        if not is_tensor(items[0]):
            raise TypeError(
                f"the result of {self.operation.name}() is a {type(items[0]).__name__}, which "
                f"cannot carry gradients to the tensors among its arguments. {_WITHOUT}"
            )
        self.kind, self.count = type(result), len(items)
        pairs = enumerate(zip(versions, _versions(tensors), strict=True))
        self.written = [place for place, (old, new) in pairs if old != new]
        self.returned = [k for k in self.written if any(x is tensors[k] for x in items)]
        return *items, *saved


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [0 if x.is_inference() else x._version for x in tensors]


class _Backward:
    """What the rules of a call need. It keeps no tensor: those are saved in the context."""

    def __init__(self, context: Any, call: _Call, tensors: Sequence[Any], outputs: Any) -> None:
        self.operation, self.names = call.operation, call.names
        self.kind, self.count = call.kind, call.count
        values = call.arguments(tensors)
        self.inputs = [(x.shape, x.device) for x in tensors]
        self.places = call.places
        flags = zip(self.names, context.needs_input_grad[1:], strict=True)
        self.wanted = tuple(name for name, is_on in flags if is_on)
        needs = set().union(*(self.operation.needs.get(_parameter(x), ()) for x in self.wanted))
        self.kept = [x for x in self.names if x in self.places and _parameter(x) in needs]
        taken = {name: values[name] for name in needs & values.keys()}
        self.others = _with(taken, [(place, None) for place in self.kept])
        results, saved = outputs[: call.count], outputs[call.count :]
        if call.written:
            self._mark_written(context, call, tensors)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*saved)
        context.save_for_backward(
            *(x if "result" in needs else None for x in results),
            *(_at(values, place) for place in self.kept),
            *(saved if "saved" in needs else ()),
        )

    def _mark_written(self, context: Any, call: _Call, tensors: Sequence[Any]) -> None:
        """The caller's own name for a tensor that was changed in place must get its history."""
        for place in call.written:
            name, tensor = call.names[place], tensors[place]
            if name in self.kept and tensor.requires_grad:
                raise lost_value(self.operation.name, _parameter(name))
            if place in call.returned and place and tensor._base is not None:
                raise RuntimeError(  # PyTorch would give the view's gradient to the first tensor
                    f"{self.operation.name}() changes the view `{_parameter(name)}` in place, so "
                    "that must be the first tensor among its arguments"
                )
        context.mark_dirty(*(tensors[place] for place in call.returned))

    def gradients(self, context: Any, pulls: Sequence[Any]) -> Iterator[Any]:
        operation, tensors = self.operation, iter(context.saved_tensors)
        values = {"result": regrouped(self.kind, [next(tensors) for _ in range(self.count)])}
        values |= _with(self.others, [(place, next(tensors)) for place in self.kept])
        # Autograd conjugates and negates lazily, which a kernel cannot see.
        plain = [x if x is None else x.resolve_conj().resolve_neg() for x in pulls[: self.count]]
        values["gradient"] = regrouped(self.kind, plain)
        values = {"saved": tuple(tensors), "wanted": self.wanted} | values
        pull, found = next((x for x in pulls if x is not None), None), dict[Place, Any]()
        inputs = zip(self.names, self.inputs, context.needs_input_grad[1:], strict=True)
        for place, (shape, device), is_wanted in inputs:
            if not is_wanted or pull is None:
                yield None
                continue
            name = _parameter(place)
            try:
                if place not in found and name in operation.rules and place in self.places:
                    known = {"shape": shape} | values
                    taken = {x: known[x] for x in operation.needs[name]}
                    found |= operation.gradients_by(name, taken)
                if place not in found:
                    raise NotImplementedError(operation.lacks(name))
                gradient = found[place]
            except NotImplementedError as error:
                gradient = missing_gradient(error, pull, shape)
            yield None if gradient is None else gradient.to(device)


@cache
def _node(torch: Any, name: str, is_transformed: bool) -> Any:
    """An autograd function whose name tracebacks and `grad_fn` show.

    `torch.func` needs a separate `setup_context`, which makes PyTorch slow to call it.
    """

    def forward(call: _Call, *tensors: Any) -> Any:
        return call.forward(*tensors)

    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.plan = _Backward(context, inputs[0], inputs[1:], output)

    def forward_and_set_up(context: Any, *inputs: Any) -> Any:
        setup_context(context, inputs, output := forward(*inputs))
        return output

    def backward(context: Any, *pulls: Any) -> tuple[Any, ...]:
        return None, *context.plan.gradients(context, pulls)

    def jvp(*arguments: Any) -> None:
        raise NotImplementedError(f"{name}() has no forward-mode derivative; use backward mode")

    def vmap(*arguments: Any) -> None:
        raise NotImplementedError(f"{name}() cannot run under vmap; give it the whole batch")

    methods: dict[str, Rule] = {"backward": untraced(backward), "jvp": jvp, "vmap": vmap}
    if is_transformed:
        methods |= {"forward": forward, "setup_context": setup_context}
    else:
        methods["forward"] = forward_and_set_up
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"tile_{name}", (torch.autograd.Function,), members)
