"""What a kernel may not do, and the class of error that it gets."""

import pickle

import numpy as np
import pytest

import tile
from tests.frontend.support import define, ir_of
from tile.errors import UnsupportedCallError
from tile.frontend import Placeholder, translate
from tile.ir.types import ArrayType

OUTSIDE = """
frozen = dataclasses.dataclass(frozen=True)
TABLE, LOOKUP, BIG, ARRAY = [1], {"a": 1}, 2**64, np.arange(4)
from types import SimpleNamespace
SPACE = SimpleNamespace(x=1)
from collections import namedtuple
XY, YX = namedtuple("XY", "x y"), namedtuple("YX", "y x")
class Color(enum.Enum):
    RED, BLUE = 1, 2
@frozen
class Point:
    x: int
class Plain(Point):
    pass
@frozen
class Factory:
    x: tuple = dataclasses.field(default_factory=tuple)
@frozen
class Hidden:
    x: int = dataclasses.field(default=0, init=False)
@frozen
class OwnInit:
    x: int
    def __init__(self): pass
@frozen
class OwnNew:
    def __new__(cls): pass
@tile.kernel
def other(): pass
@tile.function(host=True, tile=False)
def host_only(): pass
def keywords(**entries): return entries
def clear_if(n, items):
    if n: items[0] = 0
def wrapped(f): return lambda x: f(x) + 1
def set_first(x): x[0] = 1
def sometimes(n):
    if n: return 1
def generator(): yield
def forever(n): return forever(n)
@contextlib.contextmanager
def manager(): yield
@contextlib.contextmanager
def twice():
    yield
    yield
@contextlib.contextmanager
def in_branch():
    if True:
        yield
@contextlib.contextmanager
def returning():
    yield
    return
x4 = lambda dtype=tile.int32: tile.arange(4, dtype=dtype)
"""

REFUSALS = {
    tile.TileSyntaxError: r"""
        if False: del n
        print(x); x = 1
        tile.reduce(x4(), 0, lambda x, y: tile.load(ints, x, ()) if x > y else y, 0)
        undefined
        (x := 1)
        try: pass\nfinally: pass
        del n
        import math
        global TABLE
        class C: pass
        match n:\n    case 1: pass
        async def f(): pass
        @manager\ndef f(): pass
        def f():\n    nonlocal n
        raise
        raise tile.static_exception(ValueError()) from None
        tile.static_exception(ValueError())
        x = tile.static_iter((1,))
        f = tile.static_eval; f(1)
        tile.static_eval(expr=1)
        tile.static_assert(True, message="")
        tile.static_eval((x := 1))
        print(f"{n:{n}}")
        print(f"{n:,}")
        generator()
        with twice(): pass
        with in_branch(): pass
        with returning(): pass
    """,
    tile.TileTypeError: r"""
        tile.bid(3)
        tile.num_blocks(-1)
        tile.bid(n)
        tile.load(a, tile.uint32(0), 4)
        tile.load(a, True, 4)
        tile.load(a, tile.zeros(1, tile.int32), 4)
        tile.load(a, 0, 0)
        tile.load(a, 0, 4, offset=0)
        tile.load(a, shape=4)
        tile.load(m, (0, 0), (4, 4), order=(0, 0))
        tile.load(m, (0, 0), (4, 4), order=(0, 2))
        tile.load(m, (0, 0), (4, 4), order="K")
        tile.load(a, 0, 4, check_bounds=n > 0)
        tile.load(a, 0, 4, allow_tma=1)
        tile.load(a, 0, 4, latency=n)
        tile.load(a, 0, 4, padding_mode="ZERO", padding_value=1)
        tile.load(a, 0, 4, padding_value=x4())
        tile.load(ints, 0, 4, padding_mode="NAN")
        tile.load(a, 0, 4, memory_order="RELEASE", memory_scope="DEVICE")
        tile.load(a, 0, 4, memory_order="ACQUIRE")
        tile.load(a, 0, 4, memory_scope="DEVICE")
        tile.load(a, 0, 4, memory_order="ACQUIRE", memory_scope="CLUSTER")
        tile.store(a, 0, 1.0, memory_order="ACQUIRE", memory_scope="DEVICE")
        tile.store(ints, 0, 1.0)
        tile.store(m, (0, 0), x4())
        tile.num_tiles(m, 2, (4, 4))
        tile.gather(ints, 0, padding_value=0.0)
        tile.gather(a, x4() > 0)
        tile.gather(a, x4(tile.float32))
        tile.gather(m, x4())
        tile.gather(a, 0, mask=x4() > 0)
        tile.gather(a, 0, padding_value=x4())
        tile.atomic_and(a, 0, 1.0)
        tile.atomic_or(ints, 0, tile.int8(1))
        tile.atomic_xor(m, (0, 0), 1.0)
        tile.atomic_add(a, 0, 1.0, memory_order="WEAK")
        tile.atomic_add(a, 0, 1.0, memory_scope="NONE")
        tile.load_advanced_indexing(a, (x4(),))
        tile.load_advanced_indexing(m, (x4(), x4()))
        tile.load_advanced_indexing(m, (tile.Slice(0, 4), tile.Slice(0, 4)))
        tile.load_advanced_indexing(m, (x4(), tile.Slice(0, n)))
        tile.load_advanced_indexing(m, (x4(), tile.Slice(0, 0)))
        tile.load_advanced_indexing(m, (x4(), tile.Slice(0.5, 4)))
        tile.store_advanced_indexing(m, (x4(), tile.Slice(0, 4)), x4())
        a.slice(0, -1, 2)
        a.slice(0, 3, 2)
        a.slice(n, 0, 2)
        a.slice(0, tile.uint32(0), 2)
        m.tiled_view(4)
        a.tiled_view(4, traversal_steps=0)
        a.tiled_view(4).store(0, tile.zeros(8, tile.float32))
        a.nbytes
        a.value
        a.tiled_view(4)._array
        arrays[0.5]
        tile.printf("%s", n)
        tile.printf("%d", 1.0)
        tile.printf("%f", n)
        tile.printf("%d")
        tile.printf("", n)
        tile.printf(n)
        print(f"{n:f}")
        print(f"{'a':d}")
        print(n, sep=1)
        tile.assert_(n)
        tile.assert_(n > 0, n)
        tile.assume_divisible_by(6, 4)
        tile.assume_divisible_by(n, 0)
        tile.assume_divisible_by(x4(), 4)
        tile.static_assert(1)
        for i in range(0, 4, 0): pass
        for i in range(tile.uint64(4)): pass
        for i in range(n): pass\nprint(i)
        s = None\nfor i in range(n): s = i\nprint(s)
        while n: x = 1; n -= 1\nprint(x)
        print("a" if n else "b")
        tile.zeros(4, tile.int8 if n else tile.int16)
        x = (1, 2) if n else (1, 2, 3)
        x = a if n else ints
        (1, 2)[2]
        x = (1, 2); x[0] = 1
        x = tuple(i for i in tile.static_iter((1,)) if n)
        n is n
        1 in n
        ~True
        n()
        keywords(a=1)["b"]
        keywords(a=1, **keywords(a=2))
        sometimes(n)
        other()
        Color(n)
        Color.RED < Color.BLUE
        Point(1) < Point(2)
        Point(1).y
        Point()
        dataclasses.replace(Point(1), y=2)
        Plain(1)
        Factory()
        Hidden()
        OwnInit()
        OwnNew()
        math.comb(n, 4)
        x4().sum(dim=0)
        x4().cumsum(keepdims=True)
        tile.load(records, 0, 4).reshape(size=4)
        a.rebound(a)
        (XY(1, 2) if n else YX(1, 2)).x
        while True:\n    x = manager()\n    if n: break\nwith x: pass
        with n: pass
        x = manager()\nwith x: pass\nwith x: pass
        Point(1).x = 2
        for i in tile.static_iter(3): pass
        for each in tile.static_iter(arrays): pass
        for each in a: pass
        np.float32("a")
        x = x4() if n else x4(tile.float32)
        x = x4() if n else x4().sum()
        x = x4() if n else x4()[:2]
        x = -1 if n else x4(tile.uint64)
        x = x4()\nfor i in range(n): x = x * 0.5
        x = []\nfor i in range(n): x.append(i)
        x = []\nfor i in range(129): x.append(i)
        x = [1]\nif n: x.append(2)\nlen(x)
        x = [1]; y = x if n else [2]; y[0] = 3; x[0]
        x = [1]; y = [2]\nfor i in range(n): y[0] = 0; x[0] += y[0]; y = x
        x = [1]; clear_if(n, x); x[0]
        x = [1]\ndef f():\n    for i in range(n): print(x[0]); x[0] = i\nf()
        k = 0\nfor i in range(n): print(x4(tile.uint8) + k); k += 1
        def f(t):\n    for i in range(n): t[i] += t[i - 1]\nf(x4())
        x = [1, 2]\nfor each in x: x.append(1)
        f = abs\nfor i in range(n): f = wrapped(f)
        TABLE.append(1)
        TABLE[0] = 1
        LOOKUP["b"]
        ARRAY[0] = 1
        ARRAY[4]
        tile.store(ints, 0, np.array([2**40, 1])[n])
        tile.store(ints, 0, ARRAY[n] + x4(tile.int64)[n] * tile.load(a, 0, ()).astype(tile.int64))
        x4()[[0, 4]]
        x4()[x4() > n]
        x4()[n:]
        x4()[0.5]
        x = x4(); x[0] = 0.5
        x = x4(); x[:2] = x4()
        x = x4(); x[x > 0] = x4()
        set_first(x4())
        for x in [x4()]: x[0] = 1
        ("a", "b")[n]
        (x4(), x4(tile.float32))[n]
        [each for each in range(n)]
        n * 1j < 1
        tile.store(a, 0, 1j)
        np.ptp(x4())
        isinstance(a, np.ndarray)
        SPACE.x = 1
        SPACE.y
    """,
    tile.TileValueError: r"""
        x, y = 1, 2, 3
        x, y, *z = [1]
        list(zip((1,), (), strict=True))
        max([])
        tile.load(a, 0, 4, latency=11)
        tile.scatter(a, 0, 1.0, latency=0)
        tile.store(ints, 0, 2**31)
        BIG
        Color(3)
        math.sqrt(-1.0)
        int(math.inf)
    """,
    UnsupportedCallError: r"""
        open('file')
        np.random.rand()
        host_only()
    """,
    tile.TileStaticAssertionError: r"""
        tile.static_assert(a.ndim == 2)
        tile.ensure_constant(n)
        tile.ensure_constant((1, n))
    """,
    tile.TileStaticEvalError: r"""
        for i in tile.static_iter([other]): pass
        for i in tile.static_iter(range(1001)): pass
    """,
    tile.StaticException: r"""
        tile.static_eval(1 // 0)
        tile.static_eval(tile.ones(4, tile.int32))
        tile.static_eval(1 if n else 2)
        tile.static_eval(n in {1, 2})
        if n: raise tile.static_exception(ValueError("no"))
    """,
    tile.TileRecursionError: "forever(n)",
    tile.TileUnsupportedFeatureError: r"""
        [i for i in range(1001)]
        np.zeros(2**20)
        tile.multicast_store(a, 0, 1.0)
        a.foreign_pointer
        tile.Array.from_foreign(n, (1,), (1,))
    """,
}


@pytest.mark.parametrize("error", REFUSALS, ids=lambda error: error.__qualname__)
def test_refusals(error):
    bodies = [line.strip().replace(r"\n", "\n") for line in REFUSALS[error].strip().splitlines()]
    assert {body: got for body in bodies if (got := outcome(body)) is not error} == {}


def outcome(body):
    try:
        ir_of(body, OUTSIDE)
    except tile.TileError as error:
        return type(error) if error.loc else "an error with no place"
    return "no error"


def test_only_syntax_is_checked_in_code_that_is_not_reached():
    function = ir_of("if False:\n    tile.no_such_name(undefined + a)\nreturn\nundefined")
    assert function.body.ops == []


def test_static_failures_carry_their_messages():
    with pytest.raises(tile.TileStaticAssertionError, match=r"^Static assertion failed: rank 1\n"):
        ir_of("tile.static_assert(a.ndim == 2, f'rank {a.ndim}')")
    with pytest.raises(tile.StaticException, match=r"KeyError.*float16"):
        ir_of("raise tile.static_exception(KeyError(m.dtype.name))")


def test_a_kernel_takes_no_variadic_parameters():
    with pytest.raises(tile.TileSyntaxError, match=r"`\*` or `\*\*`"):
        translate(define("def kernel(*args): pass")["kernel"], [])


def test_padding_that_a_float8_cannot_hold():
    kernel = define("def kernel(a): tile.load(a, 0, 4, padding_mode='NEG_INF')")["kernel"]
    translate(kernel, [Placeholder(ArrayType(tile.float8_e5m2, 1))])
    with pytest.raises(tile.TileTypeError, match="float8_e4m3fn cannot hold the padding -inf"):
        translate(kernel, [Placeholder(ArrayType(tile.float8_e4m3fn, 1))])


def test_a_long_axis_needs_int64_indices():
    source = "def kernel(a, dtype): tile.gather(a, (7, tile.arange(4, dtype=dtype)))"
    kernel, wide = define(source)["kernel"], ArrayType(tile.int8, 2, tile.int64)
    translate(kernel, [Placeholder(wide, long_axes=frozenset([0])), tile.int32])
    translate(kernel, [Placeholder(wide, long_axes=frozenset([1])), tile.int64])
    with pytest.raises(tile.TileTypeError, match="too long for int32 indices"):
        translate(kernel, [Placeholder(wide, long_axes=frozenset([1])), tile.int32])


def test_operations_and_kernel_functions_refuse_the_host():
    for call in (
        lambda: tile.bid(0),
        lambda: tile.load(np.ones(4), 0, 4),
        tile.function(lambda: 1),
    ):
        with pytest.raises(RuntimeError, match="only inside a kernel"):
            call()
    assert tile.function(host=True)(lambda x: x + 1)(1) == 2
    assert tile.static_iter("ab") == tile.static_exception("ab") == "ab"


def test_names_of_other_hardware_can_be_imported_but_not_used():
    from tile.compilation import export_kernel

    assert not hasattr(tile.compilation, "torch")
    for use in (export_kernel, tile.foreign_pointer_dtype, lambda: tile.MulticastArray.shape):
        with pytest.raises(tile.TileUnsupportedFeatureError, match="is not supported"):
            use()


def test_exceptions_have_cutile_names_and_pickle():
    assert tile.TileTypeError.__name__ == "TypeCheckingError"
    assert tile.TileSyntaxError.__name__ == "UnsupportedSyntaxError"
    assert issubclass(tile.StaticException, tile.TileStaticEvalError)
    assert issubclass(tile.TileCompilerTimeoutError, tile.TileInternalError)
    assert not issubclass(tile.TileTypeError, TypeError)
    with pytest.raises(tile.TileTypeError) as caught:
        ir_of("a[0]")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
