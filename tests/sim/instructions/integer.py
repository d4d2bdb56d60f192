"""Integer arithmetic, logic, bit fields, comparisons and moves."""

import numpy as np

from ..decoder import DTYPES, instruction
from ..errors import UnsupportedError
from . import floating

_CARRY = "carry flag"
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal}
_COMPARISONS |= dict.fromkeys(("lt", "lo"), np.less) | dict.fromkeys(("le", "ls"), np.less_equal)
_COMPARISONS |= dict.fromkeys(("gt", "hi"), np.greater) | dict.fromkeys(
    ("ge", "hs"), np.greater_equal
)


def _bits(type_name):
    return 8 * DTYPES[type_name].itemsize


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


def _remainder(a, b):
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


def _divide(a, b):
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _multiply_wide(a, b):
    wide = f"{a.dtype.kind}{2 * a.itemsize}"
    return a.astype(wide) * b.astype(wide)


def _multiply_high(a, b):
    if a.itemsize < 8:
        return (_multiply_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = _unsigned(a), _unsigned(b), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    other = (x & low) * (y >> 32) + (middle & low)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
}
_PRODUCTS = {"lo": np.multiply, "hi": _multiply_high, "wide": _multiply_wide}


@instruction(*_ARITHMETIC, "mul", "mad", "addc", "subc", "madc")
def arithmetic(d):
    kind = d.type()
    if floating.is_float(kind):
        return floating.arithmetic(d, kind)
    if "cc" in d.modifiers or d.name in ("addc", "subc", "madc"):
        return _with_carry(d, kind)
    if d.name in _ARITHMETIC:
        function = _ARITHMETIC[d.name]
        if d.name in ("min", "max") and d.take("relu"):
            function = _rectified(function)
        if kind.endswith("x2"):
            function = _on_halves(function, DTYPES[kind[:3]])
        arity = {"abs": 1, "neg": 1, "sad": 3}.get(d.name, 2)
        return d.compute(function, kind, *[kind] * arity)
    half = d.expect(*_PRODUCTS)
    multiply, result = _PRODUCTS[half], f"{kind[0]}{2 * _bits(kind)}" if half == "wide" else kind
    if d.name == "mul":
        return d.compute(multiply, result, kind, kind)
    return d.compute(lambda a, b, c: multiply(a, b) + c, result, kind, kind, result)


def _rectified(function):
    return lambda a, b: np.maximum(function(a, b), 0)


def _on_halves(function, dtype):
    return lambda a, b: function(a.view(dtype), b.view(dtype)).view(np.uint32)


def _with_carry(d, kind):
    multiply = _PRODUCTS[d.expect("lo", "hi")] if d.name.startswith("mad") else None
    uses_carry, sets_carry = d.name.endswith("c"), d.take("cc")
    readers = [d.source(operand, kind) for operand in d.operands[1:]]
    write = d.target(d.operands[0], kind)
    d.program.register_bits[_CARRY] = 1

    def run(block, lanes):
        registers = block.registers
        *factors, b = (read(registers) for read in readers)
        a, b = _unsigned(multiply(*factors) if multiply else factors[0]), _unsigned(b)
        carry = registers[_CARRY] & uses_carry
        if d.name.startswith("sub"):
            result, overflow = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            overflow = (result < a) | ((result == a) & carry)
        write(registers, lanes, result)
        if sets_carry:
            registers[_CARRY] = np.where(lanes.mask, overflow, registers[_CARRY])

    return run


@instruction("mul24")
def multiply_24(d):
    kind, shift = d.type(), {"lo": 0, "hi": 16}[d.expect("lo", "hi")]

    def multiply(a, b):
        return (_multiply_wide(a << 8 >> 8, b << 8 >> 8) >> shift).astype(a.dtype)

    return d.compute(multiply, kind, kind, kind)


@instruction(*_LOGIC)
def logic(d):
    kind = d.type()
    return d.compute(_LOGIC[d.name], kind, kind, kind)


@instruction("not")
def invert(d):
    kind = d.type()
    return d.compute(np.invert, kind, kind)


@instruction("lop3")
def three_input_logic(d):
    kind, table = d.type(), d.integer(d.operands.pop())

    def look_up(a, b, c):
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return d.compute(look_up, kind, kind, kind, kind)


@instruction("shl", "shr")
def shift(d):
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    kind = d.type()
    function, dtype = np.left_shift if d.name == "shl" else np.right_shift, DTYPES[kind]
    if d.is_register(d.operands[2]):
        return d.compute(
            lambda a, n: function(a, np.minimum(n, 64).astype(dtype)), kind, kind, "u32"
        )
    d.operands[2] = str(min(d.integer(d.operands[2]) % 2**32, 64))
    return d.compute(function, kind, kind, kind)


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


@instruction("shf")
def funnel_shift(d):
    left, wraps, kind = d.expect("l", "r") == "l", d.expect("wrap", "clamp") == "wrap", d.type()

    def funnel(low, high, amount):
        amount = amount & 31 if wraps else np.minimum(amount, 32)
        return (_joined(low, high) >> (32 - amount if left else amount)).astype(np.uint32)

    return d.compute(funnel, kind, kind, kind, "u32")


@instruction("prmt")
def permute_bytes(d):
    kind = d.type()

    def permute(low, high, selectors):
        pool, result = _joined(low, high), np.zeros_like(low)
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (pool >> (selector & 7) * 8).astype(np.uint32) & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * i
        return result

    if d.is_register(d.operands[3]):
        return d.compute(permute, kind, kind, kind, kind)
    selectors = d.integer(d.operands.pop())
    picks = np.array([selectors >> 4 * i & 7 for i in range(4)])
    signs = np.array([7 * (selectors >> 4 * i + 3 & 1) for i in range(4)], np.int8)

    def pick(low, high):
        chosen = _joined(low, high).view(np.int8).reshape(-1, 8).take(picks, axis=1)
        return (chosen >> signs if selectors & 0x8888 else chosen).view(np.uint32)[:, 0]

    return d.compute(pick, kind, kind, kind)


@instruction("bfe")
def extract_field(d):
    kind = d.type()
    bits = _bits(kind)

    def extract(a, start, length):
        start, length = (
            (start & 255).astype(a.dtype),
            np.minimum(length & 255, bits).astype(a.dtype),
        )
        return (a >> start << bits - length >> bits - length) * (length != 0)

    return d.compute(extract, kind, kind, "u32", "u32")


@instruction("bfi")
def insert_field(d):
    kind = d.type()

    def insert(field, base, start, length):
        mask = ~(~np.zeros_like(base) << (length & 255)) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return d.compute(insert, kind, kind, kind, "u32", "u32")


def _bit_length(x):
    x = _unsigned(x)
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | x >> distance
    return np.bitwise_count(x).astype(np.uint32)


@instruction("popc", "clz")
def count_bits(d):
    kind = d.type()
    if d.name == "popc":
        return d.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", kind)
    return d.compute(lambda a: 8 * a.itemsize - _bit_length(a), "u32", kind)


@instruction("bfind")
def find_top_bit(d):
    kind, as_shift = d.type(), d.take("shiftamt")

    def find(a):
        length = _bit_length(np.where(a < 0, ~a, a))
        return (
            np.where(length != 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1
        )

    return d.compute(find, "u32", kind)


@instruction("brev")
def reverse_bits(d):
    def reverse(a):
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(
            a.dtype
        )

    kind = d.type()
    return d.compute(reverse, kind, kind)


@instruction("selp")
def select(d):
    kind = f"b{_bits(d.type())}"
    return d.compute(lambda a, b, chosen: np.where(chosen, a, b), kind, kind, kind, "pred")


@instruction("setp")
def compare(d):
    kind = d.type()
    if floating.is_float(kind):
        test = floating.comparison(d, kind)
    else:
        test = _COMPARISONS[d.expect(*_COMPARISONS)]
    combine = _LOGIC.get(d.take(*_LOGIC))
    if not combine and "|" not in d.operands[0]:
        return d.compute(test, "pred", kind, kind)
    a, b = (d.source(operand, kind) for operand in d.operands[1:3])
    extra = d.source(d.operands[3], "pred") if combine else None
    writers = [d.target(name.strip(), "pred") for name in d.operands[0].split("|")]

    def run(block, lanes):
        registers = block.registers
        outcome = test(a(registers), b(registers))
        pair = (outcome[::2], outcome[1::2]) if kind.endswith("x2") else (outcome, ~outcome)
        pair = [combine(value, extra(registers)) for value in pair] if combine else pair
        for write, value in zip(writers, pair, strict=False):
            write(registers, lanes, value.copy())

    return run


@instruction("mov")
def move(d):
    kind = d.type()
    targets, sources = (d.elements(operand) for operand in d.operands)
    if len(targets) == len(sources) == 1:
        return d.compute(lambda a: a, kind, kind)
    if min(len(targets), len(sources)) > 1:
        raise UnsupportedError("a move between two vectors")
    part = f"b{_bits(kind) // max(len(targets), len(sources))}"
    if len(sources) > 1:
        d.operands[1:] = sources
        return d.compute(
            lambda *parts: np.array(parts).T.ravel().view(DTYPES[kind]),
            kind,
            *[part] * len(sources),
        )
    read, writers = d.source(sources[0], kind), [d.target(name, part) for name in targets]

    def unpack(block, lanes):
        parts = read(block.registers).view(DTYPES[part]).reshape(-1, len(writers)).T.copy()
        for write, values in zip(writers, parts, strict=True):
            write(block.registers, lanes, values)

    return unpack
