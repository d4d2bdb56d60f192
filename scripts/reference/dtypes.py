"""Finds the dtypes that an operation takes and gives, by trying each."""

import inspect

import tile
from tile.dtypes import DTYPES, Kind
from tile.frontend import Placeholder, translate
from tile.ir.types import ArrayType
from tile.library.builtin import builtin, call

EVERY = [*DTYPES, tile.complex64, tile.complex128]
FAMILIES = {
    "bool": [tile.bool_],
    "integers": [each for each in DTYPES if each.kind in Kind.INTEGER],
    "floats": [each for each in DTYPES if each.kind is Kind.FLOAT],
    "storage floats": [each for each in DTYPES if each.kind is Kind.RESTRICTED],
    "complex": EVERY[-2:],
}
_TILES = {"x", "y", "z", "x1", "x2", "update", "expected", "desired", "value"}
_OTHERS = {"axis": 0, "shift": 1, "k": 1, "cond": True, "axes": (1, 0)}


def _required(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


def can_try(function):
    return set(_required(function)) <= {"array", "indices", *_TILES, *_OTHERS}


def _results(function):
    """For each dtype that it takes, that of its first result."""
    results = {}

    @builtin
    def try_each(arrays):
        indices = tile.zeros((2, 2), tile.int32)
        for dtype, array in zip(EVERY, arrays, strict=True):
            given = dict.fromkeys(_TILES, call(tile.ones, (2, 2), dtype)) | _OTHERS
            given |= {"array": array, "indices": indices}
            try:
                result = call(function, *(given[name] for name in _required(function)))
            except tile.TileTypeError:
                continue
            first = result[0] if isinstance(result, tuple) else result
            results[dtype] = dtype if first is None else first.dtype

    def kernel(arrays):
        try_each(arrays)

    translate(kernel, [tuple(Placeholder(ArrayType(each, 1)) for each in EVERY)])
    return results


def _name(dtype):
    return getattr(dtype, "label", dtype.name).removesuffix("_")


def _listed(dtypes):
    names = []
    for family, members in FAMILIES.items():
        present = [each for each in members if each in dtypes]
        names += [family] if present == members else map(_name, present)
    return "any" if len(dtypes) == len(EVERY) else ", ".join(names)


def describe_dtypes(function):
    groups = {}
    results = _results(function)
    is_fixed = len(set(results.values())) == 1
    for dtype, result in results.items():
        if dtype == result and not is_fixed:
            outcome = "the same"
        elif dtype in FAMILIES["complex"] and result.itemsize * 2 == dtype.itemsize:
            outcome = "the dtype of its parts" if result.kind is Kind.FLOAT else _name(result)
        else:
            outcome = _name(result)
        groups.setdefault(outcome, []).append(dtype)
    assert groups, f"{function.__name__} took no dtype"
    return "; ".join(f"{_listed(dtypes)} → {outcome}" for outcome, dtypes in groups.items()) + "."
