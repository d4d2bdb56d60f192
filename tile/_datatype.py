"""A private module of cuTile's that TileGym imports from."""

from tile.dtypes import float8_e4m3fn
from tile.unsupported import float4_e2m1fn

__all__ = ["float4_e2m1fn", "float8_e4m3fn"]
