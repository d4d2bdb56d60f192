import subprocess
import sys

import numpy as np
import pytest

import tile


@tile.kernel
def stops(x, out, SIZE: tile.Constant[int]):
    unused = tile.load(x, 0, SIZE) * 2
    pair = unused, "label"
    for i in range(3):
        if i == tile.bid(0):
            breakpoint()
    tile.store(out, 0, tile.load(x, 0, len(pair)))


def test_the_debugger_sees_the_variables_as_numpy_values(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1)))
    x, out = np.arange(4, dtype=np.float16), np.zeros(2, np.float16)
    stops[2](x, out, 3)
    variables = seen[1].f_locals
    assert [frame.f_locals["i"] for frame in seen] == [0, 1]
    assert type(variables["i"]) is np.int32
    assert variables["SIZE"] == 3
    assert variables["unused"].dtype == np.float16
    assert (variables["pair"][0].tolist(), variables["pair"][1]) == ([0, 2, 4], "label")
    assert np.shares_memory(variables["x"], x)
    assert (seen[1].f_code.co_filename, seen[1].f_code.co_name) == (__file__, "stops")
    assert out.tolist() == [0, 1]


SCRIPT = """\
import numpy as np
import tile

@tile.kernel
def double(x):
    t = tile.load(x, 0, 4) * 2
    breakpoint()
    tile.store(x, 0, t)

x = np.arange(4)
with tile.checked():
    double[1](x)
print("after", x)
"""


def test_a_pdb_session(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setenv("PYTHONPATH", tile.__path__[0] + "/..")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    output = subprocess.check_output(command, input="p int(np.sum(t))\nlist\ncontinue\n", text=True)
    assert ")double()" in output
    assert "(Pdb) 12\n" in output
    assert "tile.store(x, 0, t)" in output
    assert "after [0 2 4 6]" in output


def test_the_gpu_says_where_it_works():
    with pytest.raises(tile.TileUnsupportedFeatureError, match=r"(?s)breakpoint\(\).*tile.checked"):
        stops.compile(np.zeros(4), np.zeros(4), 4)
