"""`tile.kernels.matmul`."""

import inspect

import ml_dtypes
import numpy as np
import pytest

import tile
from tests.interop.test_dlpack import OnlyDLPack
from tests.kernels.support import assert_near, normal, wide
from tile.kernels import matmul, multiplying
from tile.kernels.matmul_costs import Problem
from tile.kernels.matmul_plans import FINE_TILES, KINDS, Card, Plan, Tiles, choose_plan
from tile.runtime.drivers import current_driver

TOLERANCE = 1e-3  # one rounding to float16


def exact(a, b):
    return np.asarray(np.matmul(*wide(a, b)))


def small_integers(shape, dtype):
    return (
        np.random.default_rng(shape)
        .integers(0 if dtype is np.uint8 else -3, 4, shape)
        .astype(dtype)
    )


def scale_and_shift(acc, factor, first, second):
    return acc * factor + first + second


@pytest.fixture
def plan(monkeypatch):
    """Forces what only large products would choose."""

    def force(tiles=(64, 64, 64), parts=1, copies=False, **options):
        chosen = Plan(Tiles(*tiles), parts=parts, **options)
        monkeypatch.setattr(multiplying, "choose_plan", lambda *_: chosen)
        monkeypatch.setattr(multiplying, "_plan", inspect.unwrap(multiplying._plan))
        if copies:
            monkeypatch.setattr(multiplying, "COPY_REUSE", 0)
            monkeypatch.setattr(multiplying, "COPY_PRODUCTS", 0)

    return force


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((70, 96), (96, 40)),
        ((5, 0), (0, 8)),
        ((0, 8), (8, 8)),
        ((33,), (33,)),
        ((24,), (2, 24, 8)),
        ((3, 9, 24), (24,)),
        ((2, 1, 9, 24), (3, 24, 16)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(device, a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape, seed=1)
    result = matmul(a, b)
    assert (type(result), result.dtype) == (np.ndarray, np.float16)
    assert_near(result, exact(a, b), TOLERANCE)


@pytest.mark.parametrize("b_shape", [(100,), (100, 3), (2, 100, 5), (100, 67)], ids=str)
def test_narrow_and_wide_operands_are_copied(device, plan, b_shape):
    plan(copies=True)
    a, b = normal(70, 100), normal(*b_shape, seed=1)
    assert_near(matmul(a, b), exact(a, b), TOLERANCE)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "compute_dtype", "result_dtype"),
    [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, None, ml_dtypes.bfloat16),
        (np.float32, np.float32, None, np.float32),
        (np.float32, np.float32, tile.tfloat32, np.float32),
        (np.float64, np.float64, None, np.float64),
        (np.int8, np.uint8, None, np.int32),
        (np.float16, np.int8, np.float16, np.float16),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, None, ml_dtypes.bfloat16),
    ],
    ids=["bf16", "f32", "tf32", "f64", "int8", "converted", "fp8"],
)
def test_dtypes(device, a_dtype, b_dtype, compute_dtype, result_dtype):
    a, b = small_integers((40, 48), a_dtype), small_integers((24, 48), b_dtype).T
    result = matmul(a, b, compute_dtype=compute_dtype)
    assert result.dtype == result_dtype
    np.testing.assert_array_equal(result.astype(np.float64), exact(a, b))


@pytest.mark.parametrize("parts", [1, 3])
def test_the_epilogue_runs_once_on_whole_sums(device, plan, parts):
    plan(parts=parts)
    a, b = normal(2, 70, 200), normal(200, 72)
    extras = 0.5, normal(72), normal(2, 70, 1, dtype=np.float32)
    result = matmul(a, b, out_dtype=np.float32, epilogue=scale_and_shift, epilogue_args=extras)
    assert_near(result, scale_and_shift(exact(a, b), *extras), 1e-5)


def test_epilogue_arrays_match_a_vector_result(device):
    a, x = normal(40, 24), normal(24)
    extras = np.array(2, np.float32), normal(40), np.float32(3)
    result = matmul(a, x, epilogue=scale_and_shift, epilogue_args=extras)
    assert_near(result, scale_and_shift(exact(a, x), *extras), TOLERANCE)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_awkward_operands_are_copied(device, plan, dtype):
    plan((64, 64, 128 // np.dtype(dtype).itemsize), copies=True)
    a, b = small_integers((2, 65, 135), dtype)[:, ::-1, 1::2], small_integers((67, 33), dtype)
    np.testing.assert_array_equal(matmul(a, b), exact(a, b))


def test_out_may_be_an_operand_or_an_epilogue_array(device, plan):
    plan()
    a, b = normal(128, 128), normal(128, 128, seed=1)
    expected = exact(a, b)
    assert matmul(a, b, a) is a
    assert_near(a, expected, TOLERANCE)

    c = normal(128, 128, seed=2)
    expected = exact(b, b) + c + c.T
    matmul(b, b, c, epilogue=scale_and_shift, epilogue_args=(1, c, c.T))
    assert_near(c, expected, TOLERANCE)


def test_device_arrays_give_device_arrays(device, plan):
    plan(parts=2)
    a, b = normal(8, 256), normal(256, 8)
    result = matmul(tile.to_device(a), tile.to_device(b))
    assert_near(result.to_numpy(), exact(a, b), TOLERANCE)


def planned(m, n, k, card, straddles=0):
    problem = Problem(1, m, n, 2 * k, 2, 2, True, True, straddles, straddles, 0)
    plan = choose_plan(problem, tile.bfloat16, card, True, False)
    tiles = -(-m // plan.tiles.rows) * -(-n // plan.tiles.columns)
    return plan, tiles * plan.cluster * plan.parts


@pytest.mark.parametrize("processors", [78, 114, 132])
@pytest.mark.parametrize(
    "shape", [(1090, 1536, 7168), (537, 7168, 2048), (256, 256, 65536)], ids=str
)
def test_plans_fill_the_last_wave_of_their_own_card(shape, processors):
    _, blocks = planned(*shape, Card(True, processors))
    assert blocks >= 0.8 * -(-blocks // processors) * processors


def test_plans_use_only_what_the_card_has():
    hopper, small = Card(True), Card(False, 84, 99 << 10)
    assert planned(8, 1024, 4096, hopper)[0].cluster > 1
    assert planned(8, 8192, 8192, hopper)[0].tiles.is_swapped
    assert planned(4096, 4096, 4104, hopper, straddles=7 / 8)[0].neighbours != (1, 1)
    for shape in (8, 1024, 4096), (8, 8192, 8192), (4096, 4096, 4096):
        plan, _ = planned(*shape, small)
        assert plan == Plan(
            Tiles(plan.tiles.rows, plan.tiles.columns, plan.tiles.depth), parts=plan.parts
        )
        assert (
            2 * 2 * (plan.tiles.rows + plan.tiles.columns) * plan.tiles.depth <= small.shared_bytes
        )


def add_often(acc, rows, times):
    for _ in range(times):
        acc = acc + rows
    return acc


@pytest.mark.devices("sim", "cuda", arch="sm_90")
@pytest.mark.parametrize(
    "options",
    [
        {"tiles": (8, 64, 64, True), "cluster": 3},
        {"tiles": (80, 64, 64, True), "neighbours": (2, 2)},
    ],
    ids=["cluster", "neighbours"],
)
def test_clusters_take_any_epilogue(device, plan, options):
    plan(**options)
    a, b = small_integers((13, 200), np.float16), small_integers((200, 136), np.float16)
    rows, out = small_integers((13, 1), np.float32), small_integers((13, 136), np.float32)
    result = matmul(a, b, epilogue=add_often, epilogue_args=(rows, 3))
    np.testing.assert_array_equal(result, exact(a, b) + 3 * rows)
    expected = exact(a, b) + out
    np.testing.assert_array_equal(
        matmul(a, b, out, epilogue=tile.add, epilogue_args=(out,)), expected
    )


@pytest.mark.devices("sim", "cuda")
def test_a_device_array_knows_its_card(device):
    card = tile.locate(tile.empty(4, np.float16))[0].card
    own = current_driver().cards()[0]
    assert card._replace(arch=own.arch, shared_bytes=own.shared_bytes) == own
    assert card.arch == device.arch
    assert min(card[2:]) > 0
    assert tile.locate(A)[0].card is None


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "columns", "depth_bytes"), FINE_TILES)
def test_every_fine_tile(device, plan, rows, columns, depth_bytes):
    a, b = small_integers((600, 1000), np.float16), small_integers((520, 1000), np.float16).T
    tiles, cluster = (
        (rows, columns, depth_bytes // 2, rows % 64 > 0),
        (rows + columns) // 16 % 7 + 2,
    )
    for options in {}, {"neighbours": (2, 2)}, {"cluster": cluster if rows < 256 else 1}:
        plan(tiles, **options)
        np.testing.assert_array_equal(matmul(a, b, out_dtype=np.float32), exact(a, b))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [tile.float16, tile.float32, tile.float64, tile.int8], ids=str)
def test_every_tile_in_the_tables(device, plan, dtype):
    a, b = small_integers((300, 400), dtype.numpy), small_integers((304, 400), dtype.numpy).T
    for rows, columns, depth_bytes in KINDS[dtype][0]:
        plan((rows, columns, depth_bytes // dtype.itemsize))
        np.testing.assert_array_equal(matmul(a, b), exact(a, b))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1023, 1025, 1021), (16, 2048, 4096), (40, 72, 50000)], ids=str)
def test_large_products(device, shape):
    m, n, k = shape
    a, b = normal(m, k), normal(k, n, seed=1)
    assert_near(matmul(a, b), exact(a, b), TOLERANCE)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1023, 1025, 1021), (40, 72, 50000)], ids=["copied", "split"])
def test_scratch_in_a_graph_is_not_lent_out_again(shape):
    cupy = pytest.importorskip("cupy")
    m, n, k = shape
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b, out = (cupy.asarray(np.ones(each, np.float16)) for each in ((m, k), (k, n), (m, n)))
        matmul(a, b, out)
        stream.begin_capture()
        matmul(a, b, out)
        graph = stream.end_capture()
        bystanders = [cupy.asarray(np.full(1 << size, 7, np.uint8)) for size in range(10, 22)]
        a.set(np.full((m, k), 0.5, np.float16))
        graph.launch(stream)
        assert (out.get() == np.float16(k / 2)).all()
        assert all((each.get() == 7).all() for each in bystanders)


A, B = np.zeros((4, 8), np.float16), np.zeros((8, 2), np.float16)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A, A), {}, ValueError, "the inner sizes 8 and 4 differ"),
        ((A, A[0, 0, ...]), {}, ValueError, "one is a scalar"),
        ((np.stack([A] * 2), np.stack([B] * 3)), {}, ValueError, "batch axes do not broadcast"),
        ((A, [1.0] * 8), {}, TypeError, "b must be an array, not a list"),
        ((A, B.astype(np.float32)), {}, TypeError, "float16 by float32; give compute_dtype"),
        ((A.astype(int), B.astype(int)), {}, TypeError, "cannot multiply int64"),
        ((A, B, A), {}, ValueError, r"out has shape \(4, 8\), but the result has shape \(4, 2\)"),
        ((A, B, A[:, :2]), {"out_dtype": np.float32}, TypeError, "but out_dtype is float32"),
        ((A, B), {"epilogue_args": (A,)}, TypeError, "without an epilogue"),
        ((A, B), {"epilogue": tile.add, "epilogue_args": A}, TypeError, "must be a tuple"),
        ((A, B), {"epilogue": tile.add, "epilogue_args": (A,)}, ValueError, "does not broadcast"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        matmul(*arguments, **options)


def test_vectors_that_cannot_be_indexed():
    a, b, out = normal(8, 16), normal(16), np.zeros(8, np.float16)
    matmul(OnlyDLPack(a), OnlyDLPack(b), OnlyDLPack(out))
    assert_near(out, exact(a, b), TOLERANCE)


def test_a_dot_product_takes_an_epilogue():
    ones = np.ones(16, np.float32)
    assert matmul(ones, ones, epilogue=scale_and_shift, epilogue_args=(2, ones[0, ...], 3)) == 36


@pytest.mark.devices(arch="sm_90")
def test_integer_sums_beyond_int32(device, plan):
    plan((16, 64, 512))
    a, b = np.full((1, 34_000), 255, np.uint8), np.full((34_000, 1), 255, np.uint8)
    assert matmul(a, b) == 2**31 - 1
    assert matmul(a, b, out_dtype=np.int64) == 255 * 255 * 34_000


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("parts", [1, 3])
def test_an_integer_sum_that_leaves_int32_and_comes_back(device, plan, parts):
    plan((16, 64, 512), parts)
    a, b = np.full((1, 400_000), 127, np.int8), np.full((400_000, 1), 127, np.int8)
    b[200_001:] = -127
    assert matmul(a, b) == 2 * 127 * 127
