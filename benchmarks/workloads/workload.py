"""What a workload is: operands, launches, and a reference, for any array library."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import tile

Int = tile.Constant[int]
Bool = tile.Constant[bool]

PROCESSORS = 132  # of an H100


def numpy_dtype(name):
    return np.dtype(name) if "complex" in name else getattr(tile, name).numpy


def table(names, *rows):
    """Configurations from their keys, as in "TM TN", and a row of values for each."""
    return tuple(dict(zip(names.split(), row, strict=True)) for row in rows)


class Launch:
    def __init__(self, kernel, grid, /, *args, **constants):
        self.kernel, self.grid, self.args, self.constants = kernel, grid, args, constants

    def run(self):
        self.kernel[self.grid](*self.args, **self.constants)

    def compile(self, arch="sm_90"):
        return self.kernel.compile(*self.args, arch=arch, **self.constants)


@tile.kernel
def fill_with_zeros(x, TILE: Int = 4096):
    tile.store(x, tile.bid(0), tile.zeros(TILE, x.dtype))


def clear(x):
    return Launch(fill_with_zeros, tile.cdiv(math.prod(x.shape), 4096), x.reshape(-1))


class BlankArrays:
    """Makes operands that cost nothing, and serve only to compile."""

    def output(self, *shape, dtype="bfloat16"):
        """An array that the workload overwrites, be it a result or a workspace."""
        return np.empty(shape, numpy_dtype(dtype))

    def normal(self, *shape, dtype="bfloat16", scale=1.0):
        return self.output(*shape, dtype=dtype)

    def uniform(self, *shape, dtype="float32", low=0.0, high=1.0):
        return self.output(*shape, dtype=dtype)

    def integers(self, limit, *shape, dtype="int32"):
        return self.output(*shape, dtype=dtype)

    def given(self, values):
        return np.array(values, np.int32)


class RandomArrays(BlankArrays):
    """Makes NumPy operands: random inputs, and poisoned outputs."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def output(self, *shape, dtype="bfloat16"):
        return np.full(shape, -1 if "int" in dtype else np.nan, numpy_dtype(dtype))

    def normal(self, *shape, dtype="bfloat16", scale=1.0):
        drawn = self.random.standard_normal(shape)
        if "complex" in dtype:
            drawn = drawn + 1j * self.random.standard_normal(shape)
        return (scale * drawn).astype(numpy_dtype(dtype))

    def uniform(self, *shape, dtype="float32", low=0.0, high=1.0):
        return self.random.uniform(low, high, shape).astype(dtype)

    def integers(self, limit, *shape, dtype="int32"):
        return self.random.integers(limit, size=shape).astype(dtype)


class Widened:
    """Operands, with their narrow floats read as float32."""

    def __init__(self, xp, operands):
        self._xp, self._operands = xp, operands

    def __getattr__(self, name):
        value = getattr(self._operands, name)
        is_narrow = "float" in str(getattr(value, "dtype", "")) and value.dtype.itemsize < 4
        return self._xp.asarray(value, dtype=self._xp.float32) if is_narrow else value


@dataclass(frozen=True)
class Workload:
    """A subclass's fields are its sizes. Its methods take `xp`, which is NumPy or PyTorch."""

    name: str
    kernel: tile.kernel
    tiles: tuple  # the configurations to tune over. Keys that start with T are extents of tiles
    plain: "Workload | None" = None  # what this is another spelling of
    goal: float | None = None  # the least share of the plain spelling's speed

    unit = "TFLOP/s"
    tolerance = 4e-3  # of the error's norm, over the result's
    needs_cold_cache = True
    choices_file = Path(__file__).with_name("choices.json")

    def arrays(self, make):
        """A dict of operands, from the methods of `make`, which are those of `BlankArrays`."""
        raise NotImplementedError

    def complete(self, xp, x):
        """Fill in the inputs that are not simply random."""

    def launches(self, x, **tiles):
        raise NotImplementedError

    def reference(self, xp, x):
        """What each output should hold, by name. `x` is `Widened`."""
        raise NotImplementedError

    def results(self, xp, x):
        """What to compare with the reference, where more than one output would be right."""
        return x

    def amount(self):
        """The operations or bytes of one call."""
        raise NotImplementedError

    def small(self):
        """The same workload with sizes and tiles that the simulator is quick with."""
        raise NotImplementedError

    def spelled(self, name, kernel=None, **changes):
        return replace(self, name=name, kernel=kernel or self.kernel, plain=self, **changes)

    def stored_choices(self):
        """The configuration of each contender that `--tune` last found quickest."""
        return json.loads(self.choices_file.read_text()).get(self.name, {})

    def chosen_tiles(self):
        chosen = self.stored_choices().get("tile")
        return chosen if chosen in self.tiles else self.tiles[0]

    def operands(self, make):
        return SimpleNamespace(**self.arrays(make))

    def blank_launches(self, tiles=None):
        return self.launches(self.operands(BlankArrays()), **(tiles or self.chosen_tiles()))

    def error(self, xp, x, expected):
        """The greatest relative error of any output. A NaN makes it infinite."""
        results = self.results(xp, Widened(xp, x))
        errors = [
            float(
                xp.linalg.norm(getattr(results, name) - 1.0 * exact) / xp.linalg.norm(1.0 * exact)
            )
            for name, exact in expected.items()
        ]
        return math.inf if any(map(math.isnan, errors)) else max(errors)
