"""Unrolling and inlining go far, and stop with a clear error."""

import sys

import numpy as np
import pytest

import tile
from tests.frontend.support import define, ir_of, ops_of
from tests.runtime.common import in_new_process
from tile.ops.control import If
from tile.ops.memory import Store

RECURSIVE = """
def count(depth, x):
    if depth == 1:
        return x
    return count(depth - 1, x) + 1
def fibonacci(i):
    return i if i < 2 else fibonacci(i - 1) + fibonacci(i - 2)
def descend(x):
    return descend(x - 1) if x > 0 else 0
"""


def test_calls_nest_a_thousand_deep_and_no_more():
    limit = sys.getrecursionlimit()
    assert ops_of(ir_of("tile.store(a, 0, count(999, n))", RECURSIVE), Store)
    for body in ("count(1000, n)", "descend(n)"):
        with pytest.raises(tile.TileRecursionError, match="more than 1000 deep") as caught:
            ir_of(body, RECURSIVE)
        assert len(str(caught.value).splitlines()) < 15
    assert sys.getrecursionlimit() == limit


def test_branches_nest_a_hundred_deep_and_no_more():
    def early_returns(count):
        return "".join(f"if n == {i}: return\n" for i in range(count)) + "tile.store(a, 0, n)"

    assert len(ops_of(ir_of(early_returns(100)), If)) == 100
    with pytest.raises(tile.TileUnsupportedFeatureError, match="more than 100 deep"):
        ir_of(early_returns(101))


NESTING = """
def branches(depth, x, n):
    if depth and n > -depth:
        x = branches(depth - 1, x + 1, n)
    return x
def loops(depth, x, n):
    if depth:
        counter = None  # which no trip can carry
        for i in range(n):
            counter = i + 1
            x = loops(depth - 1, x + counter, n)
    return x
"""


def run_deep_kernel(device, expression):
    """Its result, and how far Python's limit on recursion has moved."""
    source = f"{RECURSIVE}{NESTING}def kernel(out, n):\n    tile.store(out, 0, {expression})"
    out, limit = np.zeros(1, np.int32), sys.getrecursionlimit()
    with device.activate():
        tile.kernel(define(source)["kernel"])[1](out, 1)
    return out[0], sys.getrecursionlimit() - limit


@pytest.mark.devices("interpreter", "cpu", "sim", "cuda", arch="sm_90")
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("count(999, n)", 999),
        ("branches(100, 0, n)", 100),
        ("loops(30, 0, n)", 30),
        (" + ".join(["n"] * 1000), 1000),
    ],
    ids=["calls", "branches", "loops", "terms"],
)
def test_deep_kernels_run(device, expression, expected):
    # Once `torch.compile` has failed, Dynamo stays in every call, and Python 3.12 allows far fewer.
    assert in_new_process(run_deep_kernel, device, expression) == (expected, 0)


def test_nesting_far_past_the_limit_is_still_named():
    with pytest.raises(tile.TileUnsupportedFeatureError, match="more than 100 deep"):
        ir_of("tile.store(a, 0, branches(900, 0, n))", NESTING)


def test_a_thousand_unrolled_branches():
    body = "for i in tile.static_iter(range(1000)):\n    if n > i:\n        tile.store(a, i, n)"
    assert len(ops_of(ir_of(body), If)) == 1000


@pytest.mark.parametrize(
    "body",
    [
        "fibonacci(60)",
        "for i in tile.static_iter(range(999)):\n"
        "    for j in tile.static_iter(range(999)):\n"
        "        for k in tile.static_iter(range(999)): pass",
        "x = (0,) * 10**9",
        "x = (0,)\nfor i in tile.static_iter(range(60)): x = (*x, *x)",
        "x = n\nfor i in tile.static_iter(range(60)): x = (x, x)",
    ],
)
def test_a_kernel_that_would_grow_without_bound(body):
    with pytest.raises(tile.TileUnsupportedFeatureError, match="100,000"):
        ir_of(body, RECURSIVE)


@pytest.mark.parametrize(
    "body",
    [
        "tile.load(a, 0, 2**63)",
        "x = tile.load(a, 0, 2**15)\ntile.store(a, 0, tile.sum(x[:, None] * x))",
    ],
)
def test_a_tile_that_no_device_can_hold(body):
    with pytest.raises(tile.TileUnsupportedFeatureError, match="the limit is 16,777,216") as caught:
        ir_of(body)
    assert caught.value.loc.line == len(body.splitlines()) + 1
