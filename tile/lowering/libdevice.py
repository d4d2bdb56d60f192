"""Finds NVIDIA's library of math functions, which only kernels that call it need."""

from __future__ import annotations

from pathlib import Path

from tile.errors import TileUnsupportedFeatureError

_DEFAULT_PLACE = Path("/usr/local/cuda/nvvm/libdevice/libdevice.10.bc")


def find_libdevice() -> Path:
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device"))
    except (RuntimeError, OSError):
        if _DEFAULT_PLACE.is_file():
            return _DEFAULT_PLACE
        raise TileUnsupportedFeatureError(
            "NVIDIA's libdevice, which holds math functions such as `sin`, was not found",
            hint="Install it with `pip install nvidia-nvvm`, or set CUDA_HOME to a CUDA toolkit.",
        ) from None
