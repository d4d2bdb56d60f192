"""Host functions that Python calls directly, as it does those of a C extension."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tile.runtime.host.machine_code import machine_code
from tile.runtime.host.writer import BYTES_OFFSET, WORD, HostWriter, address_of
from tile.runtime.terms import Number, Term

# Where an object's own fields start. Those of floats and of NumPy's scalars are their values.
BODY = object.__basicsize__
_TYPE, _ITEMS = BODY - WORD, tuple.__basicsize__
_FAST_CALL, _NAME = 0x80, b"launcher"

# The name of an attribute, or a function to apply.
Step = str | Callable[[Any], Any]


@cache
def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


class PythonWriter(HostWriter):
    """A function of `count` positional arguments. Terms that stand for objects are pointers.

    Each reference that it obtains is dropped when it returns, so code in a loop may obtain none.
    Where Python raises, it jumps to the label `on_error`, which at first passes the error on.
    """

    def __init__(self, count: int) -> None:
        super().__init__(3)
        own, self.argument_vector, given = self.parameters
        self.table_address = self.item(own, 0) + BYTES_OFFSET
        self._objects: list[Any] = []
        self._references: list[Term] = []
        self._result = self.variable()
        self.on_error = self.exit = self.label()
        self.jump(self.exit, given != count)  # which Python reports as a SystemError
        self.arguments = [self.load(self.argument_vector + WORD * i) for i in range(count)]

    def object(self, value: Any) -> Term:
        self._objects.append(value)
        return self.constant(id(value))

    def api(self, name: str, *arguments: Number, size: int = WORD) -> Term:
        """A function of Python's C interface."""
        return self.call(self.constant(_address(name)), *arguments, size=size)

    def owned(self, reference: Term) -> Term:
        """A new reference, or null after an error."""
        self._references.append(variable := self.variable())
        self.store(variable, reference)
        self.jump(self.on_error, reference == 0)
        return reference

    def kept(self, borrowed: Term) -> Term:
        self.api("Py_IncRef", borrowed)
        return self.owned(borrowed)

    def type_of(self, value: Term) -> Term:
        return self.load(value + _TYPE)

    def is_none(self, value: Term) -> Number:
        return value == self.object(None)

    def length(self, items: Term) -> Term:
        """Of a tuple."""
        return self.load(items + BODY)

    def item(self, items: Term, index: Number) -> Term:
        """Of a tuple that is long enough."""
        return self.load(items + _ITEMS + WORD * index)

    def tuple_of(self, items: Sequence[Term]) -> Term:
        made = self.owned(self.api("PyTuple_New", len(items)))
        for index, item in enumerate(items):
            self.put(made, index, item)
        return made

    def put(self, new_tuple: Term, index: Number, item: Term) -> None:
        self.api("Py_IncRef", item)
        self.store(new_tuple + _ITEMS + WORD * index, item)

    def invoke(self, function: Term, *arguments: Term) -> Term:
        return self.owned(self.invoke_unowned(function, *arguments))

    def invoke_unowned(self, function: Term, *arguments: Term) -> Term:
        return self.api(
            "PyObject_Vectorcall", function, self.array([*arguments]), len(arguments), 0
        )

    def follow(self, value: Term, steps: Sequence[Step]) -> Term:
        for step in steps:
            if isinstance(step, str):
                value = self.owned(self.api("PyObject_GetAttr", value, self.object(step)))
            else:
                value = self.invoke(self.object(step), value)
        return value

    def equals(self, value: Term, expected: Any) -> Number:
        known, answer = self.object(expected), self.variable()
        with self.when(value != known):
            differs = self.api("PyObject_RichCompareBool", value, known, 3, size=4)  # Py_NE
            self.jump(self.on_error, differs < 0)
            self.store(answer, differs)
        return self.load(answer) == 0

    def integer(self, value: Term, on_overflow: str) -> Term:
        """Whatever has `__index__`, as a signed word."""
        overflow = self.variable()
        word = self.api("PyLong_AsLongLongAndOverflow", value, overflow)
        with self.when(word == -1):
            self.jump(self.on_error, self.api("PyErr_Occurred"))
            self.jump(on_overflow, self.load(overflow, 4))
        return word

    def unsigned(self, value: Term) -> Term:
        """The lowest 64 bits of an int that we made."""
        return self.api("PyLong_AsUnsignedLongLongMask", value)

    def boxed(self, word: Number) -> Term:
        return self.owned(self.api("PyLong_FromLongLong", word))

    def give(self, result: Term) -> None:
        """Return a borrowed reference."""
        self.api("Py_IncRef", result)
        self.store(self._result, result)
        self.jump(self.exit)

    def pass_on(self, function: Any) -> None:
        """Return what `function` does for the same arguments."""
        arguments = self.argument_vector, len(self.arguments), 0
        self.store(self._result, self.api("PyObject_Vectorcall", self.object(function), *arguments))
        self.jump(self.exit)

    def finish(self) -> Callable[..., Any]:
        self.place(self.exit)
        for variable in self._references:
            self.api("Py_DecRef", self.load(variable))  # which takes null too
        self.leave(self.load(self._result))

        code = machine_code(self.text())
        method = struct.pack("4Q", address_of(_NAME), code.address, _FAST_CALL, 0)
        # The garbage collector empties neither tuples nor bytes, so these outlive the function.
        own = self.packed_table(), method, code, tuple(self._objects)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return make(_address("PyCFunction_NewEx"))(address_of(method), id(own), None)  # type: ignore[no-any-return]
