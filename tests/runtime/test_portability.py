"""Kernels in other processes, in notebooks and in the examples."""

import pickle
import runpy

import numpy as np
import pytest

import tile
from tests.runtime.common import ROOT, output_of, put, run_python, start_python

CELL = """
import numpy as np, tile, pickle

def helper(x):
    return x + 40

@tile.kernel
def answer(out):
    tile.store(out, 0, helper(2))
"""
USE = "out = np.zeros(1); answer[1](out); print('result', out[0])"


def test_importable_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(put)) is put
    restored = pickle.loads(pickle.dumps(put.replace_hints(occupancy=2)))
    assert restored._pyfunc is put._pyfunc and restored.definition.hints == {"occupancy": 2}


def test_closures_pickle_by_value():
    value = 7

    @tile.autotune([{"N": 2}])
    @tile.kernel
    def local(out, N: tile.Constant[int]):
        tile.store(out, 0, tile.full(N, value, out.dtype))

    out = np.zeros(3)
    pickle.loads(pickle.dumps(local))[1](out)
    assert out.tolist() == [7, 7, 0]


def test_a_notebooks_kernel_runs_there_and_in_another_process(tmp_path):
    pytest.importorskip("IPython")
    saved = str(tmp_path / "kernel.pickle")
    cells = [CELL, USE, f"_ = open({saved!r}, 'wb', 0).write(pickle.dumps(answer))"]
    notebook = (
        "from IPython.core.interactiveshell import InteractiveShell as Shell\n"
        f"for cell in {cells!r}: Shell.instance().run_cell(cell, True).raise_error()"
    )
    assert "result 42.0" in run_python("-c", notebook, IPYTHONDIR=str(tmp_path))
    worker = f"import pickle, numpy as np; answer = pickle.load(open({saved!r}, 'rb')); {USE}"
    assert "result 42.0" in output_of(start_python("-c", worker))


def test_source_that_python_did_not_keep():
    names = {}
    exec(CELL, names)
    with pytest.raises(tile.TileSyntaxError, match="write the text to a file"):
        names["answer"][1](np.zeros(1))


@pytest.mark.devices("cpu", "cuda", arch="sm_90")
def test_matmul_example(device):
    output = run_python("examples/matmul.py", "--size", 320)
    assert ("CPU" if device.kind == "cpu" else "GPU") in output and "FLOP/s" in output


def test_dask_example():
    pytest.importorskip("distributed")
    assert "200 rows in 4 chunks" in run_python("examples/dask_chunks.py")


@pytest.mark.devices("cpu", "cuda", arch="sm_90")
def test_torch_example(device, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr("sys.argv", ["torch_op.py", "--backend", "aot_eager"])
    runpy.run_path(str(ROOT / "examples" / "torch_op.py"), run_name="__main__")
    assert capsys.readouterr().out.count("match") == 2
