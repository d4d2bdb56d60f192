"""Floating-point arithmetic. Approximate instructions give the correctly rounded result."""

import operator
from fractions import Fraction

import numpy as np

from ..decoder import DTYPES, instruction
from ..errors import UnsupportedError
from ..floats import FORMATS, fma64, odd_sum, recompute_exactly, redirect

ROUNDINGS = ("rn", "rz", "rm", "rp")
_NAN32 = FORMATS["f32"].nan.view(np.float32)


def is_float(type_name):
    return type_name.removesuffix("x2") in FORMATS


def format_of(type_name):
    return FORMATS[type_name.removesuffix("x2")]


def minimum(a, b):
    """Ignores a NaN, and takes -0 to be less than +0."""
    return np.where(a == b, np.where(np.signbit(a), a, b), np.where((a < b) | (b != b), a, b))


def maximum(a, b):
    return np.where(a == b, np.where(np.signbit(a), b, a), np.where((a > b) | (b != b), a, b))


def saturate(x):
    return np.where(x > 0, np.minimum(x, 1.0), 0.0)


def rectify(x):
    return np.where(x <= 0, 0.0, x)


# On float64 operands that hold narrower values, each is exact enough to be rounded again.
_NARROW = {
    "add": odd_sum,
    "sub": lambda a, b: odd_sum(a, -b),
    "mul": np.multiply,
    "fma": lambda a, b, c: odd_sum(a * b, c),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "min": minimum,
    "max": maximum,
    "abs": np.abs,
    "neg": np.negative,
}
_BASIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_ARITY = dict.fromkeys([*_BASIC, "min", "max"], 2) | {"fma": 3}
# The same operation on negated operands, for the sign of a zero sum that is rounded down.
_NEGATED = {"add": (-1, -1), "sub": (-1, -1), "fma": (-1, 1, -1)}


def _double(name, mode):
    if name == "fma":
        return lambda a, b, c: fma64(a, b, c, mode)
    if mode == "rn":
        return _BASIC.get(name) or _NARROW[name]
    if name == "rcp":
        return lambda a: _double("div", mode)(np.ones_like(a), a)
    if name == "sqrt":
        return lambda a: _directed_root(a, mode)
    formula = _BASIC[name]
    return lambda a, b: recompute_exactly(formula(a, b), b != 0, formula, (a, b), mode)


def _directed_root(a, mode):
    root, error = np.sqrt(a), np.zeros_like(a)
    for i in np.flatnonzero(np.isfinite(root)):
        square = Fraction(root[i]) ** 2
        error[i] = (square < float(a[i])) - (square > float(a[i]))
    return redirect(root, error, mode)


def _high_word_only(function):
    """The float64 approximations see and give only the upper 32 bits."""

    def chop(x):
        return (x.view(np.uint64) >> 32 << 32).view(np.float64)

    return lambda a: chop(function(chop(a)))


def _fast_single(name):
    """Round-to-nearest float32, which is most of what kernels do."""

    def fma(a, b, c):
        product = a.astype(np.float64) * b
        total = product + c
        result = total.astype(np.float32)
        # Rounding twice can only go wrong from a float64 that looks like a tie.
        if np.count_nonzero((total.view(np.uint64) << 36 == 0) & (np.abs(total - result) > 0)):
            return odd_sum(product, c.astype(np.float64)).astype(np.float32)
        return result

    function = fma if name == "fma" else _BASIC.get(name) or _NARROW[name]

    def run(*operands):
        result = function(*operands)
        result[result != result] = _NAN32
        return result

    return run


@instruction("fma", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def arithmetic(d, kind=None):
    kind = kind or d.type()
    name, form = "fma" if d.name == "mad" else d.name, format_of(kind)
    if name not in _NARROW:
        raise UnsupportedError(f"{name} does not take floats")
    mode, approximate = d.take(*ROUNDINGS) or "rn", d.take("approx", "full")
    flush, keeps_nan = d.take("ftz"), d.take("NaN")
    clamp = {"sat": saturate, "relu": rectify}.get(d.take("sat", "relu"))
    types = [kind] * (1 + _ARITY.get(name, 1))
    plain = mode == "rn" and not (flush or keeps_nan or clamp or approximate)
    if kind == "f32" and plain:
        return d.compute(_fast_single(name), *types)

    function = _double(name, mode) if kind == "f64" else _NARROW[name]
    if kind == "f64" and approximate and flush:
        function = _high_word_only(function)

    def run(*operands):
        values = [form.decode(operand.view(form.bits)) for operand in operands]
        values = [form.flush(value) for value in values] if flush else values
        if name == "div" and approximate == "approx":  # a * (1 / b), whose reciprocal underflows
            values[1] = np.where(np.abs(values[1]) > 2.0**126, values[1] * np.inf, values[1])
        result = function(*values)
        if mode == "rm" and name in _NEGATED:
            negated = function(*map(operator.mul, values, _NEGATED[name]))
            result = np.where((result == 0) & (negated == 0), -negated, result)
        if keeps_nan:
            result = np.where(np.isnan(values).any(axis=0), np.nan, result)
        result = form.flush_result(result, mode) if flush else result
        return form.encode(clamp(result) if clamp else result, mode).view(DTYPES[kind])

    return d.compute(run, *types)


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}


def comparison(d, kind):
    """The test of a `setp`. A packed type gives two results for each thread."""
    name, flush, form = d.expect(*_ORDERED, *_OPPOSITES), d.take("ftz"), format_of(kind)
    test = _ORDERED.get(name) or (lambda a, b: ~_ORDERED[_OPPOSITES[name]](a, b))
    if DTYPES[kind].kind == "f" and not flush:
        return test

    def value(operand):
        decoded = form.decode(operand.view(form.bits))
        return form.flush(decoded) if flush else decoded

    return lambda a, b: test(value(a), value(b))


@instruction("set")
def compare_to_mask(d):
    result, kind = d.type(), d.type()
    if not is_float(kind):
        raise UnsupportedError("the simulator knows `set` only on floats")
    test = comparison(d, kind)
    if is_float(result):
        return d.compute(
            lambda a, b: format_of(result).encode(test(a, b) * 1.0).view(DTYPES[result]),
            result,
            kind,
            kind,
        )
    part = np.int16 if kind.endswith("x2") else f"i{DTYPES[result].itemsize}"
    return d.compute(
        lambda a, b: (-test(a, b).astype(part)).view(DTYPES[result]), result, kind, kind
    )


@instruction("copysign")
def copy_sign(d):
    kind = d.type()
    return d.compute(lambda sign, magnitude: np.copysign(magnitude, sign), kind, kind, kind)


@instruction("testp")
def classify(d):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    tests["number"] = lambda a: a == a
    return d.compute(tests[d.expect(*tests)], "pred", d.type())
