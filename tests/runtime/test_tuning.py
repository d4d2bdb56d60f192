"""`tune.exhaustive_search`, `@tile.autotune` and `tile.benchmark`."""

import json
import sys
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tile
from tests.runtime.common import increment
from tile.ir.printer import format_function
from tile.runtime.compiling import disk_cache, translation
from tile.runtime.drivers import current_driver
from tile.runtime.tuning import autotuning, search, store
from tile.tune import exhaustive_search

pytestmark = pytest.mark.devices(arch="sm_90")
on_a_gpu = pytest.mark.devices("sim", "cuda", arch="sm_90")
CONFIGS = [{"TILE": 2**30}, {"TILE": 32, "occupancy": 2}, {"TILE": 128}]


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr(search, "SECONDS_PER_CONFIGURATION", 0)
    monkeypatch.setattr(autotuning, "SECONDS_PER_CONFIGURATION", 0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    return tmp_path


@tile.kernel
def count_and_sum(x, total, TILE: tile.Constant[int]):
    tile.static_assert(TILE < 2**20)
    part = tile.load(x, tile.bid(0), TILE)
    tile.store(x, tile.bid(0), part + 1)
    tile.atomic_add(total, 0, tile.sum(part))


def grid(args):
    return tile.cdiv(len(args["x"]), args["TILE"])


def test_exhaustive_search(device, capsys):
    x = tile.to_device(np.zeros(128, np.float32))
    space = [
        SimpleNamespace(size=s, occupancy=o) for s, o in [(64, 1), (-1, 1), (64, 99), (128, 2)]
    ]
    result = exhaustive_search(
        space,
        0,
        lambda config: (128 // abs(config.size),),
        increment,
        lambda config: (x, 1, config.size),
        lambda config: {"occupancy": config.occupancy},
    )
    assert [each.config for each in result.successes] == space[::3]
    assert [each[:2] for each in result.failures] == [
        (space[1], tile.TileTypeError),
        (space[2], ValueError),
    ]
    assert 0 < result.best.mean_us == min(each.mean_us for each in result.successes)
    assert set(x.to_numpy()) == {sum(each.num_samples + 1 for each in result.successes)}
    assert capsys.readouterr().out.startswith("2 succeeded, 2 failed")
    assert "... 1 more" in result.summary(top_k=1, bottom_k=0)


def test_a_search_with_no_success():
    arguments = None, lambda config: 1, lambda config: increment, lambda config: ()
    with pytest.raises(ValueError, match="empty"):
        exhaustive_search([], *arguments)
    with pytest.raises(ValueError, match=r"no valid config.*missing"):
        exhaustive_search([1], *arguments)


def test_a_kernel_that_never_ends_is_skipped(monkeypatch):
    @tile.kernel
    def spin(flags, value):
        while tile.atomic_add(flags["set"], 0, 0) != value:
            pass

    monkeypatch.setitem(sys.modules, "cloudpickle", None)  # a local kernel must not need it
    flag = tile.to_device(np.zeros(1, [("set", np.int32)]))
    result = exhaustive_search(
        [1, 0], None, lambda _: 1, spin, lambda value: (flag, value), single_run_timeout_sec=2
    )
    assert result.best.config == 0
    assert result.failures[0][:2] == (1, TimeoutError)


@pytest.mark.parametrize("place", [np.copy, tile.to_device])
def test_autotuning_has_no_side_effects(device, place):
    tuned = tile.autotune(CONFIGS)(count_and_sum)
    x, total = place(np.ones(100, np.float32)), place(np.zeros(1, np.float32))
    assert tuned.tune(grid, x, total) in CONFIGS[1:]
    tuned[grid](x, total)
    assert set(tile.to_device(x).to_numpy()) == {2} and tile.to_device(total).to_numpy() == 100
    with pytest.raises(TypeError, match="grid must be a function"):
        tuned[1](x, total)
    assert tuned.tune(grid, x, total, TILE=64)["TILE"] == 64
    assert "float32[64]" in tuned.compile(x, total, TILE=64).ir
    tile.launch(None, 2, tuned, (x, total, 64))
    assert tile.to_device(total).to_numpy() == 300


@on_a_gpu
def test_choices_are_kept_per_bucket_and_on_disk(device, capsys, folder):
    def is_timed(tuned, size):
        tuned.tune(grid, np.ones(size, np.float32), np.zeros(1, np.float32))
        return "tuning count_and_sum 2/2" in capsys.readouterr().err

    tuned = tile.autotune(CONFIGS)(count_and_sum)
    assert [is_timed(tuned, size) for size in (80, 128, 144)] == [True, False, True]
    assert not is_timed(tile.autotune(CONFIGS)(count_and_sum), 96)
    saved = json.loads(next(folder.glob("*.tuning.json")).read_text())["content"]
    assert saved["config"] == min(saved["microseconds"], key=saved["microseconds"].get)
    keyed = tile.autotune(CONFIGS, key=["total"])(count_and_sum)
    assert [is_timed(keyed, size) for size in (16, 144)] == [True, False]


@on_a_gpu
def test_a_stored_choice_outlives_the_compiler_but_not_the_kernel(device, capsys, folder):
    def is_timed(amount):
        @tile.autotune(CONFIGS[1:])
        @tile.kernel
        def add(x, TILE: tile.Constant[int]):
            tile.store(x, tile.bid(0), tile.load(x, tile.bid(0), TILE) + amount)

        add.tune(grid, np.ones(64, np.float32))
        return "tuning add" in capsys.readouterr().err

    assert is_timed(1)
    with (
        mock.patch.object(disk_cache, "compiler_version", lambda: "a later one"),
        mock.patch.object(translation, "format_function", lambda ir: f"; {format_function(ir)}"),
    ):
        assert not is_timed(1)
    assert is_timed(2)


@on_a_gpu
def test_a_stored_choice_that_no_longer_compiles_is_made_again(device, folder):
    arrays = np.ones(64, np.float32), np.zeros(1, np.float32)
    tile.autotune(CONFIGS)(count_and_sum).tune(grid, *arrays)
    (entry,) = folder.glob("*.tuning.json")
    disk_cache.write(entry.name, disk_cache.read(entry.name) | {"choice": 0})
    assert tile.autotune(CONFIGS)(count_and_sum).tune(grid, *arrays) in CONFIGS[1:]


def test_what_names_a_stored_choice():
    """A change to this text loses every choice that users have stored."""
    binding = count_and_sum.definition.bind([np.ones(64, np.float32), 3, 32])
    constants = tile.float16, np.dtype("f4"), tile.sqrt, np, {"b", "a"}, object(), None, 0.5
    assert store._describe((binding.template, store.named_facts(binding), constants)) == (
        "((?{}{}, ?{}{}, 32), (((16, (4), (16), 0, True, 0), (1, True, False)), False), "
        "(float16, float32, sqrt, numpy, (a, b), object, None, 0.5))"
    )


@on_a_gpu
def test_capture_takes_the_first_valid_configuration(device, monkeypatch, capsys):
    arrays = tile.empty(100, np.float32), tile.empty(1, np.float32)
    monkeypatch.setattr(current_driver(), "is_capturing", lambda stream: True)
    assert tile.autotune(CONFIGS)(count_and_sum).tune(grid, *arrays) == CONFIGS[1]
    assert not capsys.readouterr().err


@on_a_gpu
def test_a_repeated_launch_recalls_its_choice_without_binding(device):
    def fill(x, which, *, TILE: tile.Constant[int], step=1):
        tile.static_assert((32 if x.dtype == tile.int32 else 64) == TILE)
        tile.store(x, tile.bid(0), tile.full(TILE, which * step + TILE, x.dtype))

    tuned = tile.autotune([{"TILE": 32}, {"TILE": 64}], "which", quiet=True)(tile.kernel(fill))
    arrays = {32: tile.empty(128, tile.int32), 64: tile.empty(128, tile.float32)}

    def launch_all(which):
        for size, x in arrays.items():
            tuned[grid](x, which=which)
            assert (x.to_numpy() == which + size).all()

    for _ in range(3):
        launch_all(3)
    with mock.patch.object(tuned.definition, "bind", wraps=tuned.kernel.definition.bind) as bind:
        launch_all(3)
        assert not bind.called
        launch_all(5)
        assert bind.called
    for args, kwargs in [((3,), {"which": 3}), ((3, 32), {}), ((3,), {"size": 3})]:
        with pytest.raises(TypeError, match="argument"):
            tuned[grid](arrays[32], *args, **kwargs)


@on_a_gpu
def test_an_array_passed_twice_is_tuned_for_itself(device, capsys):
    def copy(x, y, TILE: tile.Constant[int]):
        tile.store(y, tile.bid(0), tile.load(x, tile.bid(0), TILE))

    tuned = tile.autotune([{"TILE": 32}, {"TILE": 64}])(tile.kernel(copy))
    x, y = (tile.to_device(np.zeros(64, np.float32)) for _ in range(2))
    for second in (y, y, y, x):
        tuned[grid](x, second)
    assert capsys.readouterr().err.count("2/2") == 2


def test_autotune_mistakes():
    x = np.zeros(4, np.float32)
    with pytest.raises(TypeError, match="'SIZE' is neither"):
        tile.autotune([{"SIZE": 1}])(count_and_sum)
    with pytest.raises(TypeError, match="goes above"):
        tile.autotune(CONFIGS)(count_and_sum._pyfunc)
    with pytest.raises(TypeError, match="grid must be a function"):
        tile.autotune(CONFIGS)(count_and_sum)[1](x, x)
    with pytest.raises(tile.TileError):
        tile.autotune(CONFIGS[:1])(count_and_sum)[grid](x, x)


def test_benchmark_reports_seconds_per_call():
    def nap():
        time.sleep(0.002)

    (timing,) = tile.benchmark([nap, nap], seconds=0.02, rounds=3)
    assert timing.name == "nap" and len(timing.samples) == 3
    assert 0.002 <= float(timing) < 0.2


@pytest.mark.cuda
def test_benchmark_leaves_out_the_host(device):
    x, host = tile.empty(64, np.float32), np.zeros(64, np.float32)

    def slow_host():
        time.sleep(0.0002)
        increment[1](x)

    graph, staged = tile.benchmark(slow_host, lambda: increment[1](host), seconds=0.02)
    assert not graph.includes_host and graph.seconds < 20e-6
    assert staged.includes_host
