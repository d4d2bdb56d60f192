"""Refuses a second derivative that would take what a bare launch has written for a constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def with_history(
    rule: Callable[[Any], dict[str, Any]], taken: Any, tracked: Sequence[Any], name: str
) -> dict[str, Any]:
    """The gradients that `rule` computes from `taken`, whose `tracked` tensors have a history."""
    with _Watch() as watch:
        gradients = rule(taken)
    made = [x for x in (*watch.made, *gradients.values()) if isinstance(x, torch.Tensor)]
    if not any(x._version and not x.requires_grad for x in made):
        return gradients
    return {
        key: x if x is None else _FirstDerivative.apply(name, lambda x, *_: x.detach(), x, *tracked)
        for key, x in gradients.items()
    }


def under_transforms(
    rule: Callable[[Any], dict[str, Any]], taken: Any, name: str
) -> dict[str, Any]:
    """`torch.func` wraps tensors, and a launch needs their memory. A `Function` unwraps them."""
    try:
        return rule(taken)
    except RuntimeError:  # any other cause comes again
        leaves, tree = torch.utils._pytree.tree_flatten(taken)
    found: dict[str, Any] = {}

    def unwrapped(*own: Any) -> tuple[Any, ...]:
        found.update(rule(torch.utils._pytree.tree_unflatten(own, tree)))
        return tuple(found.values())

    gradients = _FirstDerivative.apply(name, unwrapped, *leaves)
    return dict(zip(found, gradients, strict=True))


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Keeps the new tensors, but for those of functions that have their own backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Any] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and torch.is_grad_enabled() and not result._version:
            self.made.append(result)
        return result


class _FirstDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(name: str, compute: Callable[..., Any], *sources: Any) -> Any:
        return compute(*sources)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.operation = inputs[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            f"{context.operation}() has no second derivative, since a kernel writes its "
            "gradient. Launch that kernel in a function with a @tile.differentiable of its own."
        )
