"""Compares a kernel with the interpreter, on numbers so small that every sum is exact."""

import copy

import numpy as np

import tile
from tests.devices import Device
from tile.frontend import translate
from tile.passes.simplify import optimise
from tile.runtime.binding.facts import specialise

Int = tile.Constant[int]


def whole(*shape, dtype=np.float16, seed=0):
    """Random whole numbers from -2 to 2."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def product(a, b):
    return tile.mma(a, b, tile.zeros((*a.shape[:-1], b.shape[-1]), tile.float32))


def assert_agrees(kernel, grid, *arguments, atol=0.0):
    """Launch on the active device and on the executor. An array that is passed twice stays one."""
    expected = copy.deepcopy(arguments)
    with Device("interpreter").activate():
        kernel[grid](*expected)
    kernel[grid](*arguments)
    for result, reference in zip(arguments, expected, strict=True):
        if isinstance(result, np.ndarray):
            wide = np.complex128 if np.iscomplexobj(result) else np.float64
            np.testing.assert_allclose(
                result.astype(wide), reference.astype(wide), rtol=0, atol=atol
            )


def staged(function, *arguments, optimises=True):
    """A function's IR and specialisation. It is how the back end gets them."""
    binding = tile.kernel(function).definition.bind(arguments)
    ir = translate(function, binding.template)
    if optimises:
        optimise(ir)
    return ir, specialise(binding.arguments)
