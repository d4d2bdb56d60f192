"""Branches, calls and exits; printing and assertions."""

import re
import struct
import sys

import numpy as np

from ..block import STOP
from ..decoder import instruction, no_effect
from ..errors import TrapError, UnsupportedError, UsageError

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)([a-zA-Z%])")


def label(d, name):
    index = d.scope.find(name)
    if not isinstance(index, int):
        raise UnsupportedError(f"`{name}` is not a label")
    return d.program.starts[d.scope.function] + index


@instruction("bra")
def branch(d):
    d.take("uni")
    target = label(d, d.operands[0])
    return lambda block, lanes: target


@instruction("brx.idx")
def branch_by_table(d):
    d.take("uni")
    index = d.source(d.operands[0], "u32")
    targets = [label(d, name) for name in d.scope.find(d.operands[1])]

    def run(block, lanes):
        choices = index(block.registers)
        for choice in set(choices[lanes.index].tolist()):
            if choice >= len(targets):
                raise UsageError(f"the table has no target {choice}")
            block.resume(targets[choice], lanes.mask & (choices == choice))
        return STOP

    return run


def _return_address(d, function):
    key = f"return address of {function.name}"
    d.program.register_bits[key] = 32
    return key


def _frames(block):
    return block.spaces.local.bytes.reshape(block.size, -1)


def _slot(program, variable):
    return slice(program.addresses[variable], program.addresses[variable] + variable.size)


def _copy_parameters(block, threads, targets, sources):
    frames = _frames(block)
    for target, source in zip(targets, sources, strict=True):
        frames[threads, _slot(block.program, target)] = frames[
            threads, _slot(block.program, source)
        ]


def _call_operands(statement):
    """The variables that take a call's results, the callee's name, and its arguments."""
    operands = statement.parts()[2]
    results = operands.pop(0) if operands[0][0] == "(" else ""
    lists = (re.findall(r"[\w$%]+", text) for text in (results, "".join(operands[1:2])))
    results, arguments = ([statement.scope.find(name) for name in names] for names in lists)
    return results, operands[0], arguments


@instruction("call")
def call(d):
    d.take("uni")
    _, name, arguments = _call_operands(d.statement)
    if name in _SYSTEM_CALLS:
        return _system_call(_SYSTEM_CALLS[name], [_slot(d.program, a) for a in arguments])
    if name not in d.program.module.functions:
        raise UnsupportedError(f"the function `{name}` is not defined")
    callee = d.program.module.functions[name]
    key = _return_address(d, callee)

    def run(block, lanes):
        _copy_parameters(block, lanes.index, callee.parameters, arguments)
        block.registers[key] = np.where(lanes.mask, d.pc, block.registers[key])
        block.resume(d.program.starts[callee], lanes.mask)
        return STOP

    return run


@instruction("ret", "exit")
def leave(d):
    d.take("uni")
    function = d.scope.function
    key = _return_address(d, function)

    def end(block, lanes):
        block.exit(lanes.mask)
        return STOP

    def go_back(block, lanes):
        sites = block.registers[key]
        for site in set(sites[lanes.index].tolist()):
            mask = lanes.mask & (sites == site)
            results = _call_operands(d.program.statements[site])[0]
            _copy_parameters(block, mask, results, function.results)
            block.resume(site + 1, mask)
        return STOP

    return end if function.is_entry or d.name == "exit" else go_back


@instruction("trap")
def trap(d):
    def run(block, lanes):
        raise TrapError(f"thread {lanes.index[0]} trapped")

    return run


@instruction("nanosleep")
def sleep(d):
    d.type()

    def run(block, lanes):
        block.polled = True

    return run


@instruction("pmevent")
def performance_event(d):
    return no_effect


@instruction("griddepcontrol")
def grid_dependency(d):
    d.needs_hopper()
    d.expect("wait", "launch_dependents")
    return no_effect


class _ThreadMemory:
    """Generic addresses as one thread sees them."""

    def __init__(self, block, thread):
        self.spaces, self.thread = block.spaces, np.array([thread])

    def read(self, address, code):
        row = self.spaces.load("generic", np.array([address]), struct.calcsize(code), self.thread)
        return struct.unpack(code, row.tobytes())[0]

    def string(self, address):
        [(buffer, offsets, _)] = self.spaces.locate("generic", np.array([address]), 1, self.thread)
        return buffer.bytes[offsets[0] :].tobytes().partition(b"\0")[0].decode(errors="replace")


def _system_call(function, slots):
    def run(block, lanes):
        for thread in lanes.index:
            arguments = (int.from_bytes(_frames(block)[thread, slot], "little") for slot in slots)
            function(_ThreadMemory(block, thread), *arguments)

    return run


def _print(memory, template, position):
    def convert(match):
        nonlocal position
        options, length, letter = match.groups()
        if letter == "%":
            return "%"
        wide = length in ("l", "ll", "z") or letter in "sp"
        code = "d" if letter in "aAeEfFgG" else ("iq" if letter in "di" else "IQ")[wide]
        size = struct.calcsize(code)
        position += -position % size + size
        value = memory.read(position - size, code)
        value = memory.string(value) if letter == "s" else value
        return f"%{options}{letter}".replace("p", "#x") % value

    sys.stdout.write(_CONVERSION.sub(convert, memory.string(template)))


def _fail_assertion(memory, message, file, line, function, character_size):
    raise TrapError(f"{memory.string(file)}:{line}: Assertion `{memory.string(message)}` failed")


_SYSTEM_CALLS = {"vprintf": _print, "__assertfail": _fail_assertion}
