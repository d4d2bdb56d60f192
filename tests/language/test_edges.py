"""Loads from arrays that continue past their edges."""

import numpy as np
import pytest

import tile

NUMPY = {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect", "SYMMETRIC": "symmetric"}


@tile.kernel
def window(a, out, row, column, MODE: tile.Constant, ORDER: tile.Constant = "C"):
    x = tile.load(a, offset=(row, column), shape=(8, 16), padding_mode=MODE, order=ORDER)
    tile.store(out, (0, 0), x)


def padded(a, modes, reach=40):
    for axis, mode in enumerate(modes):
        widths = [(reach, reach) if each == axis else (0, 0) for each in range(a.ndim)]
        a = np.pad(a, widths, NUMPY.get(mode, "constant"))
    return a


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("mode", [*NUMPY, ("WRAP", "ZERO")])
def test_like_numpy(device, mode):
    out = np.zeros((8, 16), np.float32)
    for shape, (row, column) in [((12, 20), (2, 4)), ((12, 20), (-3, 9)), ((1, 3), (-30, -7))]:
        a = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
        window[1](a, out, row, column, mode)
        expected = padded(a, mode if isinstance(mode, tuple) else (mode, mode))
        np.testing.assert_array_equal(out, expected[40 + row :, 40 + column :][:8, :16])


def test_modes_follow_the_tile_s_axes():
    a, out = np.arange(15.0).reshape(3, 5), np.zeros((8, 16))
    window[1](a, out, -1, -2, ("CLAMP", "WRAP"), "F")
    np.testing.assert_array_equal(out, padded(a.T, ("CLAMP", "WRAP"))[39:47, 38:54])


def test_an_empty_array_gives_zeros(device):
    out = np.ones((8, 16), np.float32)
    window[1](np.zeros((0, 4), np.float32), out, -1, -1, "REFLECT")
    assert not out.any()


def test_records_masks_and_tiled_views():
    @tile.kernel
    def kernel(a, out):
        view = a.tiled_view(4, padding_mode=tile.PaddingMode.WRAP)
        tile.store(out, 0, view.load(-1))
        tile.store(out, 1, view.load(1, mask=tile.arange(4) != 2))

    a, out = np.arange(1, 6) * (1 + 2j), np.zeros(8, complex)
    kernel[1](a, out)
    np.testing.assert_array_equal(out, np.array([2, 3, 4, 5, 5, 1, 0, 3]) * (1 + 2j))


@pytest.mark.parametrize(
    ("mode", "message"),
    [(("WRAP",), "1 entries, but the array has 2 axes"), (("NAN", "ZERO"), "not NAN and ZERO")],
)
def test_refusals(mode, message):
    with pytest.raises(tile.TileTypeError, match=message):
        window[1](np.zeros((4, 4)), np.zeros((8, 16)), 0, 0, mode)
