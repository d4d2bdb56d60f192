"""The ways in which a random product comes by its operands, and by its lesser inputs."""

import tile
from tests.fuzz.writer import Term, tuple_text
from tile.dtypes import Kind

ALIGNED_MOSTLY = ["aligned"] * 7 + ["whole", "loose"]


def shrunk(term, dtype):
    """Small whole numbers that depend on these whole numbers."""
    return Term(f"(({term.to(tile.int32)} & 3) - 1)", tile.int32, term.shape).to(dtype)


def coordinates(cell, shape, axis):
    """Those of a matrix's tile along one axis, as a column or a row."""
    run = f"(({cell[axis]}) * {shape[axis]} + tile.arange({shape[axis]}))"
    return run + ("[None, :]" if axis else "[:, None]")


def rewritable(w, dtype, extents):
    """A stack of matrices, one for each block to read and write. It may be in use already."""
    known = [array for array, its_dtype in w.rewritable if its_dtype is dtype]
    if known and w.one_in(2):
        return w.pick(known)
    array = w.array(dtype, [w.blocks, *extents], w.pick(ALIGNED_MOSTLY), is_small=True)
    w.rewritable.append((array, dtype))
    return array


class Matrix:
    """A new argument of about `cells` tiles. Each form of it is a function of a tile's place."""

    def __init__(self, w, dtype, shape, cells):
        self.w, self.dtype, self.shape, self.cells = w, dtype, shape, cells
        self.held = tile.float32 if dtype is tile.tfloat32 else dtype
        self.extents = [w.ragged(n * k) for n, k in zip(shape, cells, strict=True)]
        forms = [self.order, self.transposed, self.batched, self.sliced, self.gathered]
        forms += [self.looked_up, self.masked, self.masked, self.listed, self.scaled]
        forms += [self.rewritten, self.rewritten]
        if shape[0] % 8 == 0:  # these cut its rows into parts
            forms += [self.paged, self.paged, self.folded, self.dequantised]
        self.text_at = w.pick([self.plain] * 14 + forms + [self.shifted])()

    def __call__(self, *cell):
        return Term(self.text_at(*cell), self.held, self.shape).to(self.dtype)

    def array(self, extents, dtype=None, **options):
        style = self.w.pick(ALIGNED_MOSTLY)
        return self.w.array(dtype or self.held, extents, style, is_small=True, **options)

    def maybe_sliced(self, array):
        w = self.w
        for _ in range(w.pick([0, 0, 0, 1])):
            array = self.slice(array)
        return array

    def slice(self, array):
        w = self.w
        start = w.pick([0, 16, "n * 16 + 16", "tile.bid(0) * 16", 3, "n"])
        stop = w.pick([9999, "n * 16 + 48", "n + 40", "tile.bid(0) * 48"])
        return f"{array}.slice({w.pick([0, 1])}, {start}, {stop})"

    def load(self, array):
        return lambda i, j: f"tile.load({array}, ({i}, {j}), {self.shape})"

    def plain(self):
        return self.load(self.array(self.extents))

    def order(self):
        array = self.array(self.extents[::-1])
        return lambda i, j: f"tile.load({array}, ({i}, {j}), {self.shape}, order='F')"

    def transposed(self):
        array = self.maybe_sliced(self.array(self.extents[::-1]))
        return lambda i, j: f"tile.load({array}, ({j}, {i}), {self.shape[::-1]}).T"

    def batched(self):
        array = self.maybe_sliced(self.array([2, *self.extents]))
        return lambda i, j: f"tile.load({array}, (n % 2, {i}, {j}), {(1, *self.shape)})[0]"

    def sliced(self):
        return self.load(self.maybe_sliced(self.slice(self.array(self.extents))))

    def shifted(self):
        array, (rows, columns) = self.maybe_sliced(self.array(self.extents)), self.shape
        down, across = (self.w.pick([0, -16, "n", "n * 16"]) for _ in range(2))
        place = "({}) * {} + {}, ({}) * {} + {}"
        return lambda i, j: (
            f"tile.load({array}, offset=({place.format(i, rows, down, j, columns, across)}), "
            f"shape={self.shape})"
        )

    def listed(self):
        """An item of a list, which may not have it."""
        items, choice = self.array([3, *self.extents], is_list=True), self.w.pick(range(4))
        rest = self.maybe_sliced("")

        def text(i, j):
            item = ["n", "tile.bid(0)", f"{i} + {j}", f"-1 - ({j})"][choice]
            return self.load(f"{items}[{item}]{rest}")(i, j)

        return text

    def gathered(self):
        array, flip = self.array(self.extents), self.w.pick([0, 5])

        def text(*cell):
            rows, columns = (coordinates(cell, self.shape, axis) for axis in range(2))
            return f"tile.gather({array}, ({rows} ^ {flip}, {columns}))"

        return text

    def looked_up(self):
        table, load = self.w.array(tile.int32, (4,), is_small=True), self.plain()
        return lambda i, j: load(f"abs(tile.load({table}, {i}, ())) % {self.cells[0]}", j)

    def bound(self, axis):
        """An end to the elements along an axis, as text and as its value."""
        w, step = self.w, self.w.pick([1, 16])
        end = w.pick([self.extents[axis] // step, 2, self.shape[axis] // step + 1])
        return f"({end - w.n} + n) * {step}", end * step

    def masked(self):
        """With NaN behind the mask."""
        axis = self.w.pick([0, 1])
        (end, value), is_option = self.bound(axis), self.w.one_in(2)
        has_nan = self.held.kind in Kind.ANY_FLOAT
        array = self.array(self.extents, nan_from=(axis, value) if has_nan else None)

        def text(*cell):
            mask, load = f"{coordinates(cell, self.shape, axis)} < {end}", self.load(array)(*cell)
            return f"{load[:-1]}, mask={mask})" if is_option else f"tile.where({mask}, {load}, 0)"

        return text

    def paged(self):
        """Pages that a table names, laid end to end."""
        w, axis, page = self.w, self.w.pick([0, 0, 1]), list(self.shape)
        count = w.pick([2, 4])
        page[axis] //= count
        extents = [
            page[0] * (self.cells[0] if axis else 1),
            page[1] * (1 if axis else self.cells[1]),
        ]
        pool, table = self.array([4, *extents]), w.array(tile.int32, (8,), is_small=True)
        end = w.one_in(2) and self.bound(axis)[0]

        def text(*cell):
            place = tuple_text(0 if each == axis else cell[each] for each in range(2))[1:]
            numbers = (
                f"tile.load({table}, ({cell[axis]}) * {count} + {k}, ())" for k in range(count)
            )
            pages = (f"tile.load({pool}, (abs({x}), {place}, {(1, *page)})[0]" for x in numbers)
            joined = f"tile.cat({tuple_text(pages)}, {axis})"
            mask = f"{coordinates(cell, self.shape, axis)} < {end}"
            return f"tile.where({mask}, {joined}, 0)" if end else joined

        return text

    def folded(self):
        """A box with three long axes, as a convolution reads."""
        (rows, columns), width = self.shape, self.w.pick([8, 4])
        array = self.array([self.w.ragged(rows // width * self.cells[0]), width, self.extents[1]])
        box, shift = (rows // width, width, columns), self.w.pick([0, -1, "n"])
        return lambda i, j: (
            f"tile.load({array}, offset=(({i}) * {box[0]}, {shift}, ({j}) * {columns}), "
            f"shape={box}).reshape({self.shape})"
        )

    def rewritten(self):
        array = rewritable(self.w, self.held, self.extents)
        return lambda i, j: f"tile.load({array}, (tile.bid(0), {i}, {j}), {(1, *self.shape)})[0]"

    def scaled(self):
        load, factor = self.plain(), Side(self.w, tile.float32, self.shape, self.cells)
        text = "({}.astype(tile.float32) * {} + 1).astype(tile.{})"
        return lambda *cell: text.format(load(*cell), factor(*cell), self.held)

    def dequantised(self):
        """From bytes, which may hold two numbers each."""
        (rows, columns), is_packed = self.shape, self.w.one_in(2)
        array = self.array([-(-self.extents[0] // (1 + is_packed)), self.extents[1]], tile.int8)

        def text(i, j):
            if not is_packed:
                return f"{self.load(array)(i, j)}.astype(tile.{self.held})"
            packed = f"tile.load({array}, ({i}, {j}), {rows // 2, columns})[:, None, :]"
            shifts = "(tile.arange(2) * 4).astype(tile.int8)[None, :, None]"
            return f"(({packed} >> {shifts}) & 3).reshape({self.shape}).astype(tile.{self.held})"

        return text


class Side:
    """Small whole numbers that broadcast to a tile: a scalar, a column, a row or all of it."""

    def __init__(self, w, dtype, shape, cells):
        keeps = w.pick([(), (0,), (1,), (0, 1)])
        self.shape = tuple(n if axis in keeps else 1 for axis, n in enumerate(shape))
        self.dtype, self.held = dtype, w.pick([dtype, dtype, tile.bfloat16, tile.int16])
        extents = [w.ragged(n * k) for n, k in zip(self.shape, cells, strict=True)]
        self.is_own = w.one_in(6)
        if self.is_own:
            self.array = rewritable(w, self.held, extents)
        else:
            self.array = w.array(self.held, extents, w.pick(["aligned", None]), is_small=True)
            self.shape *= bool(keeps)

    def __call__(self, i, j):
        text = f"tile.load({self.array}, ({i}, {j}), {self.shape})"
        if self.is_own:
            text = f"tile.load({self.array}, (tile.bid(0), {i}, {j}), {(1, *self.shape)})[0]"
        return Term(text, self.held, self.shape).to(self.dtype)
