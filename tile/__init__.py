"""GPU kernels written as programs on whole tiles."""

import importlib as _importlib
import typing as _typing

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
from tile.cutile import compilation
from tile.cutile.modules import add_modules as _add_cutile_modules
from tile.cutile.unsupported import (
    MulticastArray,
    foreign_pointer_dtype,
    multicast_array_from_torch_symmetric_memory,
    multicast_atomic_store_add,
    multicast_atomic_store_and,
    multicast_atomic_store_max,
    multicast_atomic_store_min,
    multicast_atomic_store_or,
    multicast_atomic_store_xor,
    multicast_store,
)
from tile.dtypes import (
    DType,
    bfloat16,
    bool_,
    find_dtype,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e5m3fnu,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tile.enums import MemoryOrder, MemoryScope, PaddingMode, RoundingMode
from tile.errors import (
    StaticException,
    TileAssertionError,
    TileBoundsError,
    TileCompilerExecutionError,
    TileCompilerTimeoutError,
    TileDeadlockError,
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
from tile.frontend.calls import function
from tile.frontend.static import (
    ensure_constant,
    static_assert,
    static_eval,
    static_exception,
    static_iter,
)
from tile.frontend.strings import print
from tile.interop.autograd import differentiable
from tile.library.assembly import inline_ptx
from tile.library.checks import assert_, assume_divisible_by, ensure_elementwise
from tile.library.constructors import arange, astile, full, ones, zeros
from tile.library.conversion import astype, bitcast, pack_to_bytes, unpack_from_bytes
from tile.library.derivatives import derivative
from tile.library.elementwise import arithmetic as _arithmetic
from tile.library.elementwise import bitwise as _bitwise
from tile.library.elementwise import comparisons as _comparisons
from tile.library.elementwise import mathematics as _mathematics
from tile.library.elementwise import powers as _powers
from tile.library.elementwise import special as _special
from tile.library.elementwise.arithmetic import *
from tile.library.elementwise.bitwise import *
from tile.library.elementwise.comparisons import *
from tile.library.elementwise.mathematics import *
from tile.library.elementwise.powers import *
from tile.library.elementwise.special import *
from tile.library.folds import (
    all,
    any,
    argmax,
    argmin,
    cumprod,
    cumsum,
    max,
    mean,
    min,
    prod,
    reduce,
    scan,
    sum,
)
from tile.library.grid import (
    bid,
    grid_dependency_control_launch_dependents,
    grid_dependency_control_wait,
    num_blocks,
    stream_k,
)
from tile.library.hints import instead_of as _instead_of
from tile.library.indexing import cat, extract, flip, insert, roll, take_along_axis
from tile.library.matmul import matmul, mma, mma_scaled
from tile.library.matrices import diagonal, outer, stack
from tile.library.memory import raw as _raw  # noqa: F401  (it registers `get_raw_memory`)
from tile.library.memory.arrays import Array
from tile.library.memory.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from tile.library.memory.indexed import (
    Slice,
    gather,
    load_advanced_indexing,
    scatter,
    store_advanced_indexing,
)
from tile.library.memory.tiled import TiledView, in_bounds, load, num_tiles, store
from tile.library.printing import printf
from tile.library.random import philox, random_normal, random_uniform
from tile.library.records.complex_numbers import angle, conj, imag, real
from tile.library.records.operations import replace
from tile.library.scattering import scatter_add
from tile.library.searching import searchsorted
from tile.library.shapes import broadcast_to, expand_dims, permute, reshape, transpose
from tile.library.sorting import argsort, sort, topk
from tile.library.values import Tile
from tile.records.dtypes import complex64, complex128
from tile.records.structs import Struct, struct
from tile.runtime.gpu import synchronize
from tile.runtime.kernel import kernel, launch
from tile.runtime.settings import checked, compiler_timeout, current_device, device
from tile.runtime.tracing.opaque import opaque

__version__ = "0.1.0"
_add_cutile_modules(__name__)

__all__ = [  # noqa: RUF022
    "Array", "ArrayAnnotation", "ArrayLayout",
    "ByTarget", "Constant", "ConstantAnnotation", "DType",
    "DeviceArray", "IndexedWithInt64", "ListAnnotation", "MemoryOrder", "MemoryScope",
    "MulticastArray", "PaddingMode", "RoundingMode", "Scalar", "ScalarInt64", "Slice",
    "StaticException", "Struct", "Tile", "TileAssertionError", "TileBoundsError",
    "TileCompilerExecutionError", "TileCompilerTimeoutError", "TileDeadlockError",
    "TileError", "TileInternalError",
    "TileRaceError", "TileRecursionError", "TileStaticAssertionError", "TileStaticEvalError",
    "TileSyntaxError", "TileTypeError", "TileUnsupportedFeatureError", "TileValueError",
    "TiledView", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "assert_",
    "assume_divisible_by", "astile", "astype", "atomic_add", "atomic_and", "atomic_cas",
    "atomic_max", "atomic_min", "atomic_or", "atomic_xchg", "atomic_xor", "autotune", "benchmark",
    "bfloat16", "bid", "bitcast", "bool_", "broadcast_to", "cat", "checked", "compilation",
    "compiler_timeout", "cumprod", "cumsum", "current_device", "device",
    "derivative", "differentiable", "empty", "empty_like",
    "ensure_constant", "ensure_elementwise",
    "expand_dims", "extract", "find_dtype", "flip", "float16", "float32",
    "float4_e2m1fn", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e5m3fnu", "float8_e8m0fnu",
    "foreign_pointer_dtype", "full", "function", "gather",
    "grid_dependency_control_launch_dependents", "grid_dependency_control_wait", "in_bounds",
    "inline_ptx", "insert", "int16", "int32", "int64", "int8", "kernel", "launch", "load",
    "load_advanced_indexing", "locate", "matmul", "max", "mean", "min", "mma", "mma_scaled",
    "multicast_array_from_torch_symmetric_memory", "multicast_atomic_store_add",
    "multicast_atomic_store_and", "multicast_atomic_store_max", "multicast_atomic_store_min",
    "multicast_atomic_store_or", "multicast_atomic_store_xor", "multicast_store", "num_blocks",
    "num_tiles", "ones", "opaque", "pack_to_bytes", "permute", "philox", "print", "printf", "prod",
    "random_normal", "random_uniform", "reduce", "replace", "reshape", "roll", "scan", "scatter",
    "scatter_add",
    "scratch", "sort", "static_assert", "static_eval", "static_exception", "static_iter", "store",
    "store_advanced_indexing", "struct", "sum", "synchronize", "take_along_axis", "tfloat32",
    "to_device", "topk", "transpose", "tune", "uint16", "uint32", "uint64", "uint8",
    "unpack_from_bytes", "zeros",
    "angle", "complex128", "complex64", "conj", "diagonal", "imag", "outer", "real", "searchsorted",
    "stack", "stream_k",
]  # fmt: skip
__all__ += _arithmetic.__all__
__all__ += _bitwise.__all__
__all__ += _comparisons.__all__
__all__ += _mathematics.__all__
__all__ += _powers.__all__
__all__ += _special.__all__

if _typing.TYPE_CHECKING:
    from tile import kernels as kernels
    from tile import tune
    from tile.runtime.arrays.device_array import DeviceArray, asarray, empty, empty_like, to_device
    from tile.runtime.arrays.locating import ArrayLayout, locate
    from tile.runtime.arrays.scratch import scratch
    from tile.runtime.tuning.autotuning import autotune
    from tile.runtime.tuning.timing import benchmark
else:
    # What a plain launch does not need is loaded on first use, which keeps `import tile` quick.
    _HOMES = {
        "autotune": "tile.runtime.tuning.autotuning",
        "benchmark": "tile.runtime.tuning.timing",
        **dict.fromkeys(["ArrayLayout", "locate"], "tile.runtime.arrays.locating"),
        "scratch": "tile.runtime.arrays.scratch",
        **dict.fromkeys(
            ["DeviceArray", "asarray", "empty", "empty_like", "to_device"],
            "tile.runtime.arrays.device_array",
        ),
    }

    def __getattr__(name):
        if name in ("kernels", "tune"):
            return _importlib.import_module(f"tile.{name}")
        if name not in _HOMES:
            raise AttributeError(
                f"module 'tile' has no attribute {name!r}. {_instead_of(name)}".removesuffix(". ")
            )
        globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "kernels"]
