"""Random matrix products, at the sizes that tensor cores and pipelines are used for."""

from contextlib import contextmanager

import tile
from tests.fuzz.memory import read_back, scratch_access
from tests.fuzz.statements import statement, statements
from tests.fuzz.values import elementwise, fold
from tests.fuzz.writer import MOST_ELEMENTS, Term, tuple_text
from tests.ops.harness import FLOAT8S


def _product_types(w):
    dtypes = [tile.float16, tile.bfloat16] * 3 + [
        tile.float32,
        tile.tfloat32,
        tile.int8,
        tile.float64,
    ]
    dtype = w.pick(dtypes + FLOAT8S * w.has_float8)
    return dtype, {tile.int8: tile.int32, tile.float64: tile.float64}.get(dtype, tile.float32)


def _bind_product(w, product):
    """Negated, so that a later inexact sum cannot be folded into it."""
    w.bind(Term(f"-{product}", product.dtype, product.shape))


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
    _bind_product(w, Term(f"tile.mma({x.small(dtype)}, {y.small(dtype)}, {start})", total, (m, n)))


_ALIGNED_MOSTLY = ["aligned"] * 5 + ["whole", "loose"]


def _operand(w, dtype, shape, index, cells):
    """An expression for tile `index` of a new matrix of about `cells` tiles of `shape`."""
    held = tile.float32 if dtype is tile.tfloat32 else dtype
    extents = [w.ragged(n * k) for n, k in zip(shape, cells, strict=True)]
    forms = ["order", "transposed", "computed", "batched", "sliced", "gathered", "looked up"]
    form = w.pick(["plain"] * 5 + forms + ["masked"])
    if form in ("order", "transposed"):
        extents = extents[::-1]
    extents = [2] * (form == "batched") + extents
    array = w.array(held, extents, w.pick(_ALIGNED_MOSTLY), is_small=True)
    if form == "sliced":
        array += (
            f".slice({w.pick([0, 1])}, {w.pick([0, 16, 'n * 8 + 8', 3])}, n + {w.pick([999, 40])})"
        )
    if form == "looked up":
        table = w.array(tile.int32, (4,), is_small=True)
        index = f"abs(tile.load({table}, {index[0]}, ())) % {cells[0]}", index[1]

    text = f"tile.load({array}, {tuple_text(index)}, {shape}, order='{'CF'[form == 'order']}')"
    if form == "transposed":
        text = f"tile.load({array}, {tuple_text(index[::-1])}, {shape[::-1]}).T"
    elif form == "computed":
        text = f"({text}.astype(tile.float32) + 1).astype(tile.{held})"
    elif form == "masked":
        column = f"({index[1]}) * {shape[1]} + tile.arange({shape[1]})"
        text = f"tile.where({column} < {w.pick([20, 64])} + n, {text}, 0)"
    elif form == "batched":
        text = f"tile.load({array}, {tuple_text(['n % 2', *index])}, {(1, *shape)})[0]"
    elif form == "gathered":
        rows, columns = (
            f"(({i}) * {n} + tile.arange({n}))" for i, n in zip(index, shape, strict=True)
        )
        text = f"tile.gather({array}, (({rows} ^ {w.pick([0, 5])})[:, None], {columns}[None, :]))"
    return Term(text, held, shape).to(dtype)


def _carry(w, text, dtype, shape):
    """A variable that other random statements do not see."""
    variable = Term(f"c{next(w.numbers)}", dtype, shape)
    w.line(f"{variable} = {text.format(shape=shape, dtype=dtype)}")
    return variable


_ZEROS = "tile.zeros({shape}, tile.{dtype})"


@contextmanager
def _trips(w, trips):
    """A loop of about so many trips, maybe with another statement in it."""
    step = f"k{next(w.numbers)}"
    bounds = [trips, f"n + {trips - w.n}", "n", f"tile.bid(0), {trips}", f"{trips - 1}, -1, -1"]
    header, first_line = f"for {step} in range({w.pick(bounds[:2] + bounds)}):", "pass"
    match w.pick(["count"] * 4 + ["stride", "while"]):
        case "stride":
            header = f"for {step}_at in range(0, n + {32 * trips - 5}, 32):"
            first_line = f"{step} = {step}_at // 32"
        case "while":
            w.line(f"{step} = -1")
            header, first_line = f"while {step} < n + {trips - w.n - 1}:", f"{step} += 1"
    with w.block(header):
        w.line(first_line)
        yield step
        if w.one_in(5):
            w.counters.append(step)
            w.pick([elementwise, fold, read_back, scratch_access])(w)
            w.counters.pop()


def _finish(w, acc, column, columns):
    """Store a result as an epilogue would, to this block's rows of a matrix."""
    (m, n), dtype = acc.shape, w.pick([acc.dtype, tile.float16, tile.bfloat16])
    extents = w.ragged(m * w.blocks), w.ragged(n * columns)
    out = w.array(dtype, extents, w.pick(_ALIGNED_MOSTLY), is_small=True)
    place = f"(tile.bid(0), {column})"
    if w.one_in(4):
        out += f".slice({w.pick([0, 1])}, {w.pick([0, 16, 'n + 8'])}, n + {w.pick([999, 70])})"
    match w.pick(["plain", "plain", "bias", "in place", "row maximum"]):
        case "bias":
            bias = w.array(acc.dtype, (extents[1],), is_small=True)
            text = f"tile.maximum({acc} + tile.load({bias}, {column}, {n}), 0)"
        case "in place":
            text = f"({acc} * 2 + tile.load({out}, {place}, {acc.shape}).astype({acc}.dtype))"
        case "row maximum":
            text = f"({acc} - {acc}.max(1, keepdims=True))"
        case _:
            text = acc
    w.line(f"tile.store({out}, {place}, {text}.astype(tile.{dtype}))")


@statement(weight=3)
def product_loop(w):
    dtype, total = _product_types(w)
    if dtype.bitwidth <= 16:
        m, n = w.pick([64, 128, 64, 128, 32, 96, 192]), w.pick([32, 64, 16, 24, 128, 96])
        m, n = w.pick([(256, 256), (128, 256)]) if w.one_in(15) else (m, n)
    else:
        m, n = w.pick([64, 16]), w.pick([32, 16, 24])
    k, trips = w.pick([32, 16, 64 if dtype.bitwidth <= 16 else 8]), w.pick([2, 1, 3, 6])
    columns, column = w.pick([1, 1, 2, 3]), f"j{next(w.numbers)}"
    with w.block(f"for {column} in range({columns}):"):
        count = 2 if m * n <= 128 * 128 and w.one_in(5) else 1
        sums = [_carry(w, _ZEROS, total, (m, n)) for _ in range(count)]
        with _trips(w, trips) as step:
            x = _operand(w, dtype, (m, k), ("tile.bid(0)", step), (w.blocks, trips))
            x = _carry(w, x.text, dtype, x.shape)
            for acc in sums:
                y = _operand(w, dtype, (k, n), (step, column), (trips, columns))
                w.line(f"{acc} = tile.mma({x}, {y}, {acc})")
        for acc in sums:
            if m * n <= MOST_ELEMENTS * 2 and w.one_in(2):
                _bind_product(w, acc)
                statements(w, 2)
            else:
                _finish(w, acc, column, columns)


@statement(weight=2)
def chained_products(w):
    """A loop shaped like attention, with exact stand-ins for its exponentials."""
    dtype, real = w.pick([tile.float16, tile.bfloat16] * 3 + FLOAT8S * w.has_float8), tile.float32
    m, n, trips = w.pick([64, 128, 32]), w.pick([32, 64, 16, 48]), w.pick([2, 1, 3, 5])
    depth, width = w.pick([16, 32, 64]), w.pick([16, 32, 64, 24])
    q = _operand(w, dtype, (m, depth), ("tile.bid(0)", 0), (w.blocks, 1))
    q = _carry(w, q.text, dtype, q.shape)
    acc, weight = _carry(w, _ZEROS, real, (m, width)), _carry(w, _ZEROS, real, (m, 1))
    top = _carry(w, "tile.full({shape}, -999, tile.{dtype})", real, (m, 1))
    with _trips(w, trips) as step:
        keys = _operand(w, dtype, (n, depth), (step, 0), (trips, 1))
        values = _operand(w, dtype, (n, width), (step, 0), (trips, 1))
        if w.one_in(3):
            values = _carry(w, values.text, dtype, values.shape)
        s = _carry(w, f"tile.mma({q}, {keys}.T, {_ZEROS})", real, (m, n))
        row = f"(tile.bid(0) * {m} + tile.arange({m}))[:, None]"
        column = f"({step} * {n} + tile.arange({n}))[None, :]"
        tests = [f"({row} >= {column})", f"({row} - {column} < {w.pick([n, 70])} + n)"]
        tests += [f"({column} < {w.ragged(n * trips)} + n)", f"~({column} > {row} + {n})"]
        for _ in range(w.pick([0, 1, 1, 2])):
            mask = w.pick([" & ", " | "]).join(w.pick(tests) for _ in range(w.pick([1, 2])))
            w.line(f"{s} = tile.where({mask}, {w.pick([f'{s}, -9999', f'-9999, {s}'])})")
        new_top = _carry(w, f"tile.maximum({top}, {s}.max(1, keepdims=True))", real, (m, 1))
        p = _carry(w, f"(({s} - {new_top}).astype(tile.int32) & 3).astype({s}.dtype)", real, (m, n))
        scale = w.pick([f"tile.where({new_top} == {top}, 1.0, -1.0)", "1"])
        w.line(f"{weight} = {weight} * {scale} + {p}.sum(1, keepdims=True)")
        w.line(f"{acc} = tile.mma({p.to(dtype)}, {values}, {acc} * {scale})")
        if w.one_in(4):  # as in a backward pass
            w.store(_carry(w, f"tile.mma({p.to(dtype)}.T, {q}, {_ZEROS})", real, (n, depth)))
        w.line(f"{top} = {new_top}")
    w.line(f"{acc} = {acc} + ({weight} + 0.5)")  # which also leaves no zero whose sign could differ
    _finish(w, acc, 0, 1)
