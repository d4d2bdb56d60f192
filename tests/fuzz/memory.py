"""Random statements that read and write memory."""

import tile
from tests.fuzz.statements import statement
from tests.fuzz.writer import Term, tuple_text
from tile.dtypes import Kind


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


def unique_indices(w, shape):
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
        indices, mask = unique_indices(w, shape)
        w.bind(Term(f"tile.gather({array}, {indices}{mask}, padding_value=1)", dtype, shape))


def _mask(w, shape, place):
    """A mask for the tile at `place`: bounds on its positions or its coordinates, or anything."""
    parts = []
    for _ in range(w.pick([1, 1, 2, 3])):
        axis = w.pick(range(len(shape)))
        run = f"tile.arange({shape[axis]})[{'None, ' * axis}:{', None' * (len(shape) - 1 - axis)}]"
        run = w.pick([f"{run} + ({place[axis]})", run, f"{run} + n * 2147483645", f"-{run}"])
        limit = f"{w.ragged(shape[axis])} - ({w.index()})"
        sides = (run, limit) if w.one_in(2) else (limit, run)
        match w.pick(["bound", "bound", "bound", "scalar", "data"]):
            case "bound":
                parts.append(w.pick([" < ", " <= ", " > ", " >= "]).join(sides))
            case "scalar":
                parts.append(f"n > {w.index()}")
            case _:
                parts.append(str(w.broadcasting_to(shape).to(tile.bool_)))
    return " & ".join(f"({part})" for part in parts)


@statement(weight=2)
def masked_access(w):
    array, dtype, extents = _scratch(w)
    shape = w.shape(len(extents)) if w.one_in(2) else extents
    place = [w.index() if w.one_in(2) else 0 for _ in shape]
    where = f"{array}, offset={tuple_text(place)}, mask={_mask(w, shape, place)}"
    if w.one_in(2):
        w.bind(Term(f"tile.load({where}, shape={shape}, padding_value=True)", dtype, shape))
    else:
        w.line(f"tile.store({where}, tile={w.exactly(shape).to(dtype)})")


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
        indices, mask = unique_indices(w, shape)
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
def rows(w):
    """Rows chosen at run time, moved or added in vectors, perhaps straight from a product."""
    shape, depth = (w.pick([16, 64, 24]), w.pick([32, 8, 16, 64, 48])), 16
    x = w.load(shape, tile.float32, is_small=True).small(tile.float32)
    if not w.one_in(3):
        a, b = (
            w.load(s, tile.float16, is_small=True) for s in ((shape[0], depth), (depth, shape[1]))
        )
        x = Term(f"tile.mma({a}, {b}, {x})", tile.float32, shape)
    form = w.pick(["scatter", "gather", "add"])
    dtype = w.pick([tile.float32, tile.float16, *[tile.int8, tile.bfloat16] * (form != "add")])
    size = shape[0] * w.blocks, shape[1] + w.pick([0, 16, -4])
    array, x = w.array(dtype, size, is_small=True), w.bind(x.to(dtype))
    flip = f"({w.exactly(shape[:1]).to(tile.int32)}.max() & 7)"
    row = f"(tile.bid(0) * {shape[0]} + (tile.arange({shape[0]}) ^ {flip}))[:, None]"
    row = w.bind(Term(row, tile.int32, (shape[0], 1)))
    # Adding zeros that come from memory makes an index or a mask a tile that threads must hold.
    held = f"({w.exactly((shape[0], 1)).to(tile.int32)} & 1) // 2"
    column = f"tile.arange({shape[1]}) + {w.pick(['0', '8', '-8', 'n', f'16 * ({held})'])}"
    mask = w.pick(["True", f"({row} + {held}) % 3 > 0", f"{column} + 8 * ({held}) < 24"])
    where = f"{array}, ({row} + {held}, {column})"
    if form == "gather":
        w.bind(Term(f"{x} + tile.gather({where}, mask={mask})", dtype, shape))
    else:
        w.line(
            f"tile.{'scatter' if form == 'scatter' else 'atomic_add'}({where}, {x}, mask={mask})"
        )


@statement()
def long_rows(w):
    """Narrow elements in rows so long that they move in vectors, however they are aligned."""
    dtype = w.pick([tile.bfloat16, tile.uint8, tile.int16, tile.bool_])
    w.store(w.load(w.pick([(2048,), (4, 512), (3, 1000), (768, 4), (2, 1, 1536)]), dtype))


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
    for shift in w.pick([[""], ["", " + 1"], [" + 2", " - 1", "", " + 2", " + 1"]]):
        w.line(f"tile.atomic_{kind}({array}, {places} % 11{shift}, {update}{order})")
