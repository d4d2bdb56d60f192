"""GPU kernels written as programs on whole tiles."""

from tile.annotations import (
    ArrayAnnotation,
    ByTarget,
    Constant,
    ConstantAnnotation,
    IndexedWithInt64,
    ListAnnotation,
    Scalar,
    ScalarInt64,
)
from tile.enums import MemoryOrder, MemoryScope, PaddingMode, RoundingMode
from tile.errors import (
    StaticException,
    TileAssertionError,
    TileBoundsError,
    TileCompilerExecutionError,
    TileCompilerTimeoutError,
    TileError,
    TileInternalError,
    TileRaceError,
    TileRecursionError,
    TileStaticAssertionError,
    TileStaticEvalError,
    TileSyntaxError,
    TileTypeError,
    TileUnsupportedFeatureError,
    TileValueError,
)
from tile.values import Tile
