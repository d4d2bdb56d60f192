"""Random matrix products, at the sizes that tensor cores and pipelines are used for."""

from contextlib import ExitStack

import tile
from tests.fuzz.epilogues import finish
from tests.fuzz.operands import Matrix, Side, shrunk
from tests.fuzz.statements import statement, statements
from tests.fuzz.trips import condition, maybe_interrupt, queue, trips
from tests.fuzz.writer import MOST_ELEMENTS, Term
from tests.ops.harness import FLOAT8S, SCALES

_ZEROS = "tile.zeros({shape}, tile.{dtype})"
_BLOCK = "tile.bid(0)"


def _product_types(w):
    dtypes = [tile.float16, tile.bfloat16] * 3 + [
        tile.float32,
        tile.tfloat32,
        tile.int8,
        tile.float64,
    ]
    dtype = w.pick(dtypes + FLOAT8S)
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
    other = w.pick(FLOAT8S) if dtype in FLOAT8S else dtype
    _bind_product(w, Term(f"tile.mma({x.small(dtype)}, {y.small(other)}, {start})", total, (m, n)))


@statement()
def scaled_product(w):
    """Its scales are 1 or 2, so its sums are exact."""
    dtype = w.pick([tile.float4_e2m1fn] * 2 + FLOAT8S)
    scale = w.pick(SCALES) if dtype is tile.float4_e2m1fn else SCALES[0]
    run = w.pick([32, 16]) if dtype is tile.float4_e2m1fn else 32
    m, n, runs = w.pick([16, 64, 5]), w.pick([8, 16, 32, 1]), w.pick([1, 2, 3])

    def operand(rows):
        if dtype is tile.float4_e2m1fn and w.one_in(2):
            packed = w.exactly((rows, runs * run // 2)).to(tile.uint8)
            return f"tile.unpack_from_bytes({packed}.reshape(-1), tile.{dtype}).reshape({rows}, -1)"
        return w.exactly((rows, runs * run)).small(tile.float32).to(dtype)

    def scales(rows):
        bits = f"({w.exactly((rows, runs)).to(tile.int32)} & 1)"
        mode = "RZ" if scale is SCALES[0] else "RN"
        return f"({bits} + 1.0).astype(tile.{scale}, rounding_mode='{mode}')"

    text = f"tile.mma_scaled({operand(m)}, {scales(m)}, {operand(n)}.T, {scales(n)}.T, 0.0)"
    _bind_product(w, Term(f"({text} + 1)", tile.float32, (m, n)))  # no zero is negative


def _carry(w, text, dtype, shape):
    """A variable that other random statements do not see."""
    variable = Term(f"c{next(w.numbers)}", dtype, shape)
    w.line(f"{variable} = {text.format(shape=shape, dtype=dtype)}")
    return variable


def _named(w, term):
    return _carry(w, term.text, term.dtype, term.shape)


class _Stream:
    """An operand that changes with each trip. `cell` gives its place in a trip."""

    def __init__(self, w, dtype, shape, cells, cell):
        self.w, self.cell, self.matrix = w, cell, Matrix(w, dtype, shape, cells)
        self.form = w.pick(["plain"] * 10 + ["ahead", "chosen"])
        if self.form == "ahead":
            self.next = _named(w, self.matrix(*cell(0)))

    def __call__(self, step):
        w, matrix = self.w, self.matrix
        if self.form == "ahead":
            current = _named(w, self.next)
            w.line(f"{self.next} = {matrix(*self.cell(f'{step} + 1'))}")
            return current
        current = _named(w, matrix(*self.cell(step)))
        if self.form == "chosen":
            if w.one_in(2):
                matrix = Matrix(w, matrix.dtype, matrix.shape, matrix.cells)
            with w.block(f"if {condition(w, step)}:"):
                w.line(f"{current} = {matrix(*self.cell(0))}")
        return current


def _sizes(w, dtype):
    if dtype.bitwidth > 16:
        return w.pick([64, 16]), w.pick([32, 16, 24]), w.pick([32, 16, 8])
    if w.is_large():  # too large to be done whole
        return w.pick([(256, 256, 32), (128, 256, 32), (64, 64, 512), (128, 32, 512)])
    m, n = w.pick([64, 128, 64, 128, 32, 96, 192]), w.pick([32, 64, 16, 24, 128, 96])
    return m, n, w.pick([32, 16, 64])


def _accumulate(w, acc, x, y, side):
    """`side` gives a new lesser input each time."""
    fresh = f"tile.mma({x}, {y}, tile.zeros({acc.shape}, tile.{acc.dtype}))"
    match w.pick(["plain"] * 6 + ["block scales", "block scales", "signs", "bias"]):
        case "plain":
            w.line(f"{acc} = tile.mma({x}, {y}, {acc})")
        case "block scales":
            w.line(f"{acc} += {fresh} * {' * '.join(str(side()) for _ in range(w.pick([1, 2])))}")
        case "signs":
            w.line(f"{acc} = tile.mma({x}, {y}, tile.where({side()} < 0, -{acc}, {acc}))")
        case "bias":
            w.line(f"{acc} = tile.mma({x}, {y}, {acc}) + {side()}")


@statement(weight=3)
def product_loop(w):
    dtype, total = _product_types(w)
    (m, n, k), count = _sizes(w, dtype), w.pick([2, 1, 3, 6])
    columns, column = w.pick([1, 1, 2, 3]), f"j{next(w.numbers)}"
    is_small = m * n <= 128 * 128 and k <= 64
    if not is_small:
        count, columns = min(count, 2), 1
    with (
        queue(w, column, columns) if w.one_in(6) else w.block(f"for {column} in range({columns}):")
    ):
        sums = [_carry(w, _ZEROS, total, (m, n)) for _ in range(1 + (is_small and w.one_in(5)))]
        left = _Stream(w, dtype, (m, k), (w.blocks, count), lambda step: (_BLOCK, step))
        rights = [
            _Stream(w, dtype, (k, n), (count, columns), lambda step: (step, column)) for _ in sums
        ]

        def multiply(step):
            def side():
                return Side(w, total, (m, n), (w.blocks, count))(_BLOCK, step)

            x = left(step)
            for acc, right in zip(sums, rights, strict=True):
                _accumulate(w, acc, x, right(step), side)

        for _ in range(1 + w.one_in(8)):
            with trips(w, count, sums) as step:
                match w.pick(["once"] * 9 + ["twice", "either", "nested"]) if is_small else "once":
                    case "once":
                        multiply(step)
                    case "twice":
                        multiply(step)
                        multiply(f"{step} + 1")
                    case "either":
                        with w.block(f"if {condition(w, step, sums)}:"):
                            multiply(step)
                        with w.block("else:"):
                            multiply(0)
                    case "nested":
                        if w.one_in(2):
                            multiply(step)
                        with trips(w, 2, sums) as inner:
                            multiply(inner)
        for acc in sums:
            if m * n <= MOST_ELEMENTS * 2 and w.one_in(4):
                _bind_product(w, Term(f"({acc} + 1)", total, acc.shape))  # no zero is negative
                statements(w, 2)
            else:
                finish(w, acc, column, columns)


def thin_product_loop(w):
    """Weights that are unpacked on the way, with few tokens. It is a kernel to itself."""
    dtype, count = w.pick([tile.bfloat16, tile.float16]), w.pick([2, 1, 3])
    m, n, k = w.pick([8, 16, 1, 3, 32]), w.pick([16, 32, 64, 48]), w.pick([128, 64, 256])
    storage, fields = w.pick([(tile.int8, 2), (tile.int8, 1), (tile.int32, 8), (tile.int16, 8)])
    tokens = _Stream(w, dtype, (m, k), (w.blocks, count), lambda step: (_BLOCK, step))
    packed = Matrix(w, storage, (n, k // fields), (1, count))
    acc = _carry(w, "tile.ones({shape}, tile.{dtype})", tile.float32, (m, n))
    shifts = f"tile.arange({fields}, dtype=tile.{storage}, step={storage.bitwidth // fields})"
    with trips(w, count, [acc]) as step:
        cut = f"(({packed(0, step)}[:, :, None] >> {shifts}) & 3).reshape({n}, -1)"
        weights = w.pick([f"({cut}.astype(tile.{dtype}) - 1)", f"{cut}.astype(tile.{dtype})"])
        w.line(f"{acc} = tile.mma({tokens(step)}, {weights}.T, {acc})")
    finish(w, acc, 0, 1)


def _narrow_type(w):
    return w.pick([tile.float16, tile.bfloat16] * 3 + FLOAT8S)


def _weights(w, x):
    """Small whole numbers, which may take the unit of special functions."""
    small = shrunk(x, tile.float32)
    text = w.pick([small.text, f"tile.floor(tile.exp2({small}) + 0.25)"])
    return _carry(w, text, tile.float32, x.shape)


@statement(weight=2)
def chained_products(w):
    """A loop shaped like attention, with exact stand-ins for its exponentials."""
    dtype, real = _narrow_type(w), tile.float32
    m, n, count = w.pick([64, 128, 128, 32]), w.pick([32, 64, 16, 48]), w.pick([2, 1, 3, 5])
    depth, width = w.pick([16, 32, 64]), w.pick([16, 32, 64, 24])
    if w.is_large():
        (m, n, depth, width), count = (
            w.pick([(128, 128, 128, 128), (64, 64, 256, 256), (192, 64, 64, 128)]),
            2,
        )
    q = _named(w, Matrix(w, dtype, (m, depth), (w.blocks, 1))(_BLOCK, 0))
    acc, weight = _carry(w, _ZEROS, real, (m, width)), _carry(w, _ZEROS, real, (m, 1))
    top = _carry(w, "tile.full({shape}, -999, tile.{dtype})", real, (m, 1))
    keys, values = (
        _Stream(w, dtype, (n, size), (count, 1), lambda step: (step, 0)) for size in (depth, width)
    )
    with trips(w, count, [acc]) as step:
        early = w.one_in(3) and values(step)
        s = _carry(w, f"tile.mma({q}, {keys(step)}.T, {_ZEROS})", real, (m, n))
        if w.one_in(4):
            w.line(f"{s} += {Side(w, real, (m, n), (w.blocks, count))(_BLOCK, step)}")
        row = f"(tile.bid(0) * {m} + tile.arange({m}))[:, None]"
        column = f"({step} * {n} + tile.arange({n}))[None, :]"
        tests = [f"({row} >= {column})", f"({row} - {column} < {w.pick([n, 70])} + n)"]
        tests += [f"({column} < {w.ragged(n * count)} + n)", f"~({column} > {row} + {n})"]
        for _ in range(w.pick([0, 1, 1, 2])):
            mask = w.pick([" & ", " | "]).join(w.pick(tests) for _ in range(w.pick([1, 2])))
            w.line(f"{s} = tile.where({mask}, {w.pick([f'{s}, -9999', f'-9999, {s}'])})")
        new_top = _carry(w, f"tile.maximum({top}, {s}.max(1, keepdims=True))", real, (m, 1))
        p = _weights(w, Term(f"({s} - {new_top})", real, (m, n)))
        scale = w.pick([f"tile.where({new_top} == {top}, 1.0, -1.0)", "1"])
        w.line(f"{weight} = {weight} * {scale} + {p}.sum(1, keepdims=True)")
        maybe_interrupt(w, step, [p])
        w.line(f"{acc} = tile.mma({p.to(dtype)}, {early or values(step)}, {acc} * {scale})")
        w.line(f"{top} = {new_top}")
    w.line(f"{acc} += {weight}")
    finish(w, acc, 0, 1)


class _Network:
    """Products that feed each other in any way, as in attention's backward pass."""

    def __init__(self, w, count):
        self.w, self.count, self.dtype = w, count, _narrow_type(w)
        self.extents = w.pick([(64, 32), (64, 64), (128, 32), (128, 64), (64, 16), (32, 16)])
        if w.is_large():
            self.extents = w.pick([(128, 128), (64, 256), (192, 64)])
        self.sums = [_carry(w, _ZEROS, tile.float32, self.shape()) for _ in range(w.pick([1, 2]))]
        self.tiles = [self.load(self.shape(), _BLOCK) for _ in range(w.pick([1, 0, 2]))]

    def shape(self):
        return self.w.pick([self.extents[0]] * 3 + [self.extents[1]]), self.w.pick(self.extents)

    def load(self, shape, row):
        return _named(self.w, Matrix(self.w, self.dtype, shape, (self.count, 1))(row, 0))

    def operand(self, shape, step):
        w = self.w
        pool = [*self.tiles[::-1], *(shrunk(x, self.dtype) for x in self.sums if w.one_in(4))]
        known = [x.text for x in pool if x.shape == shape]
        known += [f"{x}.T" for x in pool if x.shape == shape[::-1]]
        if not known or w.one_in(3):
            self.tiles.append(self.load(shape, step))
            return self.tiles[-1]
        return w.pick(known[:1] * 2 + known)

    def product(self, shape, acc, step):
        (m, n), k = shape, self.w.pick(self.extents)
        return f"tile.mma({self.operand((m, k), step)}, {self.operand((k, n), step)}, {acc})"

    def trip(self, step):
        w = self.w
        for acc in self.sums:
            for _ in range(w.pick([1, 2, 0])):
                shape = w.pick([(acc.shape[0], w.pick(self.extents)), self.shape()])
                result = _carry(w, self.product(shape, _ZEROS, step), tile.float32, shape)
                if w.one_in(4):
                    finish(w, result, step, self.count)
                else:
                    self.tiles.append(_named(w, _weights(w, result).to(self.dtype)))
            before = list(self.tiles)
            with w.block(f"if {condition(w, step)}:") if (is_rare := w.one_in(8)) else ExitStack():
                start = w.pick([acc, acc, acc, f"-{acc}", f"{acc} * 2"])
                w.line(f"{acc} = {self.product(acc.shape, start, step)}")
            self.tiles = before if is_rare else self.tiles


@statement(weight=2)
def network_of_products(w):
    count = w.pick([2, 1, 3, 4])
    network = _Network(w, count)
    with trips(w, count, network.sums) as step:
        network.trip(step)
    for acc in network.sums:
        finish(w, acc, 0, 1)
