"""What each kind of argument becomes, and when a kernel is compiled anew."""

import dataclasses
import enum
import math
import typing
from types import SimpleNamespace
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.runtime.common import copy, put, run_python, write_script


@dataclasses.dataclass(frozen=True)
class Affine:
    source: object
    scale: float
    offsets: tuple


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


def result_of(kernel, *args, dtype=np.float64):
    out = np.zeros(1, dtype)
    kernel[1](out, *args)
    return out[0]


def test_scalars_arrive_whole(device):
    for value in [5, 2**31 + 5, -(2**31), -(2**63), True, np.uint8(200), np.int64(-7)]:
        assert result_of(put, value, dtype=np.int64) == value
    for value in [0.1, np.float64(0.1), np.float16(1.5), ml_dtypes.bfloat16(3.75)]:
        assert result_of(put, value) == float(value)
    with pytest.raises(OverflowError, match="argument 'value'"):
        result_of(put, 2**70)


def test_scalar_dtypes():
    @tile.kernel
    def has_dtype(out, plain, long: tile.ScalarInt64, dtype):
        tile.static_assert(plain.dtype == dtype and long.dtype == tile.int64)
        tile.store(out, 0, 1)

    dtypes = {1: np.int32, 2**31: tile.int64, 1.5: tile.float32, np.int8(2): np.dtype("i1")}
    for value, dtype in dtypes.items():
        assert result_of(has_dtype, value, 1, dtype) == 1


def test_a_numpy_double_is_typed_but_in_the_launch_of_cutile(device):
    @tile.kernel
    def widths(out, plain, group, constant: tile.Constant):
        scalars = plain, group[0], constant
        bits = tuple(each.dtype.bitwidth for each in tile.static_iter(scalars))
        tile.store(out, 0, tile.astile((*bits, plain), dtype=out.dtype))

    out = tile.empty(4, np.float64)
    for double in np.float64([0.1, 0.2, 0.3]):  # the last takes the short cut
        args = out, double, (double,), np.float64(1)
        widths[1](*args)
        assert out.to_numpy().tolist() == [64, 64, 64, double]
        tile.launch(None, 1, widths, args)
        assert out.to_numpy().tolist() == [32, 32, 32, double]


def test_a_python_float_keeps_its_digits_through_branches_and_loops(device):
    def first_past(x, limit):
        for i in range(100):
            if x * i > limit:
                return x * i
        return x

    @tile.kernel
    def merge(out, x, n):
        chosen, total = x if n > 1 else 0.3, x
        for _ in range(n):
            total += x
        results = chosen, total, first_past(x, 0.25), tile.where(n > 1, 0.7, x).item()
        tile.static_assert(all(each.dtype == tile.float32 for each in results))
        tile.store(out, 0, tile.astile(results, dtype=tile.float64))

    out = np.zeros(4)
    merge[1](out, 0.1, 2)
    assert out.tolist() == [0.1, 0.1 + 0.1 + 0.1, 0.1 * 3, 0.7]
    merge[1](out, 0.1, 0)
    assert out.tolist() == [0.3, 0.1, 0.1 * 3, 0.1]


def test_optional_and_bare_annotations():
    @tile.kernel
    def count(out, size: tile.Constant[int] | None, items: typing.Tuple):  # noqa: UP006
        tile.store(out, 0, len(items) + (0 if size is None else tile.ensure_constant(size)))

    assert [result_of(count, 10, (1, 2)), result_of(count, None, (1,))] == [12, 1]


def test_equal_constants_of_other_types_are_told_apart():
    @tile.kernel
    def name(out, value: tile.Constant):
        tile.store(out, 0, tile.static_eval(sum(map(ord, repr(value)))))

    for value in [1, 1.0, True, 0.0, -0.0, math.nan, (1,), (1.0,), "1", None, Mode.ADD]:
        assert result_of(name, value) == sum(map(ord, repr(value)))


def test_tuples_dataclasses_and_enums(device):
    @tile.kernel
    def apply(out, affine, mode, sizes: tuple[tile.Constant[int], int]):
        x = tile.load(affine.source, 0, sizes[0]) * affine.scale + affine.offsets[1][0]
        tile.store(out, 0, x + sizes[1] if mode == Mode.ADD else x - sizes[1])

    x, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    apply[1](out, Affine(x, 2.0, ((), (10,))), Mode.SUBTRACT, (4, 100))
    assert out.tolist() == [-90, -88, -86, -84]
    with pytest.raises(TypeError, match="'sizes': its annotation asks for 2 items, not 1"):
        apply[1](out, Affine(x, 2.0, ()), Mode.ADD, (4,))


def test_lists_of_arrays(device):
    @tile.kernel
    def gather_sums(out, arrays):
        for i in range(len(arrays)):
            tile.store(out, i, tile.sum(tile.load(arrays[i], 0, 16)))
            tile.store(arrays[i], 0, i)

    buffer, out = np.arange(32, dtype=np.int32), np.zeros(4, np.int32)
    arrays = [buffer[1:5], buffer[31:10:-3], np.ones(9, np.int32), buffer[:0]]
    expected = [each.sum() for each in arrays]
    gather_sums[1](out, arrays)
    assert out.tolist() == expected
    assert [each[0] for each in arrays[:3]] == [0, 1, 2]


def test_a_function_is_keyed_on_its_code_defaults_and_closure():
    @tile.kernel
    def apply(out, function):
        tile.store(out, 0, function(tile.float32(4)))

    def scaler(factor, extra):
        return lambda x, extra=extra: x * factor + extra

    assert [result_of(apply, scaler(*each)) for each in [(2, 0), (3, 0), (3, 1)]] == [8, 12, 13]
    assert result_of(apply, scaler(2, 0)) == 8
    assert len(list(apply.definition.translations)) == 3

    factor = 5
    late = lambda x: x * factor  # noqa: E731
    assert result_of(apply, late) == 20
    factor = 6
    assert result_of(apply, late) == 24
    assert result_of(apply, tile.sqrt) == 2
    with pytest.raises(TypeError, match=r"argument 'function': .* capture an array"):
        result_of(apply, scaler(np.ones(2**20), 0))


def test_a_change_inside_any_captured_object_is_noticed():
    class Slotted:
        __slots__ = ("factor",)

    @tile.kernel
    def apply(out, function):
        tile.store(out, 0, function(tile.float32(4)))

    options, members = Slotted(), set()

    def by_attribute(x):
        return x * tile.static_eval(by_attribute.factor)

    for factor in (1, 2):
        options.factor = by_attribute.factor = factor
        members.add(factor)
        assert result_of(apply, lambda x: x * tile.static_eval(options.factor)) == 4 * factor
        assert result_of(apply, lambda x: x * tile.static_eval(len(members))) == 4 * factor
        assert result_of(apply, by_attribute) == 4 * factor


def test_static_extents_and_strides():
    static = tile.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))

    @tile.kernel
    def describe(out, x: Annotated[object, static], y: tile.IndexedWithInt64):
        tile.static_assert(y.shape[0].dtype == tile.int64)
        tile.store(out, 0, tile.sum(tile.ones(x.shape[1], tile.int32)) * 100 + x.strides[0])

    x = np.zeros((4, 8))
    assert [result_of(describe, each, x) for each in (x, x[::2, :3])] == [808, 316]
    with pytest.raises(ValueError, match="'x': static axis -1 is out of range"):
        result_of(describe, np.zeros(()), x)


def test_postponed_annotations_may_use_local_names(tmp_path):
    script = """
        from __future__ import annotations
        import numpy as np, tile

        def make():
            Size = tile.Constant[int]

            @tile.kernel
            def fill(out: torch.Tensor, size: Size):
                tile.store(out, 0, tile.ones(size, out.dtype))

            return fill

        out = np.zeros(8)
        make().replace_hints(occupancy=1)[1](out, 3)
        print(out.sum())
    """
    assert run_python(write_script(tmp_path / "script.py", script)) == "3.0\n"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({}, "dict cannot be passed"),
        (SimpleNamespace(), "SimpleNamespace cannot be passed"),
        ([], "one or more arrays"),
        ([1, 2], "one or more arrays"),
        ([np.zeros(1), np.zeros((1, 1))], "one dtype and rank"),
        (np.zeros(1, object), "dtype object"),
        (np.ma.zeros(1), "masked"),
    ],
)
def test_refused_arguments_are_named(value, message):
    with pytest.raises(TypeError, match=f"argument 'value': .*{message}"):
        result_of(put, value)


def test_refused_annotations():
    x = np.zeros(4)
    with pytest.raises(TypeError, match="'TILE': an array cannot be annotated with Const"):
        copy[1](x, x, x)
    with pytest.raises(tile.TileTypeError, match="frozen"):
        put[1](x, dataclasses.make_dataclass("Loose", ["a"])(1))

    @tile.kernel
    def both(n: tile.Constant[tile.ScalarInt64]):
        pass

    with pytest.raises(TypeError, match=r"'n': .* exclude each other"):
        both[1](1)
