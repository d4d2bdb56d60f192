"""Random well-typed kernels. Each function here writes one kind of statement.

No two blocks touch the same element, except with atomics that commute. Sums and products of
floats get small whole numbers, and other inexact results go straight to an array with a bound.
So every other value must come out the same, to the bit.
"""

from hypothesis import strategies as st

import tile
from tests.fuzz.writer import MOST_ELEMENTS, Term, Writer, tuple_text
from tests.ops.harness import FLOAT8S
from tests.ops.test_transcendentals import BOUNDS
from tile.dtypes import Kind, integer_dtype

STATEMENTS = []


def statement(weight=1):
    def register(function):
        STATEMENTS.extend([function] * weight)
        return function

    return register


@st.composite
def _statement(draw, w):
    """A strategy of its own, so that shrinking can delete it whole."""
    draw(st.sampled_from(STATEMENTS))(w)


def statements(w, most):
    for _ in range(w.pick(range(1, most + 1))):
        w.draw(_statement(w))


@st.composite
def cases(draw, has_float8):
    w = Writer(draw, has_float8)
    statements(w, 12)
    return w.case()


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
        lambda term: term.shape and term.size <= 512, w.pick([(8,), (4, 32), (12, 5), (100,)])
    )
    axis = w.axis(x)
    options = f"{axis}, {w.one_in(2)}"
    top = f"tile.topk({{0}}, {min(x.shape[axis], 3)}, {options})[0]"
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


def _product_types(w):
    dtypes = [tile.float16, tile.bfloat16] * 3 + [
        tile.float32,
        tile.tfloat32,
        tile.int8,
        tile.float64,
    ]
    dtype = w.pick(dtypes + FLOAT8S * w.has_float8)
    return dtype, {tile.int8: tile.int32, tile.float64: tile.float64}.get(dtype, tile.float32)


@statement()
def product(w):
    """One mma, whose operands may have been computed."""
    dtype, total = _product_types(w)
    x = w.term(
        lambda term: len(term.shape) == 2 and max(term.shape) <= 128,
        (w.pick([16, 64, 5, 128]), w.pick([16, 32, 64, 24])),
    )
    (m, k), n = x.shape, w.pick([8, 16, 64, 1, 24])
    y = w.exactly((k, n))
    start = (
        f"{w.exactly((m, n)).small(total)} + 0"
        if w.one_in(3)
        else f"tile.zeros({m, n}, tile.{total})"
    )
    w.bind(Term(f"tile.mma({x.small(dtype)}, {y.small(dtype)}, {start})", total, (m, n)))


@statement(weight=2)
def product_loop(w):
    """A loop of products on the sizes that tensor cores and pipelines are used for."""
    dtype, total = _product_types(w)
    is_narrow = dtype.bitwidth <= 16
    m, n = (
        w.pick([64, 128, 32, 96][: 4 if is_narrow else 1]),
        w.pick([32, 64, 16, 24, 128][: 5 if is_narrow else 4]),
    )
    k, trips = w.pick([32, 16, 64][: 3 if is_narrow else 2]), w.pick([2, 1, 3, 5])
    held = tile.float32 if dtype is tile.tfloat32 else dtype
    depth, step = w.ragged(k * trips), f"k{next(w.numbers)}"

    def operand(extents, index, shape):
        form = w.pick(["plain", "plain", "order", "transposed", "computed"])
        array = w.array(
            held, extents[::-1] if form in ("order", "transposed") else extents, is_small=True
        )
        if form == "transposed":
            text = f"tile.load({array}, {tuple_text(index[::-1])}, {shape[::-1]}).T"
        else:
            text = (
                f"tile.load({array}, {tuple_text(index)}, {shape}, order='{'CF'[form == 'order']}')"
            )
        if form == "computed":
            text = f"({text}.astype(tile.float32) + 1).astype(tile.{held})"
        return Term(text, held).to(dtype)

    x = operand((w.ragged(m * w.blocks), depth), ("tile.bid(0)", step), (m, k))
    y = operand((depth, w.ragged(n)), (step, 0), (k, n))
    acc = w.bind(Term(f"tile.zeros({m, n}, tile.{total})", total, (m, n)))
    w.variables.remove(acc)
    with w.block(f"for {step} in range({w.pick([trips, f'n + {trips - w.n}', 'n'])}):"):
        w.line(f"{acc} = tile.mma({x}, {y}, {acc})")
        if w.one_in(4):
            w.counters.append(step)
            w.pick([elementwise, fold, read_back, scratch_access])(w)
            w.counters.pop()
    w.variables.append(acc)


def _run_of_indices(w, size):
    """An index vector, of the kinds that the compiler tries to turn into wide accesses."""
    run = f"tile.arange({size})"
    return w.pick([
        run,
        f"({run} + ({w.index()}) * {size})",
        f"({run} + {w.index()})",
        f"({size - 1} - {run})",
        f"({run} * 2)",
        f"(({run} + 5) % {size})",
        f"({run} ^ 1).astype(tile.int64)",
    ])  # fmt: skip


def _indices(w, shape):
    """Indices that name no element twice, and maybe a mask."""
    runs = [
        f"{_run_of_indices(w, extent)}[{'None, ' * axis}:{', None' * (len(shape) - 1 - axis)}]"
        for axis, extent in enumerate(shape)
    ]
    mask = w.pick([None, None, "bound", "data"])
    if mask == "data":
        return tuple_text(runs), f", mask={w.broadcasting_to(shape).to(tile.bool_)}"
    return tuple_text(runs), f", mask={runs[-1]} < {w.ragged(shape[-1])} + n" if mask else ""


@statement(weight=2)
def gather(w):
    if w.one_in(3):
        places, dtype = w.tile(Kind.INTEGER), w.dtype()
        array = w.array(dtype, (w.pick([9, 1, 100]),))
        w.bind(Term(f"tile.gather({array}, {places} % 12)", dtype, places.shape))
    else:
        shape, dtype = w.shape(), w.dtype()
        array = w.array(dtype, [w.ragged(extent * w.pick([1, 2])) for extent in shape])
        indices, mask = _indices(w, shape)
        w.bind(Term(f"tile.gather({array}, {indices}{mask}, padding_value=1)", dtype, shape))


@statement()
def read_back(w):
    """Store a tile, and load those rows again in another way."""
    x = w.tile()
    array, index = w.store(x)
    if w.one_in(2):
        text = f"tile.load({array}, {tuple_text(index[::-1])}, {x.shape[::-1]}, order='F')"
        w.bind(Term(text, x.dtype, x.shape[::-1]))
    else:
        shape = (x.shape[0], *(w.pick([extent, max(extent // 2, 1)]) for extent in x.shape[1:]))
        w.bind(Term(f"tile.load({array}, {tuple_text(index)}, {shape})", x.dtype, shape))


def _scratch(w):
    """An array that this block has to itself, as its expression, dtype and shape."""
    if not w.scratches or w.one_in(4):
        dtype, (rows, *rest) = w.dtype(), w.shape()
        array = w.array(dtype, (rows * w.blocks, *rest))
        if w.blocks > 1:
            array += f".slice(0, tile.bid(0) * {rows}, tile.bid(0) * {rows} + {rows})"
        w.scratches.append((array, dtype, (rows, *rest)))
    return w.pick(w.scratches)


@statement(weight=3)
def scratch_access(w):
    """Any access to memory that the block also reads and writes elsewhere."""
    array, dtype, extents = _scratch(w)
    has_atomics = dtype.kind in Kind.INTEGER and dtype.bitwidth >= 32
    for _ in range(w.pick([1, 2, 3])):
        form = w.pick(["store", "load", "scatter", "gather", *["atomic"] * has_atomics * 2])
        shape = w.shape(len(extents)) if w.one_in(2) else extents
        if form == "load":
            w.load(shape, dtype, source=array)
            continue
        indices, mask = _indices(w, shape)
        if form == "gather":
            w.bind(Term(f"tile.gather({array}, {indices}{mask})", dtype, shape))
            continue
        x = w.exactly(shape).to(dtype)
        if form == "store":
            place = tuple_text(w.index() if w.one_in(2) else 0 for _ in shape)
            w.line(f"tile.store({array}, {w.pick(['index', 'offset'])}={place}, tile={x})")
        elif form == "scatter":
            w.line(f"tile.scatter({array}, {indices}, {x}{mask})")
        else:
            kind = w.pick(["add", "max", "min", "xor", "and", "or", "xchg", "cas"])
            operands = f"{x} % 3, {x}" if kind == "cas" else x
            w.bind(Term(f"tile.atomic_{kind}({array}, {indices}, {operands}{mask})", dtype, shape))


@statement()
def histogram(w):
    """Atomics from every block, with repeated indices."""
    places = w.term(
        lambda term: term.size <= 1024, w.pick([(4,), (), (8, 32), (100,)]), Kind.INTEGER
    )
    dtype, kind = (
        w.pick([tile.int32, tile.float32, tile.uint64, tile.float64]),
        w.pick(["add", "max", "min"]),
    )
    array, update = (
        w.array(dtype, (9,), is_small=True),
        w.broadcasting_to(places.shape).small(dtype),
    )
    order = w.pick(["", ", memory_order='RELAXED'"])
    w.line(f"tile.atomic_{kind}({array}, {places} % 11, {update}{order})")


def _carried(w):
    """New variables, which the block that follows assigns to."""
    terms = [w.term() for _ in range(w.pick([1, 2, 0]))]
    return [w.bind(Term(term.text, term.dtype, term.shape)) for term in terms]


def _body(w, carried):
    statements(w, 3)
    for variable in carried:
        new = w.broadcasting_to(variable.shape).to(variable.dtype)
        sign = "^" if variable.dtype is tile.bool_ else w.pick("+-")
        is_replaced = new.shape == variable.shape and w.one_in(2)
        w.line(f"{variable} = {new}" if is_replaced else f"{variable} = {new} {sign} {variable}")


def _condition(w):
    return f"{w.term().to(tile.int32)}.sum() % 2 == 0" if w.one_in(3) else f"{w.index()} < n"


@statement(weight=2)
def loop(w):
    if w.depth > 2:
        return
    carried, counter = _carried(w), f"i{next(w.numbers)}"
    is_while = w.one_in(5)
    if is_while:
        w.line(f"{counter} = 0")
    bounds = w.pick(["2", "n", "1, 6, 2", "n, -1, -2", "tile.bid(0), 3"])
    with w.block(f"while {counter} < n:" if is_while else f"for {counter} in range({bounds}):"):
        w.counters.append(counter)
        if is_while:
            w.line(f"{counter} += 1")
        if w.one_in(5):
            with w.block(f"if {_condition(w)}:"):
                w.line(w.pick(["continue", "break", "return"]))
        _body(w, carried)
    w.counters.pop()
    w.unused.update(carried)


@statement()
def branch(w):
    if w.depth > 2:
        return
    carried = _carried(w)
    for header in [f"if {_condition(w)}:", "else:"][: w.pick([1, 2])]:
        with w.block(header):
            _body(w, carried)
    w.unused.update(carried)
