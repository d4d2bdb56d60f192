"""The examples check their own results against NumPy."""

import zlib

import numpy as np
import pytest

import tile
from examples import heat, nbody, particles, quantised_matmul


def test_nbody(device, capsys):
    nbody.main(count=150)
    assert "moved 150 particles" in capsys.readouterr().out


@pytest.mark.devices("cpu", "sim", "cuda", arch="sm_90")
def test_heat(device, tmp_path, capsys):
    heat.main(tmp_path / "heat.png", height=20, width=30, steps=2)
    assert "1.000000 of the heat is left" in capsys.readouterr().out
    picture = (tmp_path / "heat.png").read_bytes()
    rows = zlib.decompress(picture.partition(b"IDAT")[2])
    assert picture.startswith(b"\x89PNG") and len(rows) == 20 * (1 + 3 * 30) and max(rows) == 255


@pytest.mark.devices("cpu", "cuda", arch="sm_90")
def test_particles(device, capsys):
    particles.main(count=100, side=5, steps=3)
    assert "moved 100 particles" in capsys.readouterr().out


def test_a_full_cell_is_reported():
    with pytest.raises(tile.TileAssertionError, match="a cell is full"):
        particles.main(count=200, side=3, steps=1)


def test_quantised_matmul(device, capsys):
    quantised_matmul.main(m=70, n=130, k=160)
    assert "130 x 160 weights" in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma")])
def test_quantised_weights_reach_tensor_cores(arch, instruction):
    x, weights = np.zeros((128, 256), np.float16), np.zeros((128, 8), quantised_matmul.Quantised)
    out = np.zeros((128, 128), np.float32)
    assert instruction in quantised_matmul.linear.compile(x, weights, out, arch=arch).ptx
