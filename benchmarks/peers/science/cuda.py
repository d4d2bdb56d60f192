"""Runs the CUDA C of this folder through CuPy, on PyTorch's tensors."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent
C_TYPES = {"float32": "float", "float64": "double"}


@cache
def _compiled(source, name):
    import cupy  # only these peers need it

    return cupy.RawKernel(source, name, ("-std=c++17",))


def _definition(name, value):
    if isinstance(value, tuple):
        return f"#define {name} {{{', '.join(f'Real({each})' for each in value)}}}"
    return f"constexpr auto {name} = {value};"


class Source:
    """A file of kernels, with the constants that it is compiled for."""

    def __init__(self, name, dtype, **constants):
        lines = [f"using Real = {C_TYPES[dtype]};"]
        lines += [_definition(*each) for each in constants.items()]
        lines += [(FOLDER / each).read_text() for each in ("common.cuh", f"{name}.cu")]
        self.name, self.text = name, "\n".join(lines)

    def call(self, grid, block, *args, name=None):
        """A function of no arguments that launches a kernel, by default the file's namesake."""
        kernel = _compiled(self.text, name or self.name)
        grid, block = (each if isinstance(each, tuple) else (each,) for each in (grid, block))
        words = tuple(np.uint64(x.data_ptr()) if torch.is_tensor(x) else x for x in args)
        return lambda: kernel(grid, block, words)


def in_turn(*calls):
    return lambda: [call() for call in calls]
