"""Functions made from generated source."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from types import CodeType, FunctionType
from typing import Any

from tile.interop.tracing import untraced


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tile launcher>", "exec")


def define(signature: str, body: Sequence[str], names: Mapping[str, Any]) -> FunctionType:
    """A function whose globals are `names`."""
    scope = dict(names)
    exec(_compiled("\n    ".join([f"def function({signature}):", *body])), scope)
    function: FunctionType = scope.pop("function")
    function.__code__ = function.__code__.replace()  # Python tunes code to one dict of globals
    return function


class Signature:
    """That of a kernel, after some `leading` parameters.

    Generated source calls the kernel's parameters v0, v1 and so on, so that no name of the user's
    can hide one of ours or a built-in. Callers see the real names.
    """

    def __init__(self, pyfunc: FunctionType, leading: Sequence[str], default: Any = None) -> None:
        """With a `default`, every parameter has that one in place of its own."""
        self._pyfunc, self.leading, self._default = pyfunc, leading, default
        parameters = inspect.signature(pyfunc, follow_wrapped=False).parameters.values()
        self._parameters = {f"v{index}": each for index, each in enumerate(parameters)}
        self.names = {variable: each.name for variable, each in self._parameters.items()}

    def forwarded(self) -> str:
        """The arguments with which one function of this signature calls another."""
        marks: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
        arguments = [
            (f"{each.name}=" if each.kind is each.KEYWORD_ONLY else marks.get(each.kind, "")) + name
            for name, each in self._parameters.items()
        ]
        return ", ".join([*self.leading, *arguments])

    def by_name(self) -> str:
        """A dict of the arguments."""
        return f"{{{', '.join(f'{name!r}: {variable}' for variable, name in self.names.items())}}}"

    def spreading(self, entry: FunctionType, body: Sequence[str]) -> FunctionType:
        """`entry`, which has that `body`, as a function of one tuple after the leading arguments.

        It shares the globals. Calling it is quicker than spreading the tuple at the call.
        """
        leading, count = ", ".join(self.leading), self._pyfunc.__code__.co_argcount
        lines = [f"if len(values) != {count}: return entry({leading}, *values)"]
        lines += [f"({''.join(f'{variable}, ' for variable in self.names)}) = values", *body]
        if count != len(self.names):
            lines = [f"entry({leading}, *values)"]
        entry.__globals__["entry"] = entry
        code = define(f"{leading}, values", lines, {}).__code__
        return untraced(FunctionType(code, entry.__globals__))

    def define(self, body: Sequence[str], names: Mapping[str, Any]) -> FunctionType:
        pyfunc = self._pyfunc
        leading = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in self.leading]
        own = [Parameter(name, each.kind) for name, each in self._parameters.items()]
        if not pyfunc.__code__.co_flags & inspect.CO_VARARGS:
            # Python's own message would count the leading parameters.
            count = pyfunc.__code__.co_argcount
            own.insert(count, Parameter("more", Parameter.VAR_POSITIONAL))
            message = f"{pyfunc.__name__}() takes {count} positional arguments, but was given more"
            body = [f"if more: raise TypeError({message!r})", *body]
        function = define(str(inspect.Signature(leading + own))[1:-1], body, names)
        renamed = (self.names.get(name, f"<{name}>") for name in function.__code__.co_varnames)
        function.__code__ = function.__code__.replace(co_varnames=tuple(renamed))
        function.__defaults__, function.__kwdefaults__ = pyfunc.__defaults__, pyfunc.__kwdefaults__
        if self._default is not None:
            function.__defaults__ = (self._default,) * pyfunc.__code__.co_argcount
            function.__kwdefaults__ = dict.fromkeys(self.names.values(), self._default)
        function.__qualname__ = pyfunc.__name__
        return untraced(function)
