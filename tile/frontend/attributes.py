"""Reading attributes in a kernel."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tile.dtypes import DType
from tile.errors import MissingAttributeError, StaticException, TileError, TileTypeError
from tile.frontend.classes import struct_with
from tile.frontend.containers import List
from tile.frontend.folding import folding
from tile.frontend.functions import Direct, Partial
from tile.frontend.host import admit
from tile.frontend.iteration import items_of
from tile.frontend.methods import methods_of
from tile.frontend.numpy_functions import numpy_method
from tile.frontend.objects import HostObject, PassedObject, class_of, target_of
from tile.library import folds
from tile.library.aggregates import is_dataclass_instance
from tile.library.builtin import Native, call
from tile.library.constants import describe, known
from tile.library.conversion import astype
from tile.library.hints import instead_of
from tile.library.matrices import diagonal
from tile.library.promotion import as_tile
from tile.library.records.complex_numbers import as_complex, conj
from tile.library.records.tiles import RecordTile, is_complex
from tile.library.values import Tile, running_axis

_DTYPE_ATTRIBUTES = ("name", "bitwidth", "itemsize")
_SCANS = folds.cumsum, folds.cumprod


def _running(scan: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, **options: call(scan, x, running_axis(x.shape, axis), **options)


# The methods of complex tiles, which are the operations of the same meaning.
_OF_COMPLEX: dict[str, Any] = {
    **{each.__name__: each for each in (folds.sum, folds.prod, folds.mean)},
    **{each.__name__: Direct(_running(each), each.__name__) for each in _SCANS},
    "diagonal": diagonal,
    "conj": conj,
    "conjugate": conj,
}


def get_attribute(owner: Any, name: str) -> Any:
    if method := methods_of(owner).get(name):
        return Partial(Direct(method, name), (owner,), {})
    if isinstance(owner, HostObject | PassedObject):
        return _of_object(owner, name)
    if is_complex(owner) and name in _OF_COMPLEX:
        return Partial(_OF_COMPLEX[name], (owner,), {})
    if isinstance(owner, int | float | complex) and name == "astype":
        return Partial(astype, (owner,), {})  # directly, so that a float keeps all its digits
    is_tiles = isinstance(owner, Tile) and hasattr(Tile, name)
    if not (isinstance(owner, Enum) or is_tiles) and _is_pythons(known(owner), name):
        member = getattr(known(owner), name)
        return Direct(folding(member, None), name) if callable(member) else member
    if isinstance(owner, ModuleType | type):
        return _of_namespace(owner, name)
    if isinstance(owner, complex):
        (owner,) = as_complex(owner)
    if isinstance(owner, Enum):
        if isinstance(vars(type(owner)).get(name), FunctionType | property):
            return _of_class(type(owner), owner, name)
        _require(owner, name, ["name", "value", *type(owner).__members__])
        return admit(getattr(owner, name), f"`{owner}.{name}`")
    if isinstance(owner, int | float):
        owner = as_tile(owner)
    may_be_numpys = isinstance(owner, Tile | np.ufunc) or is_complex(owner)
    if may_be_numpys and not hasattr(type(owner) if is_complex(owner) else Tile, name):
        if method := numpy_method(owner, name):
            return method
        if name == "tolist" and isinstance(owner, Tile):
            return Direct(lambda: _as_list(owner), name)
    if isinstance(owner, RecordTile):
        if name in owner.dtype.fields and name not in ("dtype", "shape", "ndim"):
            return owner[name]
        if struct := struct_with(owner, name):
            return _of_class(struct, owner, name)
        _require(owner, name, [*owner.dtype.fields, *vars(owner), *vars(RecordTile)])
    cls = type(owner)
    fields = (
        [each.name for each in dataclasses.fields(owner)] if is_dataclass_instance(owner) else []
    )
    fields += ("start", "stop", "step") if cls is slice else getattr(cls, "_fields", ())
    if isinstance(owner, Native):
        _require(owner, name, (each for each in (*fields, *dir(cls)) if not each.startswith("_")))
        return getattr(owner, name)
    is_users = fields or is_dataclass_instance(owner)
    _require(owner, name, [*fields, *dir(cls)] if is_users else methods_of(owner))
    if name in fields:
        return getattr(owner, name)
    return _of_class(cls, owner, name)


def _as_list(x: Tile) -> Any:
    return List(_as_list(row) for row in items_of(x)) if x.shape else x.item()


def _is_pythons(owner: object, name: str) -> bool:
    """Whether it is a member of a constant number or string, such as `bit_length`."""
    is_public = isinstance(owner, int | float | complex | str) and not name.startswith("_")
    return is_public and hasattr(owner, name)


def _of_object(owner: HostObject | PassedObject, name: str) -> Any:
    if name == "__class__":
        return class_of(owner)
    try:
        value = getattr(target_of(owner), name)
    except AttributeError:
        names = dir(owner.tile_target if isinstance(owner, HostObject) else owner.tile_class)
        raise _missing(owner, name, names) from None
    except TileError:
        raise
    except Exception as error:
        raise StaticException(f"reading `{name}` raised {type(error).__name__}: {error}") from error
    if isinstance(owner, PassedObject):
        return value  # it was admitted with the arguments
    if isinstance(value, MethodType) and value.__self__ is owner.tile_target:
        return MethodType(value.__func__, owner)
    return admit(value, f"the attribute `{name}`")


def _of_class(cls: type, owner: Any, name: str) -> Any:
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property):
        return call(member.fget, owner)
    if isinstance(member, FunctionType):
        return MethodType(member, owner)
    return cls if name == "__class__" else _of_namespace(cls, name)


def _of_namespace(owner: ModuleType | type, name: str) -> Any:
    if isinstance(owner, DType):
        _require(owner, name, _DTYPE_ATTRIBUTES)
    elif not hasattr(owner, name):
        _require(owner, name, dir(owner))
    return admit(getattr(owner, name), f"`{owner.__name__}.{name}`")


def _require(owner: object, name: str, names: Iterable[str]) -> None:
    names = list(names)
    if name not in names:
        raise _missing(owner, name, names)


def _missing(owner: object, name: str, names: list[str]) -> TileTypeError:
    from difflib import get_close_matches  # only mistakes need it

    is_ours = isinstance(owner, Native | DType) or getattr(owner, "__name__", "") == "tile"
    close = get_close_matches(name, names, n=1, cutoff=0.7)
    hint = (instead_of(name) if is_ours else "") or (f"Did you mean `{close[0]}`?" if close else "")
    return MissingAttributeError(f"{describe(owner)} has no attribute `{name}`", hint=hint)


def find_attribute(owner: Any, name: str, default: Any) -> Any:
    try:
        return get_attribute(owner, name)
    except MissingAttributeError as error:
        if error.loc:  # it comes from the code of a property
            raise
        return default
