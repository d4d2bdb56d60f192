"""`tile.differentiable` inside `torch.compile`. This is imported only while PyTorch traces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tile.interop.refusals import refuse
from tile.interop.results import items_of, regrouped
from tile.interop.tracing import traceable, under_dynamo
from tile.interop.writes import lost_value, note_writes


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
    operation = operation.variant(given)
    # Dynamo takes no tensor twice.
    tensors = [given[name].view_as(given[name]) for name in names]
    versions = [given[name]._version for name in names]
    result = _Traced.apply(operation, given, names, len(args), tuple(kwargs), *tensors)
    taken = [name for name in names if any(name in operation.needs.get(x, ()) for x in names)]
    originals = {name: given[name] for name in names}
    results = _after_writes(originals, versions, list(items_of(result)), operation.name, taken)
    return regrouped(type(result) if isinstance(result, tuple) else object, results)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _after_writes(
    tensors: dict[str, Any],
    versions: list[Any],
    results: list[Any],
    function: str,
    taken: list[str],
) -> list[Any]:
    """Give the arguments that were changed in place their history, as `mark_dirty` would.

    Dynamo knows no versions. They are integers once the graph runs, or autograd traces it.
    """
    for (name, tensor), version in zip(tensors.items(), versions, strict=True):
        if type(version) is int and tensor._version != version:
            if name in taken:
                raise lost_value(function, name)
            same = [k for k, x in enumerate(results) if _place(x) == _place(tensor)]
            results = [x.clone() if k in same else x for k, x in enumerate(results)]
            if same:
                tensor.copy_(results[same[0]])
            else:
                note_writes([tensor])
    return results


def _place(x: Any) -> tuple[Any, ...]:
    return id(x if x._base is None else x._base), x.storage_offset(), x.shape, x.stride()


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
            "gradient": regrouped(context.kind, [x.resolve_conj().resolve_neg() for x in pulls]),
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
