import math

import numpy as np
import pytest

import tile
from tests.devices import Device
from tests.ops.harness import assert_same, evaluate
from tile.library import random
from tile.library.builtin import builtin


def test_philox_gives_the_published_answers(device):
    """The known-answer vectors of Random123: zeros, ones, and the digits of pi."""
    seed = np.uint64([0, 2**64 - 1, 0x299F31D0A4093822])
    counter = np.uint64([0, 2**64 - 1, 0x85A308D3243F6A88])
    stream = np.uint64([0, 2**64 - 1, 0x0370734413198A2E])
    assert np.transpose(evaluate(tile.philox, seed, counter, stream)).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


@tile.kernel
def draw(uniform, normal, seed, SIZE: tile.Constant[int]):
    position = tile.bid(0) * SIZE + tile.arange(SIZE)
    tile.store(uniform, tile.bid(0), tile.random_uniform(seed, position, dtype=uniform.dtype))
    tile.store(normal, tile.bid(0), tile.random_normal(seed, position, dtype=normal.dtype))


def drawn(count, size, seed=7, dtype=np.float32):
    uniform, normal = np.empty(count, dtype), np.empty(count, dtype)
    draw[tile.cdiv(count, size)](uniform, normal, seed, size)
    return uniform, normal


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 96), (np.float64, 128)])
def test_bits_depend_on_neither_device_nor_tile_size(device, dtype, size):
    with Device("interpreter").activate():
        expected = drawn(256, 256, dtype=dtype)
    for actual, reference in zip(drawn(256, size, dtype=dtype), expected, strict=True):
        assert_same(actual, reference)


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("start", [-8, 1, 2**31 - 64])
def test_a_normal_depends_on_its_counter_alone(device, start):
    @tile.kernel
    def from_start(out, START: tile.Constant[int]):
        tile.store(out, 0, tile.random_normal(7, tile.wrapping_add(START, tile.arange(128))))

    out, counters = np.empty(128, np.float32), (start + np.arange(128)).astype(np.int32)
    from_start[1](out, start)
    with Device("interpreter").activate():
        expected = evaluate(lambda x: tile.random_normal(7, x), counters.astype(np.int64))
    assert_same(out, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_distributions(dtype):
    count = 1 << 16
    limit = 2 / math.sqrt(count)  # Kolmogorov and Smirnov's, at about one in a thousand
    ideal = (np.arange(count) + 0.5) / count
    uniform, normal = np.float64(drawn(count, count, dtype=dtype))
    assert 0 <= uniform.min() < uniform.max() < 1
    assert np.abs(np.sort(uniform) - ideal).max() < limit
    below = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in np.sort(normal)])
    assert np.abs(below - ideal).max() < limit
    assert abs(normal.std() - 1) < 0.01
    assert abs(np.corrcoef(normal, drawn(count, count, 8, dtype)[1])[0, 1]) < 2 * limit
    # Neighbours share a call of Philox, and a uniform number must share it with none of them.
    fours = normal.reshape(-1, 4).T
    for uniforms in uniform[: count // 4], uniform[: count // 2 : 2], uniform[::4]:
        correlations = np.corrcoef([*fours, *fours**2, uniforms])
        assert np.abs(correlations - np.eye(9)).max() < 5 * limit


@pytest.mark.parametrize(("dtype", "error"), [(tile.float32, 2e-6), (tile.float64, 1e-14)])
def test_normals_are_those_of_box_and_muller(dtype, error):
    words = np.random.default_rng(0).integers(0, 2**64, (2, 4096), np.uint64)
    words[:, :4] = [0, 1, 2**64 - 1, 2**63], [0, 2**62, 2**63, 2**64 - 1]
    width, turned, transform = dtype.bitwidth, np.arange(4096) % 2, builtin(random._box_muller)
    first, second = (words >> (64 - width)).astype(f"uint{width}")
    found = evaluate(lambda x, y, z: transform(x, y, z, dtype), first, second, turned)
    radius = np.sqrt(-2 * np.log(np.float64(first.astype(dtype.numpy) + 0.5) * 2.0**-width))
    exact = radius * np.cos(math.tau * (second * 2.0**-width + turned / 4))
    assert np.abs(found - exact).max() < error


@pytest.mark.parametrize(("dtype", "share"), [(np.float32, 4), (np.float64, 2)])
@pytest.mark.parametrize("is_summed", [False, True])
def test_neighbours_share_a_call_of_philox(dtype, share, is_summed):
    @tile.kernel
    def fill(out, seed):
        x = tile.random_normal(seed, tile.bid(0) * 256 + tile.arange(256), dtype=out.dtype)
        tile.store(out, tile.bid(0), x.sum() if is_summed else x)

    compiled = fill.compile(np.empty(4096, dtype), 7, arch="sm_90")
    calls = 256 // compiled.program.threads // share
    assert 0 < compiled.ptx.count(str(0xCD9E8D57 - 2**32)) <= 10 * calls  # one in each round
