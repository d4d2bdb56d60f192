"""From one statement to a *step*: a closure `step(block, lanes)` that runs it for many threads.

A step returns None to go on, an instruction's index to jump, or STOP. Each family of
instructions registers a function that reads the modifiers and operands and builds the step.
A modifier that it leaves unread is an error, so nothing is ignored by accident.
"""

import re
import struct
from functools import cache, lru_cache, partial

import numpy as np

from .block import STOP, Lanes
from .errors import UnsupportedError, UsageError
from .parser import Register, Variable, split_operands

# How a value of each type is held. Floats that NumPy lacks are held as their bits.
DTYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("bus", "uui", strict=True)
    for size in (1, 2, 4, 8)
}
DTYPES |= {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
DTYPES |= dict.fromkeys(("e4m3", "e5m2"), DTYPES["b8"])
DTYPES |= dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), DTYPES["b16"])
DTYPES |= dict.fromkeys(("f16x2", "bf16x2", "tf32", "s16x2", "u16x2"), DTYPES["b32"])

SCOPES = ("cta", "cluster", "gpu", "sys")
_ADDRESS = re.compile(r"\[\s*([^\s+\]-]+)\s*(?:\+?\s*(-?\s*\w+))?\s*\]")
_BUILDERS = {}


def instruction(*names):
    """Register a builder for opcodes that begin with any of the dotted `names`."""

    def register(builder):
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def no_effect(block, lanes):
    return None


@cache
def _split_opcode(opcode):
    """The longest name that has a builder, then the modifiers."""
    words = opcode.split(".")
    known = (n for n in range(min(len(words), 5), 1, -1) if ".".join(words[:n]) in _BUILDERS)
    length = next(known, 1)
    return ".".join(words[:length]), *words[length:]


@lru_cache(maxsize=4096)
def parse_number(text):
    """An integer or a float literal; hexadecimal floats give their bits."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    try:
        return int(text.replace(" ", "").rstrip("U"), 0)
    except ValueError:
        try:
            return float(text)
        except ValueError:
            raise UnsupportedError(f"`{text}` is not declared") from None


def uniform(values, what):
    if np.count_nonzero(values != values[0]):
        raise UsageError(f"{what} differs between threads that must agree on it")
    return int(values[0])


class Decoder:
    def __init__(self, program, pc):
        self.program, self.pc = program, pc
        self.statement = program.statements[pc]
        self.scope = self.statement.scope
        self.guard, opcode, self.operands = self.statement.parts()
        self.name, *self.modifiers = _split_opcode(opcode)
        self.read, self.written = [], []  # the keys of the registers that are used

    def build(self):
        if self.name not in _BUILDERS:
            raise UnsupportedError("the simulator does not know this instruction")
        step = _BUILDERS[self.name](self)
        if self.modifiers:
            raise UnsupportedError(f"the simulator does not know .{self.modifiers[0]} here")
        return step

    def guarded(self, step):
        if self.guard is None:
            return step
        guard, following = self.source(self.guard, "pred"), self.pc + 1

        def run(block, lanes):
            mask = guard(block.registers) & lanes.mask
            count = np.count_nonzero(mask)
            if count == len(lanes.index):
                return step(block, lanes)
            target = step(block, Lanes(mask)) if count else None
            if target is None:
                return None
            if target != STOP:
                block.resume(target, mask)
            block.resume(following, lanes.mask & ~mask)
            return STOP

        return run

    # Modifiers

    def take(self, *options):
        """Remove and return the first modifier that is among `options`, if any is."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def expect(self, *options):
        modifier = self.take(*options)
        if modifier is None:
            raise UnsupportedError(f"expected one of .{', .'.join(options)}")
        return modifier

    def type(self):
        for modifier in self.modifiers:
            if modifier in DTYPES:
                self.modifiers.remove(modifier)
                return modifier
        raise UnsupportedError("expected a type that the simulator knows")

    def space(self):
        space = self.take(
            "global",
            "shared",
            "shared::cta",
            "shared::cluster",
            "local",
            "const",
            "param",
            "param::entry",
            "param::func",
        )
        return space.partition(":")[0] if space else "generic"

    def drop_cache_hints(self):
        if self.take("L2::cache_hint"):
            self.operands.pop()
        self.modifiers = [m for m in self.modifiers if not m.startswith(("L1::", "L2::"))]

    def needs_hopper(self, exactly=False):
        target = self.program.module.target
        if target != "sm_90a" and (exactly or target != "sm_90"):
            raise UsageError(f"this instruction is not available on {target}")

    # Operands

    @staticmethod
    def elements(operand):
        return split_operands(operand[1:-1]) if operand[0] in "{(" else [operand]

    def integer(self, operand):
        return parse_number(operand)

    def register(self, operand):
        register = self.scope.find(operand)
        if not isinstance(register, Register):
            raise UnsupportedError(f"`{operand}` is not a declared register")
        self.program.register_bits[register.key] = register.bits
        return register

    def is_register(self, operand):
        return isinstance(self.scope.find(operand), Register)

    def source(self, operand, type_name):
        """A function from the registers to the operand's value in every thread."""
        dtype = DTYPES[type_name]
        if operand[0] == "!":
            positive = self.source(operand[1:].strip(), type_name)
            return lambda registers: ~positive(registers)
        if operand[0] == "{":
            return self.source(operand[1:-1].strip(), type_name)
        found = self.scope.find(operand)
        if isinstance(found, Register):
            key, bits = self._sized_register(operand, found, dtype)
            self.read.append(key)
            if bits <= 8 * dtype.itemsize:
                return lambda held: x if (x := held[key]).dtype is dtype else x.view(dtype)
            wide, narrow = DTYPES[f"b{bits}"], DTYPES[f"b{8 * dtype.itemsize}"]
            return lambda registers: registers[key].view(wide).astype(narrow).view(dtype)
        if operand[0] == "%":
            return lambda registers: registers[operand].astype(dtype)
        number = (
            self.program.addresses[found] if isinstance(found, Variable) else parse_number(operand)
        )
        if isinstance(number, float):
            number = int.from_bytes(struct.pack({4: "f", 8: "d"}[dtype.itemsize], number), "little")
        constant = self.program.constant(number, dtype)
        return lambda registers: constant

    def target(self, operand, type_name):
        """A function `write(registers, lanes, values)`, given a value for every thread."""
        if operand == "_":
            return lambda registers, lanes, values: None
        dtype = DTYPES[type_name]
        key, bits = self._sized_register(operand, self.register(operand), dtype)
        self.written.append(key)
        wider = DTYPES[f"b{bits}"] if bits > 8 * dtype.itemsize else None

        def write(registers, lanes, values):
            if wider:
                values = values.view(dtype if dtype.kind == "i" else f"u{dtype.itemsize}").astype(
                    wider
                )
            if not lanes.whole:
                values = np.where(lanes.mask, values, registers[key].view(values.dtype))
            registers[key] = values

        return write

    def _sized_register(self, operand, register, dtype):
        self.program.register_bits[register.key] = register.bits
        if dtype.kind == "b":
            fits = register.bits == 1
        elif self.name in ("ld", "ldu", "st", "cvt"):
            fits = register.bits >= 8 * dtype.itemsize
        else:
            fits = register.bits == 8 * dtype.itemsize
        if not fits:
            raise UsageError(f"`{operand}` has {register.bits} bits, which does not suit its type")
        return register

    def sources(self, operand, type_name):
        """A reader of a vector operand, which gives an array [element, thread]."""
        readers = [self.source(element, type_name) for element in self.elements(operand)]
        return lambda registers: np.array([read(registers) for read in readers])

    def targets(self, operand, type_name):
        """A writer of a vector operand, which takes an array [element, active thread]."""
        writers = [self.target(element, type_name) for element in self.elements(operand)]
        size = self.program.size

        def write_all(registers, lanes, values):
            if len(lanes.index) < size:
                active, values = values, np.zeros((len(values), size), values.dtype)
                values[:, lanes.index] = active
            for write, value in zip(writers, np.ascontiguousarray(values), strict=True):
                write(registers, lanes, value)

        return write_all

    def address_parts(self, operand):
        match = _ADDRESS.fullmatch(operand)
        if not match:
            raise UnsupportedError(f"cannot parse the address `{operand}`")
        return match[1], parse_number(match[2] or "0")

    def address(self, operand, space="generic"):
        """A function from the registers and the active threads to their addresses, as int64."""
        base, offset = self.address_parts(operand)
        found = self.scope.find(base)
        narrow = isinstance(found, Register) and found.bits == 32
        if narrow and space not in ("shared", "local"):
            raise UsageError(f"`{base}` has 32 bits, too few for a {space} address")
        if isinstance(found, Variable) and space == "generic":
            offset += self.program.window(found)
        read = self.source(base, "s32" if narrow else "s64")
        offset = np.int64(offset)
        return lambda registers, threads: read(registers).take(threads) + offset

    def compute(self, function, result_type, *source_types):
        """The step for `d = function(a, b, ...)`."""
        if len(self.operands) != 1 + len(source_types):
            raise UnsupportedError(f"expected {1 + len(source_types)} operands")
        readers = list(map(self.source, self.operands[1:], source_types))
        write = self.target(self.operands[0], result_type)
        return partial(_STEPS.get(len(readers), _general), function, write, *readers)


# A partial of one of these is quicker to make than a closure, and most steps run only a few times.
def _unary(function, write, a, block, lanes):
    registers = block.registers
    write(registers, lanes, function(a(registers)))


def _binary(function, write, a, b, block, lanes):
    registers = block.registers
    write(registers, lanes, function(a(registers), b(registers)))


def _ternary(function, write, a, b, c, block, lanes):
    registers = block.registers
    write(registers, lanes, function(a(registers), b(registers), c(registers)))


def _general(function, write, *rest):
    *readers, block, lanes = rest
    write(block.registers, lanes, function(*(read(block.registers) for read in readers)))


_STEPS = {1: _unary, 2: _binary, 3: _ternary}
