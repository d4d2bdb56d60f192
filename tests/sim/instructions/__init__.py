"""The instruction set, a family to a module. Importing a module registers its instructions."""

from . import (
    access,
    barriers,
    clusters,
    control,
    conversion,
    copies,
    floating,
    integer,
    matrix,
    warp,
    wgmma,
)

__all__ = [
    "access",
    "barriers",
    "clusters",
    "control",
    "conversion",
    "copies",
    "floating",
    "integer",
    "matrix",
    "warp",
    "wgmma",
]
