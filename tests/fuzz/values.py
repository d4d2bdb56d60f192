"""Random statements that compute on tiles."""

from hypothesis import strategies as st

import tile
from tests.fuzz.statements import statement
from tests.fuzz.writer import MOST_ELEMENTS, Term, tuple_text
from tests.ops.harness import SCALES
from tests.ops.test_transcendentals import BOUNDS
from tile.dtypes import Kind, integer_dtype

_COMPARISONS = [f"{{0}} {sign} {{1}}" for sign in ("<", "<=", "==", "!=", ">", ">=")]
_NUMERIC = [
    *(f"{{0}} {sign} {{1}}" for sign in ("+", "-", "*", "/", "//", "%")),
    *("{0} * {1} + {0}", "tile.minimum({0}, {1})", "tile.maximum({0}, {1}, propagate_nan=True)"),
    *("tile.where({0} < {1}, {1}, 3)", "-{0}", "abs({0})", "tile.sign({0})", "{0} ** 2"),
    *("tile.clip({0}, 1, 9)", "{0} * 3 + 1", "{0} // 4", "{0} % 5", *_COMPARISONS),
]
_BITWISE = ["{0} & {1}", "{0} | {1}", "{0} ^ {1}", "~{0}"]
_INTEGER = ["{0} << {1}", "{0} >> {1}", "tile.cdiv({0}, {1})", "tile.popcount({0})"]
_FLOAT = ["tile.sqrt({0})", "tile.floor({0})", "tile.round({0})", "tile.isnan({0})"]
_FLOAT += ["tile.fma({0}, {1}, 1.5)", "tile.add({0}, {1}, rounding_mode='RZ')"]


@statement(weight=5)
def elementwise(w):
    x = w.term()
    forms = _NUMERIC + (_FLOAT if x.dtype.kind is Kind.FLOAT else _BITWISE + _INTEGER)
    form = w.pick(_BITWISE + _COMPARISONS if x.dtype is tile.bool_ else forms)
    others = [w.broadcasting_to(x.shape).to(x.dtype)] if "{1}" in form else []
    w.compute(form, x, *others)


@statement()
def select(w):
    x = w.term()
    condition, other = w.broadcasting_to(x.shape), w.broadcasting_to(x.shape)
    w.compute("tile.where({0}, {1}, {2})", condition, x, other.to(x.dtype))


@statement()
def convert(w):
    x = w.term()
    form = w.pick(["astype", "astype", "scale", "bitcast", "bytes"])
    if form == "astype" or x.dtype is tile.bool_:
        w.bind(x.to(w.dtype()))
    elif form == "scale":
        w.bind(Term(f"{x.to(tile.float32)} * scale", tile.float32, x.shape))
    else:
        without_nans = "tile.where({0} == {0}, {0}, 0)"
        bits = f"tile.bitcast({without_nans}, tile.{integer_dtype(x.dtype.bitwidth)})"
        is_packed = form == "bytes" and x.size * x.dtype.itemsize <= MOST_ELEMENTS
        w.compute(f"tile.pack_to_bytes({bits})" if is_packed else bits, x)


@statement()
def through_small_float(w):
    x, dtype = w.term(kinds=Kind.FLOAT), w.pick([tile.float4_e2m1fn, *SCALES])
    mode = w.pick(["RZ", "RP"]) if dtype is tile.float8_e8m0fnu else "RN"
    small = f"{{0}}.astype(tile.{dtype}, rounding_mode='{mode}')"
    forms = [f"{small}{view}.astype(tile.{w.dtype()})" for view in ("", ".reshape(-1)[::-1]")]
    w.compute(w.pick(forms + [f"tile.pack_to_bytes({small})"] * (x.size % 2 == 0)), x)


@statement(weight=2)
def dequantise(w):
    """Bits cut out of integers, made floats and scaled, which the compiler does in packed form."""
    x = w.tile(Kind.INTEGER, most=MOST_ELEMENTS // 8)
    if w.one_in(2):
        count = w.pick([2, 4, 8])
        shifts = f"tile.arange({count}, dtype=tile.{x.dtype}, step={w.pick([4, 2, 8, 1])})"
        both = f"tile.cat(({{0}} & 15, {{0}} >> 4), {w.axis(x)})"
        x = w.compute(w.pick([f"{{0}}[..., None] >> {shifts}", both]), x)
    for _ in range(w.pick([1, 2, 3, 4])):
        n, mask = w.pick([4, 1, 3, 7, 8, 12, 24, 28]), w.pick([15, 3, 127, 0x70, 1, 63, 8])
        forms = [f"{{0}} & {mask}", f"{{0}} >> {n}", f"{{0}} << {n}", f"{{0}} ^ {mask}"]
        forms += [f"{{0}} - {n}", f"{{0}} + {mask}", f"{{0}} % {n}", f"{{0}} // {n}"]
        forms += [f"{{0}}.astype(tile.{w.dtype(Kind.INTEGER)})"]
        w.unused.discard(x)
        x = w.compute(w.pick(forms), x)
    w.unused.discard(x)
    narrow = w.pick([tile.bfloat16, tile.float16])
    dtype = w.pick([narrow, tile.float32])
    point = w.broadcasting_to(x.shape).to(tile.uint8)
    zero = w.pick(["8", "0.5", "-250", f"({point} & {w.pick([15, 255])}).astype(tile.{dtype})"])
    scale = w.broadcasting_to(x.shape).to(narrow).to(dtype)
    w.bind(Term(f"(({x.to(dtype)} - {zero}) * {scale})", dtype, x.shape).to(narrow))


@statement()
def assembly(w):
    x = w.term().to(tile.int32)
    y = w.broadcasting_to(x.shape).to(tile.int32)
    text = ".reg .b32 t; xor.b32 t, $1, $2; add.s32 $0, t, $1;"
    call = f"'{text}', '=r,r,r', {x}, {y}, dtype=tile.int32, reference=lambda a, b: (a ^ b) + a"
    w.bind(Term(f"tile.inline_ptx({call})", tile.int32, x.shape))


@statement()
def create(w):
    size = w.shape(1)[0]
    w.compute(w.pick([
        f"tile.arange({size}) + {w.index()}",
        f"tile.arange({size}, dtype=tile.{w.dtype(Kind.NUMBER)}, start=n, step=3)",
        f"tile.full({w.shape()}, n, tile.{w.dtype()})",
        f"tile.astile(({w.index()}, 7, n), dtype=tile.{w.dtype()})",
        f"tile.random_uniform(n, tile.arange({size}) + tile.bid(0))",
        f"tile.random_normal(5, tile.arange({size}), n)",
    ]))  # fmt: skip


@statement(weight=3)
def view(w):
    x = w.tile()
    factor = w.pick(k for k in range(1, 65) if x.size % k == 0)
    axes = tuple(w.draw(st.permutations(range(len(x.shape)))))
    forms = ["{0}.T", f"{{0}}.permute({axes})", f"{{0}}.reshape(({factor}, -1))"]
    forms += [f"{{0}}.reshape((-1, {factor}))", "{0}.reshape((-1,))"]
    if len(x.shape) < 3 and x.size * 3 <= MOST_ELEMENTS:
        forms += [f"tile.broadcast_to({{0}}[..., None], {(*x.shape, w.pick([2, 3]))})"]
        forms += [f"tile.broadcast_to({{0}}, {(w.pick([2, 3]), *x.shape)})"]
    w.compute(w.pick(forms), x, is_small=x.is_small)


@statement()
def outer(w):
    x, y = (
        w.term(
            lambda term: len(term.shape) == 1 and term.size <= 64,
            (w.pick([4, 32, 24, 64]),),
            Kind.NUMBER,
        )
        for _ in "xy"
    )
    w.compute("{0}[:, None] - {1}[None, :]", x, y.to(x.dtype))


@statement(weight=2)
def pick_elements(w):
    x = w.tile()
    axis = w.axis(x)
    extent, before = x.shape[axis], ":, " * axis
    start = w.pick(range(extent))
    part = tuple(w.pick(k for k in range(1, n + 1) if n % k == 0) for n in x.shape)
    cell = tuple_text(f"({w.index()}) % {n // k}" for n, k in zip(x.shape, part, strict=True))
    forms = [
        f"{{0}}[{before}{start}::{w.pick([1, 2, -1, 3])}]",
        f"{{0}}[{before}{start}]",
        f"tile.flip({{0}}, {axis})",
        f"tile.roll({{0}}, {w.index()}, {axis})",
        f"{{0}}.extract({cell}, {part})",
    ]
    match w.pick(["one tile"] * 3 + ["insert", "cat", "take"]):
        case "insert":
            w.compute(f"{{0}}.insert({cell}, {{1}})", x, w.exactly(part).to(x.dtype))
        case "cat" if x.size * 2 <= MOST_ELEMENTS:
            shape = (*x.shape[:axis], w.pick([extent, 1, start + 1]), *x.shape[axis + 1 :])
            w.compute(f"tile.cat(({{0}}, {{1}}), {axis})", x, w.exactly(shape).to(x.dtype))
        case "take":
            indices = w.exactly(x.shape).to(tile.int32)
            w.compute(f"tile.take_along_axis({{0}}, {{1}} % {extent + 2} - 1, {axis})", x, indices)
        case _:
            w.compute(w.pick(forms), x, is_small=x.is_small)


@statement(weight=4)
def fold(w):
    x = w.tile()
    name = w.pick(["sum", "max", "sum", "min", "argmax", "argmin", "cumsum", "any", "all", "prod"])
    if name == "prod" and x.dtype.kind is Kind.FLOAT:
        x = x.to(tile.int32)
    elif "sum" in name and x.dtype.kind is Kind.FLOAT:
        x = x.small(x.dtype)
    if name == "cumsum":
        w.compute(f"{{0}}.cumsum({w.axis(x)}, reverse={w.one_in(2)})", x)
    else:
        w.compute(f"{{0}}.{name}({None if w.one_in(4) else w.axis(x)}, keepdims={w.one_in(2)})", x)


@statement()
def custom_fold(w):
    x = w.tile(Kind.INTEGER)
    axis, y = w.axis(x), w.exactly(x.shape).to(x.dtype)
    arguments = f"({x} | 1, {y}), {axis}, compose, (1, 0)"
    if w.one_in(2):
        w.bind(Term(f"tile.scan({arguments}, reverse={w.one_in(2)})[1]", x.dtype, x.shape))
    else:
        w.bind(Term(f"tile.reduce({arguments})[1]", x.dtype, x.shape[:axis] + x.shape[axis + 1 :]))


@statement()
def sort(w):
    x = w.term(
        lambda term: term.shape and term.size <= 512,
        w.pick([(8,), (4, 32), (12, 5), (100,), (2, 256)]),
    )
    axis = w.axis(x)
    options = f"{axis}, {w.one_in(2)}"
    k = min(x.shape[axis], w.pick([3, 1, 8, 20]))
    top = f"tile.topk({{0}}, {k}, {options})[{w.pick([0, 1])}]"
    w.compute(w.pick([f"tile.sort({{0}}, {options})", f"tile.argsort({{0}}, {options})", top]), x)


@statement()
def inexact(w):
    x = w.tile(Kind.FLOAT, most=1024)
    if w.one_in(3):
        axis = w.axis(x)
        terms = f"tile.minimum(tile.maximum({x.to(tile.float32)}, -50), 50)"
        total = Term(
            f"{terms}.sum({axis}, keepdims=True)",
            tile.float32,
            (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
        )
        w.store(total, tolerance=2 * x.shape[axis] ** 2 * 50 * 2.0**-23)
    else:
        name = w.pick(["exp", "exp2", "log", "log2", "rsqrt", "tanh", "erf", "log1p", "atan"])
        bound = {16: 1, 32: BOUNDS[name], 64: 4}[x.dtype.bitwidth]
        w.store(Term(f"tile.{name}({x})", x.dtype, x.shape), ulps=bound)
