"""Repeated launches take a short cut, which must notice everything that changes."""

import gc
import weakref

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.runtime.common import copy, increment, put
from tile.runtime import definition

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


@pytest.fixture
def general_launches(monkeypatch):
    """The names of the kernels that took the general path."""
    names, run = [], definition.run

    def counting(translation, *rest):
        names.append(translation.function.name)
        return run(translation, *rest)

    monkeypatch.setattr(definition, "run", counting)
    return names


def test_new_addresses_and_values_repeat_a_launch(device, general_launches):
    arrays = [tile.to_device(np.zeros(100, np.float32)) for _ in range(6)]
    for index, x in enumerate(arrays):
        increment[2](x, index + 0.5)
    assert [set(x.to_numpy()) for x in arrays] == [{index + 0.5} for index in range(6)]
    assert len(general_launches) <= 2


def test_alignment_shape_stride_grid_and_constants_are_noticed(device):
    expected = np.zeros(256, np.float32)
    x = tile.to_device(expected)
    cases = [(np.s_[:128], 1, 64), (np.s_[1:129], 1, 64), (np.s_[:20], 1, 64), (np.s_[::2], 1, 64)]
    for key, grid, size in [*cases, (np.s_[:128], 2, 64), (np.s_[:128], 1, 32)] * 3:
        increment[grid](x[key], 1.0, size)
        expected[key][: grid * size] += 1
    np.testing.assert_array_equal(x.to_numpy(), expected)


def test_every_class_of_scalar_is_noticed(device):
    out = tile.empty(1, tile.int64)
    values = [16, 32, 3, 1, 2**31 + 16, 2**40, True, False, np.int8(-3), np.int8(-5)]
    for value in [*values, np.float16(3), np.float16(5)] * 3:
        put[1](out, value)
        assert out.to_numpy()[0] == value
    with pytest.raises(OverflowError):
        put[1](out, 2**70)


def test_overlap_is_noticed(device, general_launches):
    @tile.kernel
    def chain(previous, following):
        for i in range(4):
            tile.store(following, i, tile.load(previous, i, 4) + 1)

    for start in [16, 16, 16, 4, 4, 16, 4]:
        expected = np.zeros(32, np.int32)
        x = tile.to_device(expected)
        chain[1](x[:16], x[start : start + 16])
        for i in range(0, 16, 4):
            expected[start + i :][:4] = expected[i : i + 4] + 1
        np.testing.assert_array_equal(x.to_numpy(), expected)
    assert len(general_launches) == 3
    (translation,) = chain.definition.translations
    assert len(translation._programs._values) == 2


def test_tensor_maps_follow_the_addresses(device, general_launches):
    shapes, kept = [(64, 64)] * 2, []
    for seed in range(4):
        a, b = (np.random.default_rng([seed, i]).integers(-2, 3, s) for i, s in enumerate(shapes))
        kept.append([tile.to_device(each.astype(np.float16)) for each in (a, b, a)])
        matmul[1](*kept[-1], 64, 64, 32)
        np.testing.assert_array_equal(kept[-1][2].to_numpy(), a @ b)
    assert len(general_launches) <= 2


def test_launches_keep_no_array_alive(device):
    fresh, references = copy.replace_hints(), []
    for _ in range(3):
        x = tile.to_device(np.zeros(8, np.float32))
        references.append(weakref.ref(x._view.owner))
        fresh[1](x[:4], x[4:])
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_values_inside_tuples_are_noticed(device, general_launches):
    @tile.kernel
    def put_sum(job):
        tile.store(job[0], 0, tile.full((1,), job[1][0] + job[1][-1], tile.float32))

    out = tile.empty(1, tile.float32)
    for terms in [(3, 5), (5, 7), (7, 9), (9, 11), (3, 0.5), (3, 5, 7), (11, 13)]:
        put_sum[1]((out, terms))
        assert out.to_numpy()[0] == terms[0] + terms[-1]
    assert len(general_launches) == 4


def test_layouts_of_one_size_take_turns(device, general_launches):
    data = np.arange(16, dtype=np.float32).reshape(4, 4)
    x, out = tile.to_device(data), tile.empty((4, 4), np.float32)
    changes = [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a.view(np.int32)]

    @tile.kernel
    def convert(x, out):
        tile.store(out, (0, 0), tile.load(x, (0, 0), (4, 4)).astype(out.dtype))

    for change in changes * 3:
        convert[1](change(x), out)
        np.testing.assert_array_equal(out.to_numpy(), change(data).astype(np.float32))
    assert len(general_launches) == len(changes) + 2  # each dtype is a form, which starts with two


def test_one_array_twice_and_then_two(device):
    x, y = (tile.to_device(np.arange(n, n + 8, dtype=np.int32)) for n in (0, 8))
    for _ in range(3):
        copy[1](x, x)
    copy[1](y[::-1], x)
    assert x.to_numpy().tolist() == list(range(15, 7, -1))


def test_parameters_may_have_any_name_and_kind(device, general_launches):
    @tile.kernel
    def weigh(grid, /, v0, type, len=(1, 2), *, key=100, more=1000):
        tile.store(grid, 0, tile.full((1,), v0 + 2 * type + len[1] + key + more, tile.float32))

    out = tile.empty(1, tile.float32)
    for value in [3, 0.5, 3, 0.5, 5, 1.5, 7, 2.5]:
        weigh[lambda args: args["len"][0]](out, type=10, more=value, v0=value)
        assert out.to_numpy()[0] == 122 + 2 * value
    assert len(general_launches) == 4
    with pytest.raises(TypeError, match=r"weigh\(\) missing 1 required .* 'type'"):
        weigh[1](out, 1)


def test_constants_that_python_finds_equal_are_told_apart(device):
    @tile.kernel
    def put_width(out, values: tile.Constant[tuple]):
        tile.store(out, 0, tile.full((1,), (tile.float32(1) * values[0]).dtype.itemsize, out.dtype))

    out = tile.empty(1, tile.int32)
    for value, width in [(0.5, 4)] * 3 + [(np.float64(0.5), 8)]:
        put_width[1](out, (value,))
        assert out.to_numpy()[0] == width
