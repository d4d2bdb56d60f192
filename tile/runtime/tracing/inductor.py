"""Three things that Inductor gets wrong for operators that write in place, put right for ours.

Each would give wrong numbers and no error, in PyTorch 2.11 and 2.13 alike. Other operators are left
as they are.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from torch._higher_order_ops import auto_functionalize
from torch.utils._pytree import tree_leaves

from tile.runtime.tracing.stand_ins import StandIns


def correct_writes(namespace: str) -> None:
    """Step in where Inductor turns an operator back into one that writes, on copies if need be."""
    expand = auto_functionalize.auto_functionalized_v2_dense

    def expand_ours(operator: Any, /, *rest: Any, **kwargs: Any) -> Any:
        if getattr(operator, "namespace", None) != namespace or not rest or rest[0] is None:
            return expand(operator, *rest, **kwargs)
        _lower_with_care(operator)
        (copied,) = rest
        bases = [_copy(x) if i in copied else x for i, x in enumerate(kwargs.pop("_all_bases"))]
        return expand(operator, (), _all_bases=bases, **kwargs)

    auto_functionalize.auto_functionalized_v2_dense = expand_ours


def _copy(tensor: Any) -> Any:
    """Inductor's own starts from the wrong element, if the tensor is a slice or a clone of one."""
    if StandIns().view(tensor).is_dense():
        return tensor.clone()
    reach = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


@cache
def _lower_with_care(operator: Any) -> None:
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(operator, warn=False)
    call = lowering.lowerings[operator]

    def buffer_of(tensor: Any) -> str:
        return str(ir.ExternKernel.realize_input(tensor).get_name())

    def apart(tensor: Any) -> Any:
        copy = ir.ExternKernel.copy_input(tensor)
        return ir.ExternKernel.require_exact_strides(copy, tensor.get_stride())

    def lower(name: str, read: list[Any], sizes: Any, floats: Any, *written: Any) -> Any:
        buffers = dict.fromkeys(map(buffer_of, tree_leaves(written)))
        # Inductor drops the clone in `kernel(x, x.clone())`, as if reads came before writes.
        read = [apart(x) if buffer_of(x) in buffers else x for x in read]
        # It would put off arithmetic on a tensor's old value until just after the write.
        for buffer in buffers:
            V.graph.mark_buffer_mutated(buffer)
        return call(name, read, sizes, floats, *written)

    lowering.lowerings[operator] = lower
