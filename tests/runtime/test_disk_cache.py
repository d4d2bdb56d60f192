"""The disk cache is quick, never stale, and harmless when damaged."""

import numpy as np
import pytest

from tests.runtime.common import output_of, put, run_python, start_python, write_script
from tile.runtime.compiling import disk_cache

SCRIPT = """
    import os, sys
    import numpy as np, tile
    from tests.sim.driver import SimulatedDriver
    from tile.runtime.drivers import use_driver

    FACTOR = int(os.environ.get("FACTOR", 2))

    def scaled(x):
        return x * FACTOR

    @tile.kernel
    def scale(x):
        tile.store(x, 0, scaled(tile.load(x, 0, 4)))

    x = np.ones(4, np.float32)
    with use_driver(SimulatedDriver()), tile.device("cuda"):
        scale[1](x)
    print(x[0], "compiled" if "llvmlite.binding" in sys.modules else "cached")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_afresh():
    return put.replace_hints().compile(np.zeros(1), 1.0).program


def test_processes_share_entries_and_see_changes(folder, tmp_path):
    script = write_script(tmp_path / "script.py", SCRIPT)
    racers = [start_python(script) for _ in range(3)]
    assert [output_of(each).split()[0] for each in racers] == ["2.0"] * 3
    assert len(list(folder.iterdir())) == 1
    assert run_python(script, PYTHONHASHSEED="7") == "2.0 cached\n"
    assert run_python(script, FACTOR="3") == "3.0 compiled\n"


def test_damaged_entries_are_replaced(folder):
    program = compile_afresh()
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    assert compile_afresh() == program
    for damaged in [good[:100], b"", b"[]", b"\xff\0", good.replace(b"st.global", b"ld.global")]:
        entry.write_bytes(damaged)
        assert compile_afresh() == program
        assert entry.read_bytes() == good


def test_an_unusable_folder_is_harmless(folder):
    folder.write_text("a file is in the way")
    assert ".entry" in compile_afresh().ptx


def test_the_size_is_bounded_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_SIZE", "5000")
    folder.mkdir()
    (folder / "notes.json").write_text("x" * 9000)
    names = [disk_cache.entry_name("program", str(index)) for index in range(20)]
    for name in names:
        disk_cache.write(name, "x" * 1000)
    assert len(disk_cache.entries()) == 4
    disk_cache.trim(0)
    assert [path.name for path in folder.iterdir()] == ["notes.json"]


def test_command_line(folder):
    compile_afresh()
    info = run_python("-m", "tile", "info")
    assert all(word in info for word in ["GPU", "libdevice", f"{folder}: 1 entries"])
    assert "put" in run_python("-m", "tile", "cache")
    assert "0 entries" in run_python("-m", "tile", "cache", "clear")
