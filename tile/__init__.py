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
from tile.dtypes import DType, bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64, tfloat32, float8_e4m3fn, float8_e5m2
from tile.ops.folds import sum, prod, mean, max, min, any, all, argmax, argmin, cumsum, cumprod, reduce, scan
from tile.ops.arithmetic import add, sub, mul, fma, truediv, floordiv, mod, divmod, cdiv, wrapping_add, wrapping_sub, wrapping_mul, positive, negative, abs, minimum, maximum, clip
from tile.ops.bitwise import bitwise_and, bitwise_or, bitwise_xor, bitwise_not, bitwise_lshift, bitwise_rshift, popcount, count_leading_zeros, count_trailing_zeros
from tile.ops.comparisons import equal, not_equal, less, less_equal, greater, greater_equal, logical_not, isnan, isinf, isfinite, where, sign
from tile.ops.constructors import full, zeros, ones, arange, astile
from tile.ops.conversion import astype, bitcast, pack_to_bytes, unpack_from_bytes
from tile.ops.indexing import extract, insert, cat, flip, roll, take_along_axis
from tile.ops.mathematics import exp, exp2, sigmoid, log, log2, tanh, erf, sqrt, rsqrt, floor, ceil, trunc, round, atan2, expm1, log1p, log10, sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh
from tile.ops.matmul import mma, matmul
from tile.ops.powers import pow
from tile.ops.random import philox, random_uniform, random_normal
from tile.ops.shapes import reshape, expand_dims, broadcast_to, permute, transpose
from tile.ops.sorting import sort, argsort, topk
from tile.values import Tile
from tile.runtime.autotuning import autotune
from tile.runtime.device_array import DeviceArray, empty, empty_like, to_device
from tile.runtime.gpu import synchronize
from tile.runtime.kernel import kernel, launch
from tile.runtime.settings import compiler_timeout, current_device, device
from tile.runtime.timing import benchmark
from tile import tune
from tile import compilation
from tile.frontend.calls import function
from tile.frontend.static import (
    ensure_constant,
    static_assert,
    static_eval,
    static_exception,
    static_iter,
)
from tile.frontend.strings import print
from tile.ops.arrays import Array
from tile.ops.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from tile.ops.control import (
    bid,
    grid_dependency_control_launch_dependents,
    grid_dependency_control_wait,
    num_blocks,
)
from tile.ops.debug import assert_, assume_divisible_by, printf
from tile.ops.indexed import (
    Slice,
    gather,
    load_advanced_indexing,
    scatter,
    store_advanced_indexing,
)
from tile.ops.tiled import TiledView, in_bounds, load, num_tiles, store
from tile.unsupported import (
    MulticastArray,
    float4_e2m1fn,
    float8_e5m3fnu,
    float8_e8m0fnu,
    foreign_pointer_dtype,
    mma_scaled,
    multicast_array_from_torch_symmetric_memory,
    multicast_atomic_store_add,
    multicast_atomic_store_and,
    multicast_atomic_store_max,
    multicast_atomic_store_min,
    multicast_atomic_store_or,
    multicast_atomic_store_xor,
    multicast_store,
)
