"""An error in a traced backward pass. This is imported only while PyTorch traces."""

from __future__ import annotations

from collections.abc import Sequence

import torch


@torch.library.custom_op("tile::refuse", mutates_args=())  # type: ignore[untyped-decorator]
def refuse(gradient: torch.Tensor, shape: Sequence[int], reason: str, is_gap: bool) -> torch.Tensor:
    """Stands for a gradient that cannot be computed."""
    raise (NotImplementedError if is_gap else RuntimeError)(reason)


refuse.register_fake(lambda gradient, shape, reason, is_gap: gradient.new_empty(shape))
