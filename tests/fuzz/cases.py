"""A kernel with its arguments, and the check that a device agrees with the interpreter on it."""

import linecache
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

import tile
from tests.devices import Device
from tests.ops.exact import ulps
from tests.ops.harness import edges, random_bits, small_numbers
from tile.dtypes import Kind, find_dtype

SMALL = 3  # the largest magnitude in an array of small whole numbers


@dataclass(frozen=True)
class View:
    """An array argument: `buffer[cut].transpose(axes)`, with the cut as (start, stop, step)s."""

    dtype: str | dict  # a name, or the layout of a record
    buffer: tuple
    cut: tuple
    axes: tuple
    is_small: bool = False
    # How far results may differ. With neither, they must have the same bits.
    ulps: int = 0
    tolerance: float = 0
    nan_from: tuple | None = None  # an axis, and where along it NaNs start
    is_list: bool = False  # of the view's items along its first axis, each shorter than the last

    def fill(self, seed):
        if isinstance(self.dtype, dict):
            records = np.dtype(self.dtype)
            return random_bits(tile.uint8, (*self.buffer, records.itemsize), seed).view(records)[
                ..., 0
            ]
        dtype, rng = getattr(tile, self.dtype), np.random.default_rng(seed)
        if self.is_small:
            buffer = random_bits(dtype, self.buffer, seed)
            self.of(buffer)[...] = small_numbers(self.of(buffer).shape, dtype.numpy, seed, SMALL)
            if self.nan_from:
                axis, start = self.nan_from
                self.of(buffer).swapaxes(0, axis)[start:] = np.nan
        elif dtype.kind in Kind.ANY_FLOAT:
            buffer = rng.normal(0, 20, self.buffer).astype(dtype.numpy)
            np.copyto(
                buffer, rng.choice(edges(dtype), self.buffer), where=rng.random(self.buffer) < 0.02
            )
        else:
            buffer = random_bits(dtype, self.buffer, seed)
            np.copyto(
                buffer,
                small_numbers(self.buffer, dtype.numpy, seed),
                where=rng.random(self.buffer) < 0.5,
            )
        return buffer

    def of(self, buffer):
        return buffer[tuple(slice(*each) for each in self.cut)].transpose(self.axes)

    def argument(self, buffer):
        view = self.of(buffer)
        return [x[: max(len(x) - k, 1)] for k, x in enumerate(view)] if self.is_list else view


@dataclass(frozen=True)
class Case:
    """The kernel's parameters are `n`, `scale` and the arrays `a0`, `a1` and so on."""

    body: str
    views: tuple
    blocks: int = 1
    n: int = 0
    warps: int | None = None

    def __repr__(self):
        views = "".join(f"        {view},\n" for view in self.views)
        return (
            f'Case(\n    """\\\n{self.body}""",\n    (\n{views}    ),\n'
            f"    blocks={self.blocks}, n={self.n}, warps={self.warps},\n)"
        )

    def kernel(self):
        parameters = ", ".join(["n", "scale", *(f"a{k}" for k in range(len(self.views)))])
        source = f"def fuzzed({parameters}):\n{self.body}"
        name = f"<fuzzed {sha256(source.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        names = {"tile": tile, "compose": compose}
        exec(compile(source, name, "exec"), names)
        return tile.kernel(names["fuzzed"], num_worker_warps=self.warps)

    def run(self):
        """Every buffer, after a launch on the current device."""
        buffers = [view.fill(seed) for seed, view in enumerate(self.views)]
        self.kernel()[self.blocks](self.n, 0.3, *map(View.argument, self.views, buffers))
        return buffers

    def check(self):
        """Compare the current device with the interpreter."""
        with Device("interpreter").activate():
            expected = self.run()
        self.compare(self.run(), expected)

    def compare(self, actual, expected):
        for k, view in enumerate(self.views):
            ours, reference = actual[k], expected[k]
            wrong = _disagreement(view, ours, reference)
            assert not wrong.any(), (
                f"the buffer of a{k} differs in {wrong.sum()} of {wrong.size} places. At "
                f"{np.argwhere(wrong)[:4].tolist()} it has {ours[wrong][:4]}, "
                f"not {reference[wrong][:4]}"
            )


def compose(scale, shift, later_scale, later_shift):
    """An associative function of integers that does not commute."""
    return scale * later_scale, shift * later_scale + later_shift


def _disagreement(view, ours, reference):
    """The elements in which any byte differs. Inside the view, NaNs are alike and bounds apply."""
    for x, y in zip(_fields(view.of(ours)), _fields(view.of(reference)), strict=True):
        if find_dtype(x.dtype).kind in Kind.ANY_FLOAT:
            with np.errstate(all="ignore"):
                close = (x != x) & (y != y)
                if view.ulps:
                    close |= ulps(x, y) <= view.ulps
                if view.tolerance:
                    close |= np.abs(x.astype(np.float64) - y.astype(np.float64)) <= view.tolerance
            x[close] = y[close]
    return (ours[..., None].view(np.uint8) != reference[..., None].view(np.uint8)).any(-1)


def _fields(array):
    if array.dtype.names is None:
        yield array
    for name in array.dtype.names or ():
        yield from _fields(array[name])
