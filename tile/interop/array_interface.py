"""The CUDA array interface, version 3, in both directions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tile.interop.streams import DEFAULT, LEGACY
from tile.interop.view import ArrayView, row_major_strides


def import_interface(interface: Mapping[str, Any], owner: Any) -> ArrayView:
    missing = [key for key in ("shape", "typestr", "data") if key not in interface]
    if missing:
        raise TypeError(f"its __cuda_array_interface__ lacks {', '.join(missing)}")
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported; pass the data and the mask separately")
    stream = interface.get("stream")
    if stream == 0:
        raise ValueError("its __cuda_array_interface__ has stream 0, which the protocol forbids")

    dtype = _dtype(interface, owner)
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or row_major_strides(shape, dtype.itemsize)
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"its shape {shape} and strides {strides} describe no array")
    address, read_only = interface["data"]
    return ArrayView(
        int(address or 0),
        shape,
        tuple(map(int, strides)),
        dtype,
        owner,
        read_only=bool(read_only),
        stream=DEFAULT if stream == LEGACY else stream,
    )


def export_interface(view: ArrayView) -> dict[str, Any]:
    try:
        descr = view.dtype.descr
    except ValueError:  # fields that overlap or are out of order
        descr = [("", view.dtype.str)]
    return {
        "version": 3,
        "shape": view.shape,
        "strides": view.strides,
        "typestr": view.dtype.str,
        "descr": descr,
        "data": (view.address if view.size else 0, view.read_only),
        "stream": view.stream or LEGACY,
    }


def is_opaque(dtype: np.dtype[Any]) -> bool:
    """Whether it is plain bytes, as bfloat16 and float8 become in this protocol."""
    return dtype.type is np.void and dtype.names is None


def _dtype(interface: Mapping[str, Any], owner: Any) -> np.dtype[Any]:
    typestr = interface["typestr"]
    dtype = np.dtype("V1" if typestr[1:] == "f1" else typestr)
    if not is_opaque(dtype):
        return dtype
    declared = getattr(owner, "dtype", None)
    if isinstance(declared, np.dtype) and declared.itemsize == dtype.itemsize:
        return declared
    return _record(interface.get("descr") or (), dtype.itemsize)


def _record(descr: Sequence[Any], itemsize: int = 0) -> np.dtype[Any]:
    """`numpy.dtype(descr)` would turn the unnamed entries, which are padding, into fields."""
    names, formats, offsets, offset = [], [], [], 0
    for name, format, *shape in descr:
        field = np.dtype(format) if isinstance(format, str | tuple) else _record(format)
        field = np.dtype((field, shape[0])) if shape else field
        if name:
            names.append(name if isinstance(name, str) else name[1])
            formats.append(field)
            offsets.append(offset)
        offset += field.itemsize
    itemsize = itemsize or offset
    if not names:
        return np.dtype(f"V{itemsize}")
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
