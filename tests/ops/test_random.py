import math

import numpy as np

import tile
from tests.devices import Device
from tests.ops.harness import assert_same, evaluate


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
    tile.store(normal, tile.bid(0), tile.random_normal(seed, position))


def drawn(count, size, seed=7, dtype=np.float32):
    uniform, normal = np.empty(count, dtype), np.empty(count, np.float32)
    draw[tile.cdiv(count, size)](uniform, normal, seed, size)
    return uniform, normal


def test_bits_depend_on_neither_device_nor_tile_size(device):
    with Device("interpreter").activate():
        expected = drawn(500, 512)
    for actual, reference in zip(drawn(500, 96), expected, strict=True):
        assert_same(actual, reference)


def test_distributions():
    count = 1 << 16
    limit = 2 / math.sqrt(count)  # Kolmogorov and Smirnov's, at about one in a thousand
    ideal = (np.arange(count) + 0.5) / count
    for dtype in (np.float16, np.float32, np.float64):
        uniform, normal = drawn(count, count, dtype=dtype)
        assert 0 <= uniform.min() < uniform.max() < 1
        assert np.abs(np.sort(uniform) - ideal).max() < limit
    below = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in np.sort(normal)])
    assert np.abs(below - ideal).max() < limit
    assert abs(normal.std() - 1) < 0.01
    assert abs(np.corrcoef(normal, drawn(count, count, seed=8)[1])[0, 1]) < 2 * limit
