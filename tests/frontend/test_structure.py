"""The IR of plain code is plain, since the scheduler has to read it."""

import tile
from tests.frontend.support import define, ir_of, ops_of
from tile.frontend import Placeholder, translate
from tile.ir.types import ArrayType, TileType
from tile.ops.control import For, If, Repeat
from tile.ops.matmul import Mma
from tile.ops.memory import Gather, Load, Store
from tile.ops.views import Permute


def test_a_matmul_loop_carries_only_its_accumulator():
    function = ir_of("""
        acc, k, x = tile.zeros((16, 16), tile.float32), 0, 0
        for k in range(n):
            x = tile.load(m, (0, k), (16, 16))
            acc = tile.mma(x, x, acc)
        tile.store(m, (0, 0), acc.astype(m.dtype))
    """)
    (loop,) = ops_of(function, For)
    assert [value.name for value in loop.carried] == ["acc"]
    assert isinstance(loop.updated[0].op, Mma)
    assert not ops_of(function, If)


def test_an_early_return_moves_the_rest_into_the_other_arm():
    function = ir_of("""
        if n < 0:
            return
        if n > 9:
            return
        tile.store(a, 0, 1.0)
    """)
    outer, inner = ops_of(function, If)
    assert not outer.results and not inner.results
    assert inner in outer.otherwise.ops
    assert ops_of(function, Store)[0] in inner.otherwise.ops


def test_continue_keeps_a_for_loop_and_needs_no_flag():
    function = ir_of("""
        for i in range(n):
            if i == 3:
                continue
            tile.store(a, i, 1.0)
    """)
    (loop,), (branch,) = ops_of(function, For), ops_of(function, If)
    assert not loop.initial and not branch.results


def test_a_break_that_is_never_compiled_keeps_a_for_loop():
    function = ir_of("""
        for i in range(n):
            if a.ndim == 2:
                break
            tile.store(a, i, 1.0)
    """)
    assert ops_of(function, For) and not ops_of(function, Repeat)


def test_order_is_a_permute_around_the_access():
    function = ir_of("tile.store(m, (0, 0), tile.load(m, (1, 2), (4, 8), order='F'))")
    (load,), (permute,) = ops_of(function, Load), ops_of(function, Permute)
    assert (load.shape, permute.result.shape) == ((8, 4), (4, 8))
    assert [int(offset.op.array) for offset in load.offsets] == [16, 4]


def test_gather_indices_are_int32_where_they_fit():
    function = ir_of("""
        for dtype in tile.static_iter((np.int8, np.uint16, np.int32, np.uint32, np.int64)):
            tile.store(a, 0, tile.gather(a, tile.arange(4, dtype=dtype)))
    """)
    dtypes = [gather.indices[0].dtype for gather in ops_of(function, Gather)]
    assert dtypes == [tile.int32] * 3 + [tile.int64] * 2


def test_every_op_has_its_place_and_its_callers():
    function = ir_of(
        "tile.store(a, 0, helper(a))",
        "def helper(array):\n    return tile.load(array, 0, 4)",
    )
    assert all(op.loc for op in function.body.walk())
    places = ops_of(function, Load)[0].loc.chain()
    assert [(place.function, place.line) for place in places] == [("helper", 4), ("kernel", 2)]


def test_placeholders_become_parameters_in_order():
    names = define(
        "@dataclasses.dataclass(frozen=True)\n"
        "class Pair:\n    first: object\n    second: object\n"
        "def kernel(size, group):\n"
        "    out, pair = group\n"
        "    tile.store(out, pair.first, tile.full(size * pair.second, 1, out.dtype))\n"
    )
    out, index = Placeholder(ArrayType(tile.int8, 1)), Placeholder(TileType(tile.int64))
    function = translate(names["kernel"], [4, (out, names["Pair"](index, 2))])
    assert [value.type for value in function.parameters] == [out.type, index.type]
    assert ops_of(function, Store)[0].tile.shape == (8,)
