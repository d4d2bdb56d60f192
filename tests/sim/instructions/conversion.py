"""`cvt` between every pair of types, and `cvta` between address spaces."""

import numpy as np

from ..decoder import DTYPES, instruction
from ..floats import TO_INTEGER, odd_sum, redirect, two_sum
from ..memory import LOCAL_WINDOW, SHARED_WINDOW
from .floating import ROUNDINGS, format_of, is_float, rectify, saturate


@instruction("cvta")
def convert_address(d):
    sign = -1 if d.take("to") else 1
    window = np.int64(sign * {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}.get(d.space(), 0))
    d.expect("u64")
    return d.compute(lambda address: address + window, "s64", "s64")


@instruction("cvt")
def convert(d):
    to, source = d.type(), d.type()
    if is_float(to):
        return _to_float(d, to, source)
    dtype = DTYPES[to]
    if is_float(source):
        return d.compute(_float_to_integer(d, dtype, source), to, source)
    if not d.take("sat"):
        return d.compute(lambda a: a.astype(dtype), to, source)
    ranges = np.iinfo(dtype), np.iinfo(DTYPES[source])
    low, high = max(r.min for r in ranges), min(r.max for r in ranges)
    return d.compute(lambda a: np.clip(a, low, high).astype(dtype), to, source)


def _float_reader(source, flush):
    form = format_of(source)
    if flush and source == "f32":
        return lambda a: form.flush(form.decode(a.view(form.bits)))
    return lambda a: form.decode(a.view(form.bits))


def _float_to_integer(d, dtype, source):
    to_integer = TO_INTEGER[d.expect("rni", "rzi", "rmi", "rpi")[:2]]
    read, info = _float_reader(source, d.take("ftz")), np.iinfo(dtype)
    d.take("sat")  # it always saturates
    # A NaN gives zero, unless either side has 64 bits: then it gives the top bit alone.
    top_bit = np.array(1 << info.bits - 1, f"u{dtype.itemsize}").view(dtype)
    for_nan = top_bit if source == "f64" or info.bits == 64 else dtype.type(0)

    def run(a):
        x = to_integer(read(a))
        result = np.where(
            x >= float(info.max), dtype.type(info.max), np.maximum(x, info.min).astype(dtype)
        )
        return np.where(x == x, result, for_nan)

    return run


def _integer_reader(to, mode):
    def read(a):
        if a.itemsize < 8:
            return a.astype(np.float64)
        high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
        return redirect(*two_sum(high, low), mode) if to == "f64" else odd_sum(high, low)

    return read


def _to_float(d, to, source):
    form = format_of(to)
    mode, whole = d.take(*ROUNDINGS, "rna") or "rn", d.take("rni", "rzi", "rmi", "rpi")
    flush, finite = d.take("ftz"), bool(d.take("satfinite"))
    clamp = {"sat": saturate, "relu": rectify}.get(d.take("sat", "relu"))
    read = _float_reader(source, flush) if is_float(source) else _integer_reader(to, mode)

    def run(*operands):
        # Of two operands, the first goes to the upper half.
        x = read(operands[0] if len(operands) == 1 else np.array(operands[::-1]).T.ravel())
        x = TO_INTEGER[whole[:2]](x) if whole else x
        x = form.flush_result(x, mode) if flush and to == "f32" else x
        return form.encode(clamp(x) if clamp else x, mode, finite).view(DTYPES[to])

    return d.compute(run, to, *[source] * (2 if to.endswith("x2") and source == "f32" else 1))
