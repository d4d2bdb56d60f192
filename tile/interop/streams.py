"""Streams of any library as driver handles. Here the legacy default stream is always 0."""

from __future__ import annotations

from typing import Any

DEFAULT = 0
LEGACY = 1  # how DLPack and the CUDA array interface spell the default stream
PER_THREAD = 2  # each thread has a stream of its own under this handle


def stream_handle(stream: Any) -> int:
    """The handle of a PyTorch, CuPy or Numba stream, one with `__cuda_stream__`, or an int."""
    handle = getattr(stream, "cuda_stream", None)
    if handle is None:
        handle = _other_handle(stream)
    return DEFAULT if handle == LEGACY else int(handle)


def _other_handle(stream: Any) -> int:
    if isinstance(stream, int) and not isinstance(stream, bool):
        if not 0 <= stream < 2**64:
            raise ValueError(f"{stream} is not a stream handle")
        return stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    library = type(stream).__module__.partition(".")[0]
    if "Stream" in type(stream).__name__ or library in ("cupy", "numba"):
        for name in ("ptr", "handle"):
            if hasattr(stream, name):
                handle = getattr(stream, name)
                return int(getattr(handle, "value", handle) or DEFAULT)
    if library == "cuda" and type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    raise TypeError(
        f"a {type(stream).__name__} is not a stream; pass a PyTorch, CuPy or Numba stream, "
        "an object with __cuda_stream__, an integer handle or None"
    )
