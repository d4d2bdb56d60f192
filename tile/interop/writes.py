"""What PyTorch's autograd must know of the tensors that launches write.

A program that has not imported PyTorch has no tensors, so nothing here imports it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

from tile.interop.tracing import is_traced, loaded_torch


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
        def forward(tensor: Any) -> Any:
            return tensor

        @staticmethod
        def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
            context.mark_dirty(*inputs)

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            error = RuntimeError(
                "a tile kernel changed a tensor in place, and autograd cannot differentiate that. "
                "Give the launch a backward pass with @tile.differentiable. To have gradients "
                "pass as if nothing had changed, launch on tensor.detach()."
            )
            return missing_gradient(error, gradient, gradient.shape)

    return WrittenByKernel


def missing_gradient(error: RuntimeError, gradient: Any, shape: Any) -> Any:
    """`torch.compile` traces a backward pass that may never run, so there the error must wait."""
    if not is_traced(gradient):
        raise error
    from tile.interop.refusals import refuse

    return refuse(gradient, shape, str(error), isinstance(error, NotImplementedError))


def lost_value(function: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{function}() changes `{name}` in place, so the function for a gradient cannot take it. "
        "For the new value take `result`, and for the old one have `forward` save a clone."
    )
