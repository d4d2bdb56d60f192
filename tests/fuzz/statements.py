"""The kinds of statement that random kernels are made of."""

from hypothesis import strategies as st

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
