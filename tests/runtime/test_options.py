"""`warps`, `stages`, `blocks_per_sm` and `cluster` are obeyed in every launch, or refused."""

import pickle
import re
from unittest import mock

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.devices import assemble
from tests.lowering.support import Int, assert_agrees, whole, zeros
from tile.lowering.target import find_target
from tile.runtime.compiling.translation import Translation
from tile.runtime.drivers import current_driver
from tile.runtime.launch import native
from tile.runtime.tuning import autotuning, search
from tile.tune import exhaustive_search

on_gpus = pytest.mark.devices("sim", "cuda")
on_hopper = pytest.mark.devices("sim", "cuda", arch="sm_90")


@tile.kernel
def scan_rows(x, out):
    rows = tile.load(x, (tile.bid(0), 0), (4, 96))
    tile.store(out, (0, tile.bid(0)), (tile.cumsum(rows, 1) - rows.max(0, keepdims=True)).T)


@tile.kernel(warps=3)
def count(x, stages: Int = 1):
    tile.store(x, 0, tile.load(x, 0, 96) + stages)


def rows():
    return whole(8, 96, dtype=np.float32), zeros(96, 8)


def matrices(tiles=(64, 64, 32)):
    return whole(128, 296), whole(296, 64), zeros(128, 64), *tiles


def stages_of(compiled):
    return [int(n) for n in re.findall(r"^ring \d+: (\d+) slots", compiled.schedule, re.M)]


@pytest.fixture
def threads(device, monkeypatch):
    """Of each program that is launched."""
    monkeypatch.setattr(search, "SECONDS_PER_CONFIGURATION", 0)
    monkeypatch.setattr(autotuning, "SECONDS_PER_CONFIGURATION", 0)
    seen, launch = [], current_driver().launch
    spy = mock.Mock(side_effect=lambda each: (seen.append(each.threads), launch(each))[1])
    monkeypatch.setattr(current_driver(), "launch", spy)
    return seen


@on_gpus
@pytest.mark.parametrize("warps", [1, 3, 10, 32])
def test_warps(device, warps):
    kernel = scan_rows.replace_hints(warps=warps)
    assert kernel.compile(*rows(), arch=device.arch).program.threads == 32 * warps
    assert_agrees(kernel, 2, *rows())


@on_gpus
@pytest.mark.parametrize(("warps", "stages"), [(1, 8), (4, 1), (6, 2), (10, 2), (12, 3), (16, 5)])
def test_warps_and_stages_of_a_product(device, warps, stages):
    kernel = matmul.replace_hints(warps=warps, stages=stages)
    compiled = kernel.compile(*matrices(), arch=device.arch)
    assert f"\nconsumer: {warps} warp" in compiled.schedule
    assert stages_of(compiled) == [stages]
    assert_agrees(kernel, 2, *matrices())


@on_gpus
@pytest.mark.parametrize("blocks", [1, 2, 4])
@pytest.mark.parametrize(("kernel", "arguments"), [(scan_rows, rows), (matmul, matrices)])
def test_exactly_so_many_blocks_fit(device, kernel, arguments, blocks):
    kernel, target = kernel.replace_hints(blocks_per_sm=blocks), find_target(device.arch)
    program = kernel.compile(*arguments(), arch=device.arch).program
    assert (target.shared_bytes + 1024) // (program.shared_bytes + 1024) == blocks
    assert blocks * program.threads * assemble(program.ptx).registers <= 65536
    assert_agrees(kernel, 2, *arguments())


@on_hopper
def test_programs_that_differ_only_in_shared_memory_are_loaded_apart(device):
    kernels = [matmul.replace_hints(stages=2, blocks_per_sm=blocks) for blocks in (None, 1)]
    assert len({each.compile(*matrices()).ptx for each in kernels}) == 1
    for kernel in kernels:
        assert_agrees(kernel, 2, *matrices())


LARGE, NARROW = matrices((128, 256, 64)), matrices((64, 16, 32))
DOUBLES = (*(zeros(64, 64).astype(np.float64) for _ in range(3)),)


@tile.kernel
def multiply(a, b, c):
    tile.store(c, (0, 0), tile.load(a, (0, 0), (32, 32)) @ tile.load(b, (0, 0), (32, 32)))


@pytest.mark.parametrize(
    ("kernel", "arguments", "arch", "options", "reason"),
    [
        (matmul, LARGE, "sm_90", {"warps": 20}, "at most 16 warps"),
        (matmul, LARGE, "sm_90", {"stages": 5}, r"(?s)with stages=5.*float16\[64, 256\], 32768"),
        (matmul, LARGE, "sm_90", {"stages": 2, "blocks_per_sm": 2}, "would have 96 registers"),
        (matmul, LARGE, "sm_86", {"stages": 2, "blocks_per_sm": 3}, "bytes of shared memory with"),
        (matmul, NARROW, "sm_90", {"blocks_per_sm": 10}, "have 32 registers"),
        (multiply, DOUBLES, "sm_90", {"warps": 8, "blocks_per_sm": 5}, "tensor cores need 64"),
        (scan_rows, rows(), "sm_90", {"cluster": 2}, "the kernel has no `for` loop"),
        (scan_rows, rows(), "sm_90", {"stages": 2}, "no load in a loop can run ahead"),
        (scan_rows, rows(), "sm_90", {"warps": 32, "blocks_per_sm": 3}, "holds 2048"),
        (scan_rows, rows(), "sm_86", {"warps": 32, "blocks_per_sm": 2}, "holds 1536"),
        (scan_rows, rows(), "sm_86", {"warps": 1, "blocks_per_sm": 17}, "holds 16 blocks"),
    ],
)
def test_a_refusal_gives_its_reason(kernel, arguments, arch, options, reason):
    with pytest.raises(tile.TileUnsupportedFeatureError, match=reason):
        kernel.replace_hints(**options).compile(*arguments, arch=arch)


@pytest.mark.parametrize("value", [0, 33, -1, 2.0, True, "2", tile.ByTarget(sm_80=0)])
@pytest.mark.parametrize("name", ["warps", "stages", "blocks_per_sm", "cluster"])
def test_bad_values(name, value):
    with pytest.raises(ValueError, match=f"{name} must be one of"):
        tile.kernel(**{name: value})


def test_the_executor_ignores_them():
    x = zeros(96)
    count.replace_hints(stages=8, cluster=4)[1](x)
    assert (x == 1).all()


def test_by_target():
    kernel = count.replace_hints(warps=tile.ByTarget(sm_80=np.int64(2), sm_86=None, default=6))
    found = [kernel.compile(zeros(96), arch=f"sm_{n}").program.threads for n in (80, 86, 90)]
    assert found == [64, 32, 192]
    with pytest.raises(ValueError, match="sm_130 runs the programs of sm_120"):
        count.replace_hints(warps=tile.ByTarget(sm_130=2))


def test_pickles_and_the_disk_cache_tell_them_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    for warps in (3, 6, 3):
        kernel = pickle.loads(pickle.dumps(count.replace_hints(warps=warps)))
        assert kernel.compile(zeros(96)).program.threads == 32 * warps


@on_hopper
def test_autotune_times_each_and_launches_the_best(device, threads, monkeypatch):
    configs = [{"warps": 1}, {"warps": 2, "cluster": 2}, {"warps": 6}, {}, {"occupancy": 2}]
    timed = autotuning._microseconds
    monkeypatch.setattr(
        autotuning, "_microseconds", lambda *a: timed(*a) * 0 + abs(a[2].position - 2)
    )
    tuned, x = tile.autotune(configs, quiet=True)(count), zeros(96)
    assert tuned.tune(1, x) == {"warps": 6}
    assert set(threads) == {32, 192, 96}
    tuned[1](x)
    assert (threads[-1], set(x)) == (192, {1})
    assert tuned.compile(x).program.threads == 32


@on_hopper
def test_each_configuration_has_its_own_quick_launch(device, monkeypatch):
    """Two problems choose different options, and their launches are otherwise alike."""
    wanted = iter([1, 0, 0, 1])
    monkeypatch.setattr(autotuning, "_microseconds", lambda *_: next(wanted))
    choice = [0]
    tuned = tile.autotune([{"warps": 1}, {"warps": 6}], lambda _: choice[0], quiet=True)(count)
    x, made = tile.to_device(zeros(96)), mock.Mock(wraps=native.native_launch)
    monkeypatch.setattr(native, "native_launch", made)
    for choice[0] in (0, 0, 0, 1, 1, 1, 0, 1):
        tuned[1](x)
    assert list(dict.fromkeys(call.args[1].threads for call in made.mock_calls)) == [192, 32]
    with mock.patch.object(Translation, "program", side_effect=AssertionError):
        tuned[1](x)
    assert set(x.to_numpy()) == {9}


@on_hopper
def test_a_parameter_hides_the_option_of_its_name(device, threads):
    x = zeros(96)
    tile.autotune([{"stages": 100, "warps": 2}])(count)[1](x)
    assert (threads, set(x)) == ([64], {100})


@on_hopper
def test_a_stored_choice_belongs_to_the_kernels_options(device, threads, tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    was_timed = []
    for warps in (1, 2, 1):
        threads.clear()
        kernel = count.replace_hints(warps=warps)
        tile.autotune([{"stages": 1}, {"stages": 2}], quiet=True)(kernel).tune(
            lambda _: 1, zeros(96)
        )
        was_timed.append(bool(threads))
    assert was_timed == [True, True, False]


@on_hopper
def test_exhaustive_search(device, threads):
    x, space = tile.to_device(zeros(96)), [{"warps": 1}, {"cluster": 2}, {"warps": 2}]
    result = exhaustive_search(space, 0, lambda _: 1, count, lambda _: (x, 1), dict, quiet=True)
    assert [each[:2] for each in result.failures] == [(space[1], tile.TileUnsupportedFeatureError)]
    assert {32, 64} <= set(threads)


def test_a_trial_process_is_sent_the_options():
    with mock.patch("subprocess.Popen") as popen:
        exhaustive_search(
            [6],
            0,
            lambda _: 1,
            count,
            lambda _: (zeros(96), 1),
            lambda warps: {"warps": warps},
            single_run_timeout_sec=1,
        )
    (request,) = popen().__enter__().stdin.write.call_args.args
    assert Translation(*pickle.loads(request)[0]).options == {"warps": 6}
