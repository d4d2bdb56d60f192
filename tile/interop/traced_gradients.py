"""`tile.differentiable` inside `torch.compile`. This is imported only while PyTorch traces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tile.interop.results import items_of, regrouped
from tile.interop.tracing import traceable, under_dynamo


@torch.library.custom_op("tile::refuse", mutates_args=())  # type: ignore[untyped-decorator]
def refuse(gradient: torch.Tensor, shape: Sequence[int], reason: str, is_gap: bool) -> torch.Tensor:
    """Stands for a gradient that cannot be computed."""
    raise (NotImplementedError if is_gap else RuntimeError)(reason)


refuse.register_fake(lambda gradient, shape, reason, is_gap: gradient.new_empty(shape))


@traceable
def trace_call(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What Dynamo follows. It leaves all but the plain cases to the code that runs outside."""
    if not under_dynamo():  # after a graph break
        return operation.tracked(*args, **kwargs)
    if operation.autocast:
        args, kwargs = operation.narrowed(torch, args, kwargs)
    given = {**operation.defaults, **dict(zip(operation.positional, args)), **kwargs}  # noqa: B905
    tracked = [x for x in _tensors((*args, *kwargs.values())) if x.requires_grad]
    if not torch.is_grad_enabled() or not tracked:
        return operation.function(*args, **kwargs)
    names = [n for n, x in given.items() if isinstance(x, torch.Tensor) and x.requires_grad]
    is_plain = len(names) == len(tracked) and len(args) <= len(operation.positional)
    if not is_plain or given.get("out") is not None:
        torch._dynamo.graph_break(f"{operation.name}() cannot give these tensors gradients")
    # Dynamo takes no tensor twice.
    tensors = [given[name].view_as(given[name]) for name in names]
    return _Traced.apply(operation, given, names, len(args), tuple(kwargs), *tensors)


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)
        elif hasattr(type(value), "__dataclass_fields__"):
            yield from _tensors([getattr(value, name) for name in type(value).__dataclass_fields__])


class _Traced(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        operation: Any,
        given: dict[str, Any],
        names: list[str],
        count: int,
        keywords: tuple[str, ...],
        *tensors: Any,
    ) -> Any:
        values = {**given, **dict(zip(names, tensors))}  # noqa: B905
        result, saved = operation.run_for_gradients(
            [values[name] for name in operation.positional[:count]],
            {name: values[name] for name in keywords},
        )
        needs = [x for x in values if any(x in operation.needs.get(name, ()) for name in names)]
        keeps_result = any("result" in operation.needs.get(name, ()) for name in names)
        results = items_of(result) if keeps_result else ()
        context.operation, context.names = operation, names
        context.shapes = [tensor.shape for tensor in tensors]
        context.devices = [tensor.device for tensor in tensors]
        context.kept = [x for x in needs if isinstance(values[x], torch.Tensor)]
        context.others = {x: values[x] for x in needs if x not in context.kept}
        context.kind, context.count = (
            type(result) if isinstance(result, tuple) else object,
            len(results),
        )
        context.save_for_backward(*[values[x] for x in context.kept], *results, *saved)
        return result

    @staticmethod
    def backward(context: Any, *pulls: Any) -> tuple[Any, ...]:
        operation, tensors, found = context.operation, context.saved_tensors, {}
        outputs = tensors[len(context.kept) :]
        values = {
            "saved": tuple(outputs[context.count :]),
            "wanted": tuple(context.names),
            **context.others,
            **dict(zip(context.kept, tensors)),  # noqa: B905
            "result": regrouped(context.kind, outputs[: context.count]) if context.count else None,
            "gradient": regrouped(context.kind, pulls),
        }
        for name, shape in zip(context.names, context.shapes):  # noqa: B905
            if name not in operation.rules:
                found[name] = refuse(pulls[0], shape, operation.lacks(name), True)
            elif name not in found:
                known = {"shape": shape, **values}
                given = operation.rules[name](
                    **{x: known[x] for x in sorted(operation.needs[name])}
                )
                found.update(given if isinstance(given, dict) else {name: given})
        pairs = zip(context.names, context.devices)  # noqa: B905
        return None, None, None, None, None, *[found[name].to(device) for name, device in pairs]
