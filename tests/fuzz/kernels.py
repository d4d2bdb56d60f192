"""Random well-typed kernels, and their loops and branches.

No two blocks touch the same element, except with atomics that commute. Sums and products of
floats get small whole numbers, and other inexact results go straight to an array with a bound.
So every other value must come out the same, to the bit.
"""

from hypothesis import strategies as st

import tile
from tests.fuzz import memory, products, records, science, values  # noqa: F401 (they add their statements)
from tests.fuzz.statements import statement, statements
from tests.fuzz.whole_kernels import activated_product, walk_over_grid
from tests.fuzz.writer import Term, Writer


@st.composite
def cases(draw, is_quick):
    w = Writer(draw, is_quick)
    if w.one_in(6):
        w.pick([activated_product, walk_over_grid, products.thin_product_loop])(w)
    elif w.one_in(6):
        science.without_products(w)
    else:
        statements(w, 8 if is_quick else 12)
    return w.case()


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
