"""cuTile's ahead-of-time interface, which is not supported. `kernel.compile` gives the PTX."""

from tile.unsupported import Unsupported


def __getattr__(name: str) -> Unsupported:
    if name.startswith("_"):
        raise AttributeError(name)
    return Unsupported(f"compilation.{name}")
