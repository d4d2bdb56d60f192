"""The same kernels in vectors of each width, and for aarch64."""

from unittest import mock

import numpy as np
import pytest

import tile
from benchmarks.cpu import kernels
from tests.fuzz.cases import Case
from tests.fuzz.test_fuzz import fuzz
from tests.native.support import AARCH64, HOST, OLDER, compiled_for, wholly_native
from tests.ops.harness import check
from tests.ops.test_casts import cast_cases
from tests.ops.test_transcendentals import BOUNDS, check_bounds
from tile.lowering.cpu.composites import COMPOSITES
from tile.lowering.cpu.mathematics import VECTORISED
from tile.runtime.native import loading

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELF_AARCH64 = 183


def some_kernels(config):
    return range((config.getoption("fuzz") or 32) // 8)


@pytest.mark.parametrize("name", OLDER)
def test_random_kernels(name, pytestconfig):
    with compiled_for(OLDER[name]):
        fuzz(Case.check, name, some_kernels(pytestconfig), pytestconfig)


@pytest.mark.parametrize("processor", [HOST, *OLDER.values()][:2], ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", [tile.float32, tile.float64], ids=str)
def test_error_bounds(processor, dtype):
    with compiled_for(processor), wholly_native():
        check_bounds([name for name in VECTORISED if name in BOUNDS], dtype, 1 << 15)


@pytest.mark.parametrize("name", COMPOSITES)
def test_composite_functions_at_all_sizes_and_special_values(name):
    function = getattr(tile, name)
    is_binary = name in ("pow", "hypot", "atan2")

    def apply(x, y, out):
        operands = [tile.load(each, tile.bid(0), 1024) for each in (x, y)]
        tile.store(out, tile.bid(0), function(*operands[: 1 + is_binary]))

    random = np.random.default_rng(0)
    special = [0, 1e-45, 2**-25, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 3, 2**23 + 1, 3e38, np.inf]
    special = np.float32([*special, *np.negative(special), np.nan])
    pairs = np.reshape(np.meshgrid(special, special), (2, -1))
    any_bits = random.integers(2**32, size=(2, 4000), dtype=np.uint32).view(np.float32)
    x, y = np.hstack([pairs, any_bits, random.normal(0, 2, (2, 4000))], dtype=np.float32)
    ours, expected = np.empty((2, x.size), np.float32)
    for device, out in (("cpu", ours), ("interpreter", expected)):
        with tile.device(device), wholly_native():
            tile.kernel(apply)[tile.cdiv(x.size, 1024)](x, y, out)
    is_number = ~np.isnan(expected)
    assert (np.isnan(ours) != is_number).all()
    assert abs(ours.view(np.int32).astype(int) - expected.view(np.int32))[is_number].max() <= 1


@pytest.mark.parametrize("source", [tile.float16, tile.float32, tile.int64], ids=str)
def test_casts_with_no_help_from_the_hardware(source):
    x, cases = cast_cases(source)
    with compiled_for(OLDER.get("x86-64", HOST)), wholly_native():
        check(cases, x)


def test_aarch64_code_compiles(pytestconfig):
    def compile_only(function, facts):
        code = loading._object_code(function, facts)
        machines.append(int.from_bytes(code[18:20], "little"))

    machines, x = [], np.zeros((1, 128, 128), np.float32)
    with compiled_for(AARCH64), mock.patch.object(loading, "_load", compile_only):
        kernels.attention.replace_hints()[1](x, x, x, x.copy(), 64)
        kernels.monte_carlo.replace_hints()[1](0, x[0, 0])
        kernels.histogram.replace_hints()[1](np.zeros(8, np.int32), np.zeros(8, np.int32))
        fuzz(Case.run, "aarch64", some_kernels(pytestconfig), pytestconfig)
    assert len(machines) > 3 and set(machines) == {ELF_AARCH64}
