"""Random stencils, reductions of pairs, steps on small matrices, and scatters into tiles."""

import tile
from tests.fuzz.statements import statement
from tests.fuzz.writer import Term, tuple_text
from tile.dtypes import Kind

_EDGES = ["WRAP", "CLAMP", "REFLECT", "SYMMETRIC", "ZERO"]
_INTERIORS = [(8, 32), (64,), (4, 16), (6, 30), (2, 4, 16), (16, 4), (3, 5), (4, 8, 3), (1000,)]


def _halo(w, shape, reach):
    dtype = w.dtype(Kind.NUMBER)
    if w.one_in(5):
        return w.exactly(shape).to(dtype)
    array = w.array(dtype, [w.ragged(n * w.pick([1, 2])) + 2 * w.one_in(2) for n in shape])
    corner = [f"({w.index()}) * {w.pick([16, 4, 1])} - {each}" for each in reach]
    if w.one_in(6):
        lines = (
            f"(({at} + tile.arange({n})) % {array}.shape[{axis}]).reshape({along})"
            for axis, (at, n) in enumerate(zip(corner, shape, strict=True))
            for along in [tuple(-1 if each == axis else 1 for each in range(len(shape)))]
        )
        return w.bind(Term(f"tile.gather({array}, {tuple_text(lines)})", dtype, shape))
    modes = tuple(w.pick(_EDGES) for _ in shape)
    padding = w.pick(["", f", padding_mode={modes}", ", padding_value=2"])
    text = f"tile.load({array}, offset={tuple_text(corner)}, shape={shape}{padding})"
    return w.bind(Term(text, dtype, shape))


@statement()
def stencil(w):
    interior, rounds = w.pick(_INTERIORS), w.pick([1, 1, 2])
    reach = [w.pick([1, 0, 2, 4]) for _ in interior]
    shape = tuple(n + 2 * rounds * each for n, each in zip(interior, reach, strict=True))
    x = _halo(w, shape, [rounds * each for each in reach])

    def part(extent, spare):
        if w.one_in(8):
            start = f"({w.index()}) % {spare + 1}"
            return f"{start} : {start} + {extent}" if spare else ":"
        start = w.pick([spare // 2, *range(spare + 1)])
        backwards = f"{start + extent - 1} : {start - 1 if start else ''} : -1"
        return backwards if w.one_in(10) else f"{start} : {start + extent}"

    for _ in range(rounds):
        if not w.one_in(6):
            w.unused.discard(x)
        shape = tuple(n - 2 * each for n, each in zip(shape, reach, strict=True))
        first, *others = (
            f"{x}[{', '.join(part(n, 2 * each) for n, each in zip(shape, reach, strict=True))}]"
            for _ in range(w.pick([3, 1, 2, 5]))
        )
        if others and w.one_in(4):
            axis, name = w.pick([0, -1]), w.pick(["min", "max"])
            first, others = f"tile.stack({tuple_text([first, *others])}, {axis}).{name}({axis})", []
        for other in others:
            first = w.pick([f"({first} - {other})", f"tile.maximum({first}, {other})"])
        x = w.bind(Term(first, x.dtype, shape))


@statement()
def shifted_loads(w):
    shape, dtype = w.pick(_INTERIORS), w.dtype(Kind.NUMBER)
    array = w.array(dtype, [w.ragged(n * w.pick([1, 2])) for n in shape])
    corner, k = [f"({w.index()}) * {w.pick([16, 4, 1])}" for _ in shape], f"i{next(w.numbers)}"

    def load(*shifts):
        offset = tuple_text(f"{at} + {w.pick([0, 1, -1, 2, *shifts])}" for at in corner)
        padding = ", padding_value=2" * w.one_in(8)
        return f"tile.load({array}, offset={offset}, shape={shape}{padding})"

    total = w.bind(Term(load(), dtype, shape))
    with w.block(f"for {k} in range({w.pick(['3', '-2, 3, 2', 'n'])}):"):
        for _ in range(w.pick([1, 2, 4])):
            w.line(f"{total} = tile.maximum({total}, {load(k, k)}) - {load(f'-{k}')}")


@statement()
def recurrence(w):
    """Many trips with small loads, which may follow from the index alone."""
    size, t = w.pick([64, 8, 256, 20]), f"i{next(w.numbers)}"
    rows, order = w.array(tile.int32, (9, w.ragged(size))), w.array(tile.int32, (12,))
    state = w.bind(w.exactly((1, size)).to(tile.int32))
    row = w.pick([f"{t} % 10", f"tile.load({order}, {t}, ()) % 9", f"{state}.max() % 9"])
    with w.block(f"for {t} in range({w.pick(['19', 'n * 5', '20, n, -1', 'n, 40, 3'])}):"):
        w.line(f"{state} = {state} * 3 + tile.load({rows}, ({row}, 0), (1, {size}))")
        if w.one_in(3):
            w.line(f"if {t} % 3: {state} -= {state}.sum() + tile.gather({order}, {state} % 13)")


@statement()
def pairs(w):
    m, n, parts = w.pick([64, 16, 128, 40]), w.pick([32, 16, 64, 21]), w.pick([3, 1, 2, 8])
    dtype = w.pick([tile.float32, tile.int32, tile.float64, tile.float16, tile.int64])
    if m * parts * dtype.itemsize > 2048:  # beside a product, a slice may need shared memory
        n = 16
    ours = w.load((m, parts), dtype, is_small=True)
    total = w.bind(Term(f"tile.zeros({m}, tile.{dtype})", dtype, (m,)))
    with w.block(f"for _ in range({w.pick(['n', '2'])}):"):
        theirs = w.load((n, parts), dtype, is_small=True)
        w.unused -= {ours, theirs}
        apart = w.pick([f"({ours}[:, None] - {theirs})", f"({ours}[:, None] * {theirs})"])
        near = w.pick([f"abs({apart}).max(-1)", f"({apart} ** 2 % 3).sum(-1)", f"{apart}[..., 0]"])
        folds = [f"{near}.{name}(1)" for name in ("sum", "min", "argmax", "argmin")]
        folds += [f"({near} % 2 * ({near} - {near}.max(1, keepdims=True) < 0)).sum(1)"]
        folds += [f"({near}.T * (tile.arange({n})[:, None] < n + 9)).sum(0)"]
        found = f"{w.pick(folds)}.astype(tile.{dtype})"
        for update in w.pick(
            [["{0} + {1}"], ["tile.minimum({0}, {1})"], ["{0} - {1}", "{0} + {1}"]]
        ):
            w.line(f"{total} = {update.format(total, found)}")
            found = f"{w.pick(folds)}.astype(tile.{dtype})"


@statement()
def small_matrices(w):
    n = w.pick([4, 2, 8, 3])
    x = w.exactly((w.pick([32, 4, 64, 10]), n, n)).to(tile.int32)
    x, k = w.bind(x), f"i{next(w.numbers)}"
    with w.block(f"for {k} in range({w.pick([n, 'n', f'1, {n}'])}):"):
        w.line(w.pick([
            f"{x} -= {x}[:, :, {k}, None] * {x}[:, None, {k}]",
            f"{x}[:, {k}] = {x}.sum(1) + {x}[:, :, {k}]",
            f"{x} = tile.cat(({x}[:, 1:] + {k}, {x}[:, :1] ^ {x}[:, {k}, None]), 1)",
        ]))  # fmt: skip


@statement()
def scatter_add(w):
    base = w.tile(Kind.NUMBER, most=1024)
    base = base.small(base.dtype)
    places = w.term(lambda term: term.size <= 256, w.pick([(64,), (), (5, 20)]), Kind.INTEGER)
    index = [f"{w.broadcasting_to(places.shape).to(tile.int32)} % {n + 2} - 1" for n in base.shape]
    update = w.broadcasting_to(places.shape).small(base.dtype)
    mask = w.pick(["", f", mask={places} > 0"])
    text = f"tile.scatter_add({base}, {tuple_text(index)}, {update}{mask})"
    w.bind(Term(text, base.dtype, base.shape))


@statement()
def until_all_are_done(w):
    """Elements that count down at their own pace. Only some spellings leave the finished alone."""
    shape = w.pick([(256,), (16, 32), (8,), (4, 96), (100,)])
    left = w.bind(Term(f"{w.exactly(shape).to(tile.int32)} % 9", tile.int32, shape))
    total = w.bind(w.exactly(shape).to(tile.int32))
    table, k = w.array(tile.int32, (w.pick([9, 5]),)), f"i{next(w.numbers)}"
    busy = f"({left} > 0)"
    vote = w.pick([f"{busy}.any()", f"not ({left} <= 0).all()", f"{busy}.sum() > 0"])
    step = w.pick([
        left, k, f"tile.gather({table}, {left})", f"tile.arange({shape[-1]})",
        f"{w.broadcasting_to(shape).to(tile.int32)}", f"{left}.max()", f"{left}[::-1]",
    ])  # fmt: skip
    update = w.pick([f"tile.where({busy}, {total} + {step}, {total})", f"{total} + {busy}"])
    work = [
        f"{total} = {w.pick([update, update, f'{total} - {step}'])}",
        w.pick([f"{left} -= {busy}", f"{left} = tile.where({busy}, {left} // 2, {left})"]),
    ]
    limit, place = w.pick(["n", "6", "20"]), w.pick([None, 0, 1, 2])
    w.line(f"{k} = 0")
    if place is None:
        header = w.pick([f"while {vote}:", f"while {k} < {limit} and {vote}:"])
        work.append(f"{k} += 1")
    else:
        header = f"for {k} in range({limit}):"
        work.insert(place, f"if not ({vote}): break")
    with w.block(header):
        for line in work:
            w.line(line)
    if w.one_in(5):
        w.line(f"{total} += {k}")


def without_products(w):
    """Some of their passes run only in such kernels."""
    for _ in range(w.pick([1, 2])):
        w.pick(
            [
                stencil,
                stencil,
                shifted_loads,
                recurrence,
                pairs,
                pairs,
                small_matrices,
                scatter_add,
                until_all_are_done,
            ]
        )(w)
