"""Kernel objects, grids and the two forms of launch."""

import functools
import threading
import time

import numpy as np
import pytest

import tile
from tests.runtime.common import copy, copy_2d, increment, put


@tile.kernel
def count_blocks(out):
    tile.atomic_add(out, 0, 1)
    for axis in tile.static_iter(range(3)):
        tile.atomic_max(out, 1 + axis, tile.bid(axis))
        tile.atomic_max(out, 4 + axis, tile.num_blocks(axis))


def test_every_spelling_of_a_launch(device):
    x = np.zeros(100, np.float32)
    increment[2](x)
    increment[np.int64(2),](x, 2)
    increment[2, 1, 1](amount=4, x=x)
    increment[lambda args: tile.cdiv(len(args["x"]), args["TILE"])](x, 8)
    tile.launch(None, (2,), increment, (x, 16, 64))
    tile.launch(0, (2,), increment, (x, 32), programmatic_dependent_launch=True)
    assert (x == 63).all()


def test_grid_extents(device):
    out = np.zeros(7, np.int32)
    count_blocks[2, 3, 4](out)
    assert out.tolist() == [24, 1, 2, 3, 2, 3, 4]


@pytest.mark.cuda
def test_grid_past_the_hardware_limit(device):
    out = np.zeros(7, np.int32)
    count_blocks[1, 70000](out)
    assert out.tolist() == [70000, 0, 69999, 0, 1, 70000, 1]


def test_empty_launches_do_nothing(device):
    x = np.zeros(4, np.float32)
    increment[0](x)
    increment[3, 0](x)
    copy[1](x, x[:0])
    copy_2d[1](np.zeros((4, 0), np.float32), np.zeros((4, 0), np.float32))
    assert not x.any()


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        (2.0, TypeError, "tile.cdiv"),
        (None, TypeError, "must be an integer"),
        ([1], TypeError, "must be an integer"),
        ((1, 1, 1, 1), ValueError, "at most three"),
        ((1, -1), OverflowError, "negative"),
        (-1, ValueError, "negative"),
        ((2**16, 2**15), ValueError, "2147483648 blocks"),
    ],
)
def test_bad_grids(grid, error, message):
    with pytest.raises(error, match=message):
        increment[grid](np.zeros(4))


def test_bad_launches():
    x = np.zeros(4)
    with pytest.raises(TypeError, match=r"increment\[grid\]"):
        increment(x)
    with pytest.raises(TypeError, match=r"copy\(\) missing 1 required .* 'out'"):
        copy[1](x)
    with pytest.raises(TypeError, match=r"copy\(\) takes 3 positional arguments, but was given"):
        copy[1](x, x, 4, 4)
    with pytest.raises(TypeError, match="unexpected keyword argument 'size'"):
        copy[1](x, x, size=3)
    with pytest.raises(TypeError, match="must be a tuple"):
        tile.launch(0, (1,), increment, x)
    with pytest.raises(TypeError, match="not a kernel"):
        tile.launch(0, (1,), increment._pyfunc, (x,))
    with pytest.raises(TypeError, match="str is not a stream"):
        tile.launch("0", (1,), increment, (x,))
    with pytest.raises(ValueError, match="'cpu', 'cuda' or 'interpreter'"):
        tile.device("gpu")
    with pytest.raises(tile.TileSyntaxError, match=r"\*args"):
        tile.kernel(lambda *args, **kwargs: None)[1](x)


def test_read_only_arrays_can_only_be_read(device):
    frozen, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    copy[1](frozen, out)
    assert out.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="argument 'out' is read-only, but copy writes to it"):
        copy[1](out, frozen)


def test_a_hint_by_target():
    assert tile.ByTarget(sm_90=2, default=1).resolve("sm_90", 4) == 2
    assert tile.ByTarget(sm_90=2, default=1).resolve("sm_80", 4) == 1
    assert tile.ByTarget(sm_90=2).resolve("sm_80", 4) == 4


def test_hints():
    hinted = tile.kernel(occupancy=2, num_ctas=tile.ByTarget(sm_90=2))(put._pyfunc)
    changed = hinted.replace_hints(occupancy=4)
    assert isinstance(changed, tile.kernel) and changed._pyfunc is put._pyfunc
    assert hinted.definition.hints["occupancy"] == 2
    assert changed.definition.hints == {"occupancy": 4, "num_ctas": tile.ByTarget(sm_90=2)}
    out = np.zeros(1)
    changed[1](out, 3)
    assert out == 3

    for hints in [{"num_ctas": 3}, {"occupancy": tile.ByTarget(default=33)}, {"opt_level": None}]:
        with pytest.raises(ValueError, match="must be one of"):
            hinted.replace_hints(**hints)
    with pytest.raises(TypeError, match="not a kernel option"):
        tile.kernel(num_warps=4)
    with pytest.raises(TypeError, match="plain Python function"):
        tile.kernel(functools.partial(put._pyfunc, 1))


def test_compile_needs_no_gpu():
    x = np.zeros(64, np.float32)
    for arch in ["sm_80", "sm_90"]:
        compiled = copy.compile(x, x.copy(), arch=arch, TILE=128)
        assert "float32[128]" in compiled.ir
        assert "define ptx_kernel" in compiled.llvm
        assert f".target {arch}" in compiled.ptx
        assert compiled.explain().startswith(f"copy on {arch}: ")
        assert "tile.store(out, tile.bid(0)" in compiled.explain()
    with pytest.raises(tile.TileUnsupportedFeatureError, match="sm_75"):
        copy.compile(x, x, arch="sm_70")


def test_compiler_timeout(monkeypatch):
    from tile.lowering import compiler

    fresh, x = put.replace_hints(), np.zeros(1)
    with monkeypatch.context() as patch, tile.compiler_timeout(0.01):
        patch.setattr(compiler, "lower", lambda *arguments: time.sleep(1))
        with pytest.raises(tile.TileCompilerTimeoutError, match="put"):
            fresh.compile(x, 1)
    with tile.compiler_timeout(60):
        assert ".entry" in fresh.compile(x, 1).ptx


def test_threads_make_the_first_call_at_once(device):
    fresh, barrier = increment.replace_hints(), threading.Barrier(8)
    arrays = [tile.to_device(np.zeros(64, np.float32)) for _ in range(8)]

    def work(index):
        barrier.wait()
        for _ in range(4):
            fresh[1](arrays[index], float(index))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(each.to_numpy()) for each in arrays] == [{4 * index} for index in range(8)]
