"""A private module of cuTile's that TileGym imports from."""

from tile.enums import RoundingMode

__all__ = ["RoundingMode"]
