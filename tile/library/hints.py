"""What to tell someone who writes a name from Triton, Numba or PyTorch."""

from __future__ import annotations

_INSTEAD = {
    "program_id": "`tile.bid(axis)`",
    "num_programs": "`tile.num_blocks(axis)`",
    "blockIdx": "`tile.bid(axis)`",
    "gridDim": "`tile.num_blocks(axis)`",
    "threadIdx grid": "`tile.arange(size)`: a kernel works on whole tiles, and has no threads",
    "syncthreads debug_barrier shared": "nothing: the compiler places shared memory and barriers",
    "jit": "`@tile.kernel`. The functions that a kernel calls need no decorator",
    "constexpr": "`tile.Constant[int]`",
    "dot": "`tile.mma(a, b, acc)` or `a @ b`",
    "to cast type float half": "`.astype(dtype)`",
    "trans t": "`.T` or `tile.transpose`",
    "T mT": '`tile.load(..., order="F")`, or `.T` of a tile or of the array that you pass',
    "relu": "`tile.maximum(x, 0)`",
    "silu": "`x * tile.sigmoid(x)`",
    "gelu": "`0.5 * x * (1 + tile.erf(x * 0.5**0.5))`",
    "softmax": "`tile.exp`, `.max()` and `.sum()`, or on the host `tile.kernels.softmax`",
    "view ravel": "`.reshape(shape)`",
    "unsqueeze": "`x[:, None]` or `tile.expand_dims`",
    "numel": "`.size`",
    "stride": "`.strides`, though `tile.load` and `tile.gather` apply the strides themselves",
    "data_ptr make_block_ptr make_tensor_descriptor advance": "`tile.load(array, index, shape)`",
    "element_ty": "the array's `.dtype`",
    "static_range": "`tile.static_iter(range(...))`",
    "range": "Python's `range`",
    "static_print device_print": "Python's `print`",
    "device_assert": "Python's `assert`",
    "multiple_of": "`tile.assume_divisible_by(x, divisor)`",
    "max_contiguous max_constancy": "nothing: the compiler finds runs of neighbours itself",
    "zeros_like": "`tile.zeros(x.shape, x.dtype)`",
    "associative_scan": "`tile.scan(x, axis, function, identity)`",
    "clamp": "`tile.clip`",
    "join": "`tile.stack((a, b), -1)`",
    "split": "`x[..., 0], x[..., 1]`",
    "concatenate": "`tile.cat`",
    "rand": "`tile.random_uniform`",
    "randn": "`tile.random_normal`",
    "randint": "`tile.philox`",
    "inline_asm_elementwise": "`tile.inline_ptx`",
    "math libdevice extra language": "the function of the same name in `tile` itself",
    "next_power_of_2": "the size itself: a tile may have any extents",
    "int1": "`tile.bool_`",
}
_BY_NAME = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}

_KEYWORDS = {
    "other": "Give `padding_value=`. Elements outside the array need no mask.",
    "boundary_check": "Every access is checked, so leave it out.",
    "padding_option": "Give `padding_value=`.",
    "keep_dims": "Write `keepdims=`.",
    "keepdim": "Write `keepdims=`.",
    "dim": "Write `axis=`.",
    "sem": "Write `memory_order=`.",
    "scope": "Write `memory_scope=`.",
    "allow_tf32": "Convert the operands with `.astype(tile.tfloat32)`.",
    "input_precision": "Convert the operands with `.astype(tile.tfloat32)`.",
    "out_dtype": "The result has the dtype of `acc`.",
    "bitcast": "Use `tile.bitcast(x, dtype)`.",
}


def instead_of(name: str) -> str:
    """A hint for an attribute that does not exist, or the empty string."""
    return f"For `{name}`, use {_BY_NAME[name]}." if name in _BY_NAME else ""


def on_the_host(name: str) -> str:
    """A hint for an operation that is called outside a kernel, or the empty string."""
    is_constructor = name in ("zeros", "ones", "full", "arange", "astile")
    return (
        ". To make an array, use NumPy, `tile.empty` or `tile.to_device`" if is_constructor else ""
    )


def for_call(function: str, count: int, keywords: set[str]) -> str:
    """A hint for a call with `count` positional arguments and these unknown keywords."""
    if function == "arange" and count > 1:
        return "It takes a size: write `tile.arange(stop - start, start=start)`."
    return next((_KEYWORDS[name] for name in sorted(keywords) if name in _KEYWORDS), "")
