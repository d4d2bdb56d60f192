"""The examples check their own results against NumPy."""

import numpy as np
import pytest

from examples import nbody, quantised_matmul


def test_nbody(device, capsys):
    nbody.main(count=150)
    assert "moved 150 particles" in capsys.readouterr().out


def test_quantised_matmul(device, capsys):
    quantised_matmul.main(m=70, n=130, k=160)
    assert "130 x 160 weights" in capsys.readouterr().out


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma")])
def test_quantised_weights_reach_tensor_cores(arch, instruction):
    x, weights = np.zeros((128, 256), np.float16), np.zeros((128, 8), quantised_matmul.Quantised)
    out = np.zeros((128, 128), np.float32)
    assert instruction in quantised_matmul.linear.compile(x, weights, out, arch=arch).ptx
