"""The simplifier and the verifier. Each pass must leave the executor's results as they were."""

from collections import Counter

import numpy as np
import pytest

import tile
from tests.frontend.support import ops_of
from tests.ops.harness import assert_same, small_numbers
from tile.frontend import Placeholder, translate
from tile.ir.printer import op_name
from tile.ir.types import ArrayType, TileType
from tile.ops.control import For, If
from tile.ops.memory import Store
from tile.ops.pointwise import Elementwise, Pointwise
from tile.passes.simplify import optimise, simplify
from tile.passes.verifier import verify
from tile.runtime.cpu.executor import execute


def kernel(function, data, n):
    x, y = tile.load(data, (0, 0), (8, 8)), tile.load(data, (1, 0), (8, 8))
    tile.store(data, (0, 0), function(x, y, n))


def translated(function, dtype=tile.float32):
    return translate(
        kernel, [function, Placeholder(ArrayType(dtype, 2)), Placeholder(TileType(tile.int32))]
    )


def after(run_pass, function, dtype=tile.float32):
    """The IR of `function(x, y, n)` after a pass that has been seen to keep its meaning."""
    ir = translated(function, dtype)
    expected, actual = (small_numbers((16, 8), dtype.numpy) for _ in range(2))
    execute(ir, (1, 1, 1), [expected, 3])
    run_pass(ir)
    verify(ir)
    execute(ir, (1, 1, 1), [actual, 3])
    assert_same(actual, expected)
    return ir


def tile_ops(ir):
    """How often each op on whole 8 x 8 tiles occurs, apart from the loads."""
    ops = [op for op in ir.body.walk() if len(op.results) == 1 and op.result.shape == (8, 8)]
    names = Counter(op.function.name if isinstance(op, Elementwise) else op_name(op) for op in ops)
    del names["load"]
    return names


def test_integer_identities():
    ir = after(simplify, lambda x, y, n: ((1 * x + y * 0) // 1 & -1 | 0) << 0, tile.int32)
    assert not tile_ops(ir)


def test_float_identities_keep_zeros_and_nans():
    assert not tile_ops(after(simplify, lambda x, y, n: (x * 1 - 0.0) / 1 + -0.0))
    assert {"add", "mul"} <= set(tile_ops(after(simplify, lambda x, y, n: (x + 0.0) * 0.0)))


def test_only_lossless_casts_cancel():
    assert not tile_ops(after(simplify, lambda x, y, n: x.astype(tile.float64).astype(x.dtype)))
    lossy = after(simplify, lambda x, y, n: x.astype(tile.uint8).astype(x.dtype), tile.int32)
    assert tile_ops(lossy) == {"cast": 2}


def test_views_cancel():
    assert not tile_ops(
        after(simplify, lambda x, y, n: x.T.T.reshape(4, 16).reshape(8, 1, 8)[:, 0])
    )


def test_equal_computations_are_shared():
    assert tile_ops(after(simplify, lambda x, y, n: (x - y) * (x - y))) == {"sub": 1, "mul": 1}


def test_work_is_done_before_a_broadcast():
    ir = after(
        simplify,
        lambda x, y, n: tile.broadcast_to(x[0], (8, 8)).T * n + tile.full((8, 8), 2, x.dtype),
    )
    assert tile_ops(ir) == {"broadcast": 1}


def reloads(data):
    first = tile.load(data, 0, 4)
    tile.store(data, 0, first + 1)
    tile.store(data, 1, tile.load(data, 0, 4))


def test_loads_are_never_shared():
    ir = translate(reloads, [Placeholder(ArrayType(tile.int32, 1))])
    simplify(ir)
    data = np.zeros(8, np.int32)
    execute(ir, (1, 1, 1), [data])
    assert data.tolist() == [1] * 8


def carries_too_much(x, y, n):
    unused, same = y, y
    for _ in range(n):
        unused, same, x = unused * 2, same, x + same
        if n > 2:
            unused, x = x, -x
    return x


def test_dead_results_and_carried_values_go():
    ops = list(after(simplify, carries_too_much).body.walk())
    assert [len(op.results) for op in ops if isinstance(op, For | If)] == [1, 1]


def runs_once(x, y, n):
    for i in range(2, 3):
        x = x * i if i * 2 == 4 else y
    for _ in range(0):
        x = y
    return x


def test_regions_that_run_once_or_never_are_dissolved():
    assert not any(op.regions for op in after(simplify, runs_once).body.walk())


def computes_in_both_arms(x, y, n):
    if n < 2:
        x = y * y
    return x + y * y


def test_nothing_is_shared_out_of_a_region():
    assert tile_ops(after(simplify, computes_in_both_arms))["mul"] == 2


def test_sums_are_folded_into_products():
    assert tile_ops(after(optimise, lambda x, y, n: x + x @ y)) == {"mma": 1}
    assert tile_ops(after(optimise, lambda x, y, n: x + x * y)) == {"fma": 1}
    assert "fma" not in tile_ops(
        after(optimise, lambda x, y, n: x + tile.mul(x, y, rounding_mode="RZ"))
    )


def test_a_fast_product_is_not_trusted_with_a_longer_sum():
    def promoted(x, y, n):
        a = y.astype(tile.float8_e4m3fn)
        return x + tile.mma(a, a, tile.zeros((8, 8), tile.float32), use_fast_acc=True)

    assert tile_ops(after(optimise, promoted))["add"] == 1


def test_a_loop_keeps_only_its_own_sum_in_float32():
    def summed(x, y, n):
        for _ in range(n):
            x = x + y @ y + y.T @ y
        return x

    def previous(x, y, n):
        total = tile.zeros((8, 8), tile.float32)
        for _ in range(n):
            total += x.astype(tile.float32)
            x = (y * 11) @ (y * 7)
        return (total % 8).astype(x.dtype)

    for function, dtype in ((summed, tile.float32), (previous, tile.float16)):
        (loop,) = ops_of(after(optimise, function, tile.float16), For)
        assert loop.carried[-1].dtype is dtype


def test_a_shared_divisor_is_inverted_once():
    assert "truediv" not in tile_ops(after(optimise, lambda x, y, n: x / n))
    assert "truediv" in tile_ops(
        after(optimise, lambda x, y, n: tile.truediv(x, n, rounding_mode="RN"))
    )


def use_before_definition(ops):
    ops.reverse()


def wrong_result_type(ops):
    next(op for op in ops if isinstance(op, Pointwise)).result.type = TileType(tile.int8, (3,))


def defined_twice(ops):
    ops.append(ops[0])


def escapes_its_region(ops):
    loop, store = (next(op for op in ops if isinstance(op, kind)) for kind in (For, Store))
    store.tile = loop.carried[0]


def loses_a_yield(ops):
    body = next(op for op in ops if isinstance(op, For)).body
    body.yields = body.yields[1:]


@pytest.mark.parametrize(
    "damage",
    [use_before_definition, wrong_result_type, defined_twice, escapes_its_region, loses_a_yield],
)
def test_the_verifier_finds_damage(damage):
    ir = translated(lambda x, y, n: carries_too_much(x + y, y, n))
    verify(ir)
    damage(ir.body.ops)
    with pytest.raises(tile.TileInternalError, match="invalid IR"):
        verify(ir)
