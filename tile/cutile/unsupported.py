"""cuTile's names for Blackwell's features and NVIDIA's binary formats. Using one is an error."""

from __future__ import annotations

from typing import Any, NoReturn

from tile.dtypes import DType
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


class UnsupportedDType(DType):
    """It has a name and a width and can be compared, but nothing can be made of it."""

    def _refuse(cls) -> NoReturn:
        Unsupported(cls.name).refuse()

    kind = numpy = __numpy_dtype__ = property(_refuse)


def _dtype(name: str, bitwidth: int) -> DType:
    return UnsupportedDType(name, (), {"bitwidth": bitwidth})


MulticastArray = Unsupported("MulticastArray")
float4_e2m1fn = _dtype("float4_e2m1fn", 4)
float8_e5m3fnu = _dtype("float8_e5m3fnu", 8)
float8_e8m0fnu = _dtype("float8_e8m0fnu", 8)
foreign_pointer_dtype = Unsupported("foreign_pointer_dtype")
mma_scaled = Unsupported("mma_scaled")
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
