"""Tensors with no memory and symbolic numbers, as arguments that can be compiled for."""

from __future__ import annotations

from typing import Any

from tile.interop.arrays import OwnArray
from tile.interop.libraries import torch_element
from tile.interop.tracing import is_symbolic, is_traced, loaded_torch
from tile.interop.view import ArrayView
from tile.runtime.tracing.templates import substituted

_FIRST_ADDRESS, _SPACING = 1 << 62, 1 << 48  # far from any real array, and from each other
_UNKNOWN_SIZE = 64  # stands for one that depends on data


class HeldFloat:
    """A Python float that a graph keeps in a tensor on the host, so that it may change."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def example(number: Any) -> Any:
    """The value that a symbolic number has in this trace. Asking ties the graph to nothing."""
    if not is_symbolic(number):
        return number
    hint = number.node.hint
    return number.node.pytype(_UNKNOWN_SIZE if hint is None else hint)


class StandIns:
    """Tensors are laid out as an allocator would: each storage aligned, and apart from the rest."""

    def __init__(self) -> None:
        self._storages: dict[int, int] = {}

    def of(self, values: Any) -> Any:
        return substituted(self._leaf, values) if loaded_torch() else values

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, HeldFloat):
            return 0.0
        is_meta = isinstance(value, loaded_torch().Tensor) and value.is_meta
        if not (is_meta or is_traced(value)):
            return example(value)
        return OwnArray(self.view(value))

    def view(self, tensor: Any) -> ArrayView:
        element = torch_element(tensor)
        number = self._storages.setdefault(_storage_id(tensor), len(self._storages))
        offset = example(tensor.storage_offset()) * element.itemsize
        return ArrayView(
            _FIRST_ADDRESS + number * _SPACING + offset,
            tuple(map(example, tensor.shape)),
            tuple(example(stride) * element.itemsize for stride in tensor.stride()),
            element,
            tensor,
        )


def _storage_id(tensor: Any) -> int:
    transforms = loaded_torch()._C._functorch
    while transforms.is_functorch_wrapped_tensor(tensor):
        tensor = transforms.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)
