"""A private module of cuTile's that TileGym imports from."""

from tile.library.conversion import pack_to_bytes

__all__ = ["pack_to_bytes"]
