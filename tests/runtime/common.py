"""Small kernels that the runtime's tests share, and a way to run scripts."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tile

ROOT = Path(__file__).parent.parent.parent


@tile.kernel
def put(out, value):
    tile.store(out, 0, tile.full((1,), value, out.dtype))


@tile.kernel
def copy(x, out, TILE: tile.Constant[int] = 64):
    tile.store(out, tile.bid(0), tile.load(x, tile.bid(0), TILE))


@tile.kernel
def copy_2d(x, out):
    at = tile.bid(0), tile.bid(1)
    tile.store(out, at, tile.load(x, at, (8, 8)))


@tile.kernel
def increment(x, amount=1, TILE: tile.Constant[int] = 64):
    tile.store(x, tile.bid(0), tile.load(x, tile.bid(0), TILE) + amount)


@tile.kernel
def double(x):
    tile.store(x, tile.bid(0), tile.load(x, tile.bid(0), 64) * 2)


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **environment},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, typed=""):
    output, errors = process.communicate(typed)
    assert process.returncode == 0, errors
    return output


def run_python(*arguments, **environment):
    return output_of(start_python(*arguments, **environment))


def write_script(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def in_new_process(function, *arguments):
    """For what must not meet the state that other libraries leave behind, or leaves some."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
