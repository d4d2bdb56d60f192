"""Arguments that share memory with one that a traced kernel writes.

PyTorch may hand an operator a copy of what it writes, and copy that back. So an operator takes the
tensors that such arguments are views of, and we make the views again when it runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from tile.interop.view import overlapping_runs
from tile.runtime.tracing.stand_ins import StandIns
from tile.runtime.tracing.templates import Derived


@dataclass(frozen=True)
class View(Derived):
    """PyTorch's own way of making it again goes wrong if `base` does not start its storage."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int  # from the first element of `base`

    def value(self) -> Any:
        base = self.base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def _base(tensor: Any) -> Any:
    base = tensor._base
    if base is None and torch.is_inference_mode_enabled():
        base = getattr(tensor, "_inference_mode_base", None)
    return tensor if base is None else base


def as_view(tensor: Any) -> Any:
    """Other tracers make no copies, and may not know the base of a graph's input."""
    base = _base(tensor)
    if base is tensor or base.dtype != tensor.dtype or not isinstance(tensor, FunctionalTensor):
        return tensor
    offset = tensor.storage_offset() - base.storage_offset()
    return View(base, tuple(tensor.shape), tensor.stride(), offset)


def with_aliases(written: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Those of `tensors` that have the base of a written one."""

    def meet(*pair: Any) -> bool:
        return any(len(run.views) == 2 for run in overlapping_runs(map(stand_ins.view, pair)))

    stand_ins, bases = StandIns(), {id(_base(x)) for x in written}
    for target, other in itertools.product({id(x): x for x in written}.values(), tensors):
        if _base(other) is not _base(target) and torch._C._is_alias_of(target, other):
            is_copied_too = id(_base(other)) in bases
            if meet(_base(target), _base(other)) if is_copied_too else meet(target, other):
                raise ValueError(
                    "PyTorch cannot trace a write to memory that two arguments share, unless "
                    "both are views of one tensor; detach() and view(dtype) make another tensor"
                )
    return [x for x in tensors if id(_base(x)) in bases]
