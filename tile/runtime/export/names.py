"""The user's names and text in C, where they must mean nothing to the compiler."""

from __future__ import annotations

import ctypes
import os
import re

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
    decltype default defined delete do double dynamic_cast else enum errno explicit export extern
    false float for friend goto i386 if inline int linux long main mutable namespace new noexcept
    not not_eq nullptr offsetof operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    std stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    EOF NULL
"""
# What the compiler, the standard headers, the driver and our own code may have defined.
_RESERVED = re.compile(
    "|".join(_KEYWORDS.split())
    + r"|_.*|.*_t|U?INT\w*_(MIN|MAX|C|WIDTH)|(SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_\w+"
    + r"|(tile|TILE|atomic|ATOMIC|memory_order)_.*|cu[A-Z].*"
)


class Names:
    """The identifiers of one scope."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def add(self, wanted: str) -> str:
        """An identifier like `wanted` that is new here."""
        name = re.sub(r"[^A-Za-z0-9_]+", "_", wanted.removesuffix("]"))
        if not name or name[0].isdigit() or _RESERVED.fullmatch(name + "__"):
            name = f"x_{name}"
        while name in self._taken or _RESERVED.fullmatch(name):
            name += "_"
        self._taken.add(name)
        return name


def check_function_name(name: object) -> None:
    """It names two files and a symbol, which would silently replace one of the C library's."""
    if not isinstance(name, str):
        raise TypeError(f"the name must be a string, not {name!r}")
    if Names().add(name) != name:
        raise ValueError(f"{name!r} cannot name a C function; choose another with name=")
    if os.name == "posix" and hasattr(ctypes.CDLL(None), name):
        raise ValueError(f"the C library has its own {name!r}; choose another with name=")


def comment(text: str) -> str:
    """One line, which can neither end the comment that it stands in nor start another."""
    line = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?", r" \g<0>", line)


def string_literal(text: str) -> str:
    def escaped(match: re.Match[bytes]) -> bytes:
        return {b"\n": b"\\n", b"\t": b"\\t"}.get(match[0], b"\\%03o" % ord(match[0]))

    lines = text.encode().splitlines(keepends=True) or [b""]
    quoted = (b'"%s"' % re.sub(rb'[^ -~]|["\\?]', escaped, line) for line in lines)
    return b"\n".join(quoted).decode()
