"""The state of a random kernel while it is being written."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from hypothesis import strategies as st

import tile
from tests.fuzz.cases import SMALL, Case, View
from tests.ops.harness import FLOATS, INTEGERS, typed
from tile.dtypes import Kind

DTYPES = [tile.int32, tile.float32, tile.float16, tile.bfloat16, tile.bool_, *INTEGERS, *FLOATS]
EXTENTS = [4, 1, 2, 8, 16, 32, 64, 128, 256, 3, 5, 6, 7, 12, 24, 33, 96, 100]
MOST_ELEMENTS = 4096


@dataclass(frozen=True)
class Term:
    """An expression. A small one holds whole numbers, whose sums are exact in any order."""

    text: str
    dtype: tile.DType
    shape: tuple = ()
    is_small: bool = False

    def __str__(self):
        return self.text

    @property
    def size(self):
        return math.prod(self.shape)

    def to(self, dtype):
        if dtype is self.dtype:
            return self
        is_small = self.is_small and dtype.kind is not Kind.UNSIGNED
        return Term(f"{self}.astype(tile.{dtype})", dtype, self.shape, is_small)

    def small(self, dtype):
        """Small whole numbers of `dtype` that depend on this term."""
        if self.to(dtype).is_small:
            return self.to(dtype)
        shift = 0 if dtype.kind is Kind.UNSIGNED else SMALL
        text = f"({self.to(tile.int32)} % {SMALL + shift + 1} - {shift}).astype(tile.{dtype})"
        return Term(text, dtype, self.shape, is_small=True)


def tuple_text(items):
    return "(" + "".join(f"{item}, " for item in items).rstrip() + ")"


class Writer:
    def __init__(self, draw, is_quick=False):
        self.draw, self.is_quick = draw, is_quick
        self.blocks, self.n = self.pick([1, 2, 3]), self.pick([2, 0, 1, 3, 5, -1])
        self.lines, self.views, self.depth = [], [], 1
        self.variables, self.unused = [], set()
        self.counters = []  # the indices of the loops around this point
        self.scratches = []  # (name, dtype, shape) of the arrays that a block has to itself
        self.rewritable = []  # (name, dtype) of the operands that it has to itself
        self.numbers = count()

    def case(self):
        self.store_unused(self.variables)
        body = "".join(self.lines) or "    pass\n"
        return Case(
            body, tuple(self.views), self.blocks, self.n, self.pick([None, None, 1, 2, 4, 8])
        )

    # Choices. The first option is the simplest, since shrinking moves toward it.

    def pick(self, options):
        options = list(options)
        return options[self.draw(st.sampled_from(range(len(options))))]

    def one_in(self, odds):
        return self.pick(range(odds)) == odds - 1

    def is_large(self):
        """Whether to use tiles that crowd the block. They take the simulator many seconds."""
        return not self.is_quick and self.one_in(15)

    def dtype(self, kinds=Kind.ANY):
        return self.pick(each for each in DTYPES if each.kind in kinds)

    def shape(self, rank=None):
        shape = []
        for _ in range(self.pick([1, 2, 2, 2, 3]) if rank is None else rank):
            shape.append(self.pick(n for n in EXTENTS if n * math.prod(shape) <= MOST_ELEMENTS))
        return tuple(shape)

    def axis(self, term):
        return self.pick(range(len(term.shape)))

    def index(self):
        """A small integer scalar."""
        return self.pick(["0", "tile.bid(0)", *self.counters * 3, "1", "n", "n - 1", "-1"])

    # Arrays.

    def array(self, dtype, shape, style=None, **options):
        """A new argument, which is a view of `shape` inside a larger buffer."""
        style = style or self.pick(["whole", "aligned", "aligned", "loose"])
        extents, cuts = [], []
        for extent in shape:
            before, after, step = 0, 0, 1
            if style == "aligned":
                before, after = self.pick([0, 16]), -extent % 16 + 16
            elif style == "loose":
                before, after, step = (
                    self.pick([1, 2, 3]),
                    self.pick([1, 4]),
                    self.pick([1, 1, 2, -1]),
                )
            last = before + extent * abs(step)
            extents.append(last + after)
            cuts.append((before, last, step) if step > 0 else (last - 1, before - 1, step))
        order = (
            self.draw(st.permutations(range(len(shape)))) if self.one_in(3) else range(len(shape))
        )
        axes = tuple(list(order).index(axis) for axis in range(len(shape)))
        buffer, cut = (tuple(each[axis] for axis in order) for each in (extents, cuts))
        self.views.append(View(getattr(dtype, "name", dtype), buffer, cut, axes, **options))
        return f"a{len(self.views) - 1}"

    def ragged(self, extent):
        return max(extent - self.pick([0, 0, 1, 3, 16, extent // 2, -1]), 1)

    # Statements.

    def line(self, text):
        self.lines.append("    " * self.depth + text + "\n")

    @contextmanager
    def block(self, header):
        """An indented block, whose variables end with it."""
        self.line(header)
        outer, self.depth, length = self.variables, self.depth + 1, len(self.lines)
        self.variables = list(outer)
        yield
        self.store_unused(self.variables[len(outer) :])
        if len(self.lines) == length:
            self.line("pass")
        self.variables, self.depth = outer, self.depth - 1

    def bind(self, term):
        """Give a term a name, by which later statements can use it."""
        variable = Term(f"v{next(self.numbers)}", term.dtype, term.shape, term.is_small)
        self.line(f"{variable} = {term}")
        self.variables.append(variable)
        self.unused.add(variable)
        return variable

    def compute(self, template, *terms, is_small=False):
        """Bind an expression of `{0}`, `{1}` and so on. The language itself gives its type."""

        def evaluate(n, *tiles):
            text = template.format(*(f"tiles[{k}]" for k in range(len(tiles))))
            counters = dict.fromkeys(self.counters, n)
            return eval(text, {"tile": tile, "n": n, "tiles": tiles, **counters})

        result = typed(evaluate, tile.int32, *((term.dtype, term.shape) for term in terms))
        return self.bind(Term(template.format(*terms), result.dtype, result.shape, is_small))

    def store(self, term, **bounds):
        """Store to this block's rows of a new array. Gives the array and the index."""
        shape = term.shape or (1,)
        cells = [self.blocks, *(self.pick([1, 2]) for _ in shape[1:])]
        array = self.array(
            term.dtype, [self.ragged(k * n) for k, n in zip(cells, shape, strict=True)], **bounds
        )
        index = ["tile.bid(0)", *(f"({self.index()}) % {k}" if k > 1 else "0" for k in cells[1:])]
        self.line(f"tile.store({array}, {tuple_text(index)}, {term})")
        return array, index

    def store_unused(self, variables):
        for variable in variables:
            if variable in self.unused:
                self.unused.remove(variable)
                self.store(variable)

    # Operands.

    def load(self, shape, dtype, *, is_small=False, source=None):
        """Load a tile that may hang over any edge, from a new array or from `source`."""
        extents = [self.ragged(extent * self.pick([1, 2])) for extent in shape]
        options = ""
        if len(shape) > 1 and self.one_in(4):
            extents, options = extents[::-1], ", order='F'"
        array = source or self.array(dtype, extents, is_small=is_small)
        if dtype is not tile.bool_ and self.one_in(4):
            options += ", padding_value=2"
        place = tuple_text(self.index() if self.one_in(2) else 0 for _ in shape)
        form = self.pick(["index", "index", "offset"])
        return self.bind(
            Term(
                f"tile.load({array}, {form}={place}, shape={shape}{options})",
                dtype,
                shape,
                is_small,
            )
        )

    def term(self, suits=lambda term: True, shape=None, kinds=Kind.ANY):
        """A variable that suits, preferably an unused one, or else a new one, of one of `kinds`."""
        known = [each for each in reversed(self.variables) if suits(each)]
        if known and not self.one_in(5):
            term = self.pick([each for each in known if each in self.unused] * 3 + known)
        else:
            shape = self.shape() if shape is None else shape
            term = self.load(shape or (1,), self.dtype(kinds), is_small=self.one_in(4))
            if not shape:
                self.unused.remove(term)
                term = self.compute("{0}.item()", term)
        self.unused.discard(term)
        return term if term.dtype.kind in kinds else term.to(self.dtype(kinds))

    def tile(self, kinds=Kind.ANY, most=MOST_ELEMENTS * 4):
        return self.term(lambda term: term.shape and term.size <= most, kinds=kinds)

    def exactly(self, shape):
        return self.term(lambda term: term.shape == shape, shape)

    def broadcasting_to(self, shape):
        def suits(term):
            pairs = zip(term.shape[::-1], shape[::-1], strict=False)
            return len(term.shape) <= len(shape) and all(n in (1, m) for n, m in pairs)

        return self.term(suits, tuple(1 if self.one_in(3) else extent for extent in shape))
