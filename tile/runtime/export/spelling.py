"""A kernel and examples of its arguments, as the command line spells them."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tile import dtypes
from tile.records.dtypes import find_record_dtype

_OPEN_EXTENT = 16  # of an example; it leaves every row aligned


def find_kernel(place: str) -> tuple[Any, Mapping[str, Any]]:
    """What `FILE.py:NAME` or `MODULE:NAME` names, and the globals beside it."""
    origin, _, name = place.rpartition(":")
    if not origin:
        raise ValueError(f"name the kernel as FILE.py:NAME or MODULE:NAME, not {place!r}")
    if origin.endswith(".py"):
        path = Path(origin).resolve(strict=True)
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location("__kernels__", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(origin)
    if not hasattr(getattr(module, name, None), "export"):
        raise ValueError(f"{origin} has no kernel named {name!r}")
    return getattr(module, name), vars(module)


def examples(texts: Sequence[str], scope: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional ones, and those written as NAME=VALUE."""
    positional, named = [], {}
    for text in texts:
        name, equals, rest = text.partition("=")
        is_named = equals and name.isidentifier()
        try:
            value = _value(ast.parse(rest if is_named else text, mode="eval").body, scope)
        except (SyntaxError, ValueError, TypeError, KeyError):
            raise ValueError(
                f"cannot read the argument {text!r}. Write an array as 'float16[:,:]', a scalar as "
                "'int64()', and a constant as a literal or a name from the kernel's module"
            ) from None
        if is_named:
            named[name] = value
        else:
            positional.append(value)
    return positional, named


def _value(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return scope[name] if name in scope else {x.name: x for x in dtypes.DTYPES}[name]
        case ast.Tuple(items):
            return tuple(_value(item, scope) for item in items)
        case ast.Call(kind, [], []):
            return np.zeros((), _numpy_dtype(_value(kind, scope)))[()]
        case ast.Subscript(kind, axes):
            shape = [
                _OPEN_EXTENT if ast.unparse(axis) == ":" else ast.literal_eval(axis)
                for axis in (axes.elts if isinstance(axes, ast.Tuple) else [axes])
            ]
            return np.empty(shape, _numpy_dtype(_value(kind, scope)))
    return ast.literal_eval(node)


def _numpy_dtype(kind: Any) -> np.dtype[Any]:
    if dtype := dtypes.find_dtype(kind) or find_record_dtype(kind):
        return dtype.numpy
    raise TypeError(kind)
