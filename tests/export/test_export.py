"""Exported kernels, built with the C compiler and run on the simulator or a GPU."""

import ctypes
import shutil
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest

import tile
from benchmarks.gemm_kernels import matmul
from tests.export.stand_in import STRICT, StandIn, call, int64s, run, shared_library
from tests.runtime.common import ROOT, copy_2d, increment, run_python, start_python
from tile.runtime.drivers import current_driver
from tile.runtime.export.names import comment, string_literal
from tile.runtime.gpu import find_gpu

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
    pytest.mark.devices("sim", "cuda", arch="sm_90"),
]
on_the_simulator = pytest.mark.devices("sim", arch="sm_90")
BAD_GRID, BAD_ARGUMENT, NO_PROGRAM = -1, -2, -3
VECTOR = np.zeros(64, np.float32)


@pytest.fixture
def cuda(device, tmp_path):
    """The stand-in, or None on a GPU."""
    stand_in = StandIn(current_driver()) if device.kind == "sim" else None
    if stand_in:
        stand_in.build(tmp_path)
    with find_gpu().active():
        yield stand_in
    if stand_in:
        stand_in.driver.in_c.raise_fault()


@pytest.fixture
def exported(cuda, tmp_path):
    def build(kernel, *examples, arch="sm_90", **constants):
        _, source = kernel.export(tmp_path, *examples, arch=arch, name="entry", **constants)
        return shared_library(tmp_path, source).entry

    return build


def test_a_product_on_any_shapes_and_strides(exported, cuda):
    examples = [np.zeros((16, 16), np.float16)] * 3
    gemm = exported(matmul, *examples, arch=("sm_80", "sm_90"), TM=64, TN=64, TK=32)
    views = [lambda x: x] * 2 + [lambda x: x.T, lambda x: x[::-1], lambda x: x]
    for (m, n, k), view in zip(
        [(72, 64, 40), (65, 33, 17), *[(24, 24, 24)] * 3], views, strict=True
    ):
        a, b = (np.random.default_rng(m).integers(-2, 3, shape) for shape in [(m, k), (k, n)])
        on_gpu = [tile.to_device(each.astype(np.float16)) for each in (a, b, 0 * (a @ b))]
        assert call(gemm, (-(-m // 64), 1), view(on_gpu[0]), *on_gpu[1:]) == 0
        np.testing.assert_array_equal(on_gpu[2].to_numpy(), view(a) @ b)
    if cuda:
        uses_maps = ["cp.async.bulk.tensor" in ptx for ptx, _ in cuda.launches]
        assert uses_maps == [True, False, False, False, True]
        for major, minor, target in [(8, 0, "sm_80"), (12, 0, "sm_80"), (9, 0, "sm_90a")]:
            cuda.attributes |= {75: major, 76: minor}
            assert call(gemm, (1,), *on_gpu, stream=5) == 0
            assert f".target {target}" in cuda.launches[-1][0] and cuda.launches[-1][1] == 5
        for attributes in {75: 7, 76: 5}, {75: 9, 76: 0, 97: 16}:
            cuda.attributes |= attributes
            assert call(gemm, (1,), *on_gpu) == NO_PROGRAM


def test_blocks_in_clusters(exported):
    examples, kernel = [np.zeros((16, 16), np.float16)] * 3, matmul.replace_hints(cluster=2)
    gemm = exported(kernel, *examples, TM=64, TN=64, TK=32)
    a, b = (np.random.default_rng(0).integers(-2, 3, shape) for shape in [(72, 40), (40, 72)])
    on_gpu = [tile.to_device(each.astype(np.float16)) for each in (a, b, 0 * (a @ b))]
    for step in (1, -1):  # the second takes the most general program
        assert call(gemm, (2, 2), on_gpu[0][::step], *on_gpu[1:]) == 0
        np.testing.assert_array_equal(on_gpu[2].to_numpy(), a[::step] @ b)


def test_overlapping_arrays_get_the_program_that_allows_it(exported):
    @tile.kernel
    def chain(previous, following):
        for i in range(4):
            tile.store(following, i, tile.load(previous, i, 4) + 1)

    function = exported(chain, VECTOR, VECTOR)
    for start in (16, 4, 5):
        expected = np.zeros(32, np.float32)
        x = tile.to_device(expected)
        assert call(function, (1,), x[:16], x[start : start + 16]) == 0
        for i in range(0, 16, 4):
            expected[start + i :][:4] = expected[i : i + 4] + 1
        np.testing.assert_array_equal(x.to_numpy(), expected)


def test_arrays_past_int32_and_empty_ones(exported):
    @tile.kernel
    def measure(x, out):
        tile.store(out, (), tile.int64(x.shape[0]) + tile.load(x, x.shape[0] // 2, ()))

    function = exported(measure, np.zeros(4, np.int64), np.zeros((), np.int64))
    one, out = tile.to_device(np.ones(1, np.int64)), tile.empty((), np.int64)
    for length in (5, 2**33 + 1):
        assert (
            call(function, (1,), ctypes.c_void_p(one.address), int64s(length), int64s(0), out) == 0
        )
        assert out.to_numpy() == length + 1
    assert call(function, (1,), None, int64s(0), None, out) == 0


@on_the_simulator
def test_bad_arguments_launch_nothing(exported, cuda):
    @tile.kernel
    def clear(x: Annotated[tile.Array, tile.ArrayAnnotation(static_shape_dims=(1,))]):
        tile.store(x, (0, 0), tile.zeros((4, x.shape[1]), x.dtype))

    function, x = exported(clear, np.zeros((4, 8), np.float32)), tile.empty((4, 8), np.float32)
    good, shape = ctypes.c_void_p(x.address), int64s(4, 8)
    for arguments in [
        (None, shape, None),
        (ctypes.c_void_p(x.address + 2), shape, None),
        (good, None, None),
        (good, int64s(-1, 8), None),
        (good, int64s(8, 4), None),
        (good, int64s(2**62, 8), int64s(0, 0)),
        (good, shape, int64s(-(2**63), 1)),
        (good, shape, int64s(8, 2**60)),
    ]:
        assert call(function, (1,), *arguments) == BAD_ARGUMENT
    for grid in [(-1,), (0, -1), (2**31,), (2**16, 2**15), (2**62, 2**62, 4)]:
        assert call(function, grid, x) == BAD_GRID
    assert call(function, (3, 0), x) == 0 and not cuda.launches
    assert call(function, (1,), good, shape, None) == 0 and len(cuda.launches) == 1


@tile.struct(packed=True)
class Tag:
    kind: tile.int8
    weight: tile.float32


@tile.struct(align=16)
class Particle:
    charge: tile.int16
    pos: tile.float64[2]
    tags: Tag[2]


@dataclass(frozen=True)
class Options:
    gain: float
    count: int


def test_structs_and_scalars_as_c_and_cpp_see_them(cuda, tmp_path):
    @tile.kernel
    def push(particles, by, options, flags):
        p = tile.load(particles, 0, 2)
        shift = by.pos * options.gain + flags[1].astype(tile.float64)
        charge = p.charge + by.charge * options.count * flags[0]
        tile.store(
            particles, 0, tile.replace(p, pos=p.pos + shift, charge=charge.astype(tile.int16))
        )

    host = np.zeros(2, Particle)
    examples = host, host[0], Options(0.5, 1), (True, np.float16(0))
    for name in ("push", "again"):
        push.export(tmp_path, *examples, arch="sm_90", name=name)
    (tmp_path / "use.c").write_text("""
        #include "push.h"
        #include "again.h"
        int use(void *memory) {
            Particle by = {-3, {2, 4}, {{1, 1}, {2, 2}}, {0}};
            int64_t shape[] = {2};
            Particle *all = (Particle *)memory;
            return push(NULL, 1, 1, 1, all, shape, NULL, &by, 0.25, -2, true, 0x3C00);
        }
    """)
    particles = tile.to_device(host)
    assert shared_library(tmp_path, "use.c", "push.c").use(ctypes.c_void_p(particles.address)) == 0
    assert particles.to_numpy()["pos"].tolist() == [[1.5, 2]] * 2
    assert particles.to_numpy()["charge"].tolist() == [6, 6]
    if shutil.which("c++"):
        run(tmp_path, "c++", "-x", "c++", "-fsyntax-only", *STRICT, "use.c")


@on_the_simulator
def test_the_users_names_stay_text(exported, tmp_path):
    def awkward(int, stream, größe, tile_words, *, note, size_t, INT32_MAX: tile.Constant[int]):
        tile.store(stream, 0, tile.load(int, 0, 4)["*/ #error"] + größe + tile_words + size_t)

    names = ["*/ #error", "class", "1st", "a b", "a_b", "_Bool", "padding_0", "{0}"]
    offsets = range(4, 36, 4)
    record = np.dtype({"names": names, "formats": ["i4"] * 8, "offsets": offsets, "itemsize": 44})
    records, out = np.zeros(4, record), tile.empty(4, np.int32)
    records["*/ #error"] = 10
    function = exported(tile.kernel(awkward), records, out, 1, 1, note="*/", size_t=1, INT32_MAX=3)
    assert call(function, (1,), tile.to_device(records), out, 1, 2, 3) == 0
    assert out.to_numpy().tolist() == [16] * 4


@on_the_simulator
def test_text_survives_the_compiler(cuda, tmp_path):
    text = '*/ /* ??/\n"\\ \0017 größe \\'
    source = f"/* {comment(text)} */\nconst char *text(void) {{ return {string_literal(text)}; }}\n"
    (tmp_path / "text.c").write_text(source)
    function = shared_library(tmp_path, "text.c").text
    function.restype = ctypes.c_char_p
    assert function().decode() == text


def test_what_cannot_be_exported_writes_nothing(tmp_path):
    @tile.kernel
    def first(arrays):
        tile.store(arrays[0], 0, 1.0)

    with pytest.raises(tile.TileUnsupportedFeatureError, match="'arrays' is a list"):
        first.export(tmp_path, [VECTOR])
    for name in ["../up", "a b", "int", "", "free", "exp", "tile_launch", "cuInit"]:
        with pytest.raises(ValueError, match="choose another"):
            increment.export(tmp_path, VECTOR, name=name)
    with pytest.raises(ValueError, match="not an architecture"):
        increment.export(tmp_path, VECTOR, arch="hopper")
    with pytest.raises(tile.TileError):
        copy_2d.export(tmp_path, VECTOR, VECTOR)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The files that the examples' own instructions make."""
    folder, matrices = tmp_path_factory.mktemp("gemm"), ["float16[:,:]"] * 3
    options = "--name", "gemm", "--arch", "sm_90"
    run_python("-m", "tile", "export", "examples/matmul.py:matmul", folder, *options, *matrices)
    run(folder, "cc", "-fPIC", "-c", "gemm.c")
    run(folder, "ar", "rcs", "libgemm.a", "gemm.o")
    return folder


def test_the_c_example(cuda, example, tmp_path):
    main = ROOT / "examples" / "export" / "main.c"
    library = shared_library(tmp_path, f"-I{example}", main, example / "gemm.o")
    for size in (b"40", b"33"):
        assert library.main(5, (ctypes.c_char_p * 5)(b"gemm", size, size, size, b"1")) == 0


@on_the_simulator
@pytest.mark.skipif(not shutil.which("rustc"), reason="needs Rust")
def test_the_rust_example(cuda, example, tmp_path):
    entry = '#[no_mangle] pub extern "C" fn run() -> i32 { main().err().unwrap_or(0) }'
    (tmp_path / "lib.rs").write_text((ROOT / "examples" / "export" / "main.rs").read_text() + entry)
    options = "--edition=2021", "--crate-type=cdylib", "-Dwarnings", "-L.", f"-L{example}"
    run(tmp_path, "rustc", *options, "lib.rs", "-o", "rust.so")
    assert ctypes.CDLL(str(tmp_path / "rust.so")).run() == 0 and cuda.launches[0][1] == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["tests.runtime.common:copy", "float17[:]"], "cannot read"), (["tile:missing"], "no kernel")],
)
def test_the_command_explains_its_errors(tmp_path, arguments, message):
    process = start_python("-m", "tile", "export", arguments[0], tmp_path, *arguments[1:])
    errors = process.communicate()[1]
    assert process.returncode == 1 and message in errors and "Traceback" not in errors
