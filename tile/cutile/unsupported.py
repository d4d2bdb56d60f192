"""cuTile's names for multicast, foreign pointers and NVIDIA's binary formats. None can be used."""

from __future__ import annotations

from typing import Any, NoReturn

from tile.errors import TileUnsupportedFeatureError


class Unsupported:
    """A name that can be imported, but not called, looked into or used in a kernel."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self) -> NoReturn:
        raise TileUnsupportedFeatureError(f"tile.{self._name} is not supported")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<unsupported tile.{self._name}>"


MulticastArray = Unsupported("MulticastArray")
foreign_pointer_dtype = Unsupported("foreign_pointer_dtype")
multicast_array_from_torch_symmetric_memory = Unsupported(
    "multicast_array_from_torch_symmetric_memory"
)
multicast_atomic_store_add = Unsupported("multicast_atomic_store_add")
multicast_atomic_store_and = Unsupported("multicast_atomic_store_and")
multicast_atomic_store_max = Unsupported("multicast_atomic_store_max")
multicast_atomic_store_min = Unsupported("multicast_atomic_store_min")
multicast_atomic_store_or = Unsupported("multicast_atomic_store_or")
multicast_atomic_store_xor = Unsupported("multicast_atomic_store_xor")
multicast_store = Unsupported("multicast_store")
