"""The contract with the launcher: what the back end may assume, and what it hands back.

This module is plain data and loads no LLVM, so a cached program can be launched without it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tile.dtypes import DType

VECTOR_BYTES = 16  # the widest access, and so the largest divisor worth knowing
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
SLIDE_STRIDES = 1 << 4, 1 << 34  # in bytes. Each axis takes 30 bits of a 64-bit offset
MAX_SLOTS = 8  # of a ring
LARGEST_CLUSTER = 8  # that every card can place


@dataclass(frozen=True)
class ScalarFacts:
    """What holds for an integer argument in every launch of one compiled kernel."""

    divisor: int = 1
    is_positive: bool = False
    is_one: bool = False  # strides are often passed as arguments


@dataclass(frozen=True)
class ArrayFacts:
    """What holds for an array argument, or for every item of a list, in every such launch.

    Divisors are powers of two up to `VECTOR_BYTES`. Those of addresses and strides count bytes,
    and may be less than the item size: fields of packed records are misaligned.
    """

    base_divisor: int
    stride_divisors: tuple[int, ...]
    extent_divisors: tuple[int, ...]
    contiguous_axis: int | None  # its stride is the item size
    is_regular: bool  # not empty, every stride in (0, 2^40), every extent below 2^30
    alias_group: int  # arguments whose bytes may overlap share a group


@dataclass(frozen=True)
class Demands:
    """The options of `@tile.kernel` that the compiler must obey, or refuse with its reason."""

    warps: int | None = None  # that compute; a producer's come on top
    stages: int | None = None  # slots of each ring in a loop
    blocks_per_sm: int | None = None
    cluster: int | None = None  # blocks that share the work of one of the user's
    # The rest are only advice.
    multicast: int | tuple[int, ...] | None = None  # blocks that share loads, or so many by axis
    workspace: int | None = None  # the position of the parameter that `stream_k` was given

    @property
    def blocks_in_cluster(self) -> int:
        return self.cluster or 1


@dataclass(frozen=True)
class Specialisation:
    arguments: tuple[ScalarFacts | ArrayFacts, ...]  # one per parameter of the function
    large_grid: bool = False  # the grid's second or third extent exceeds the hardware's 65535
    # No multiprocessor gets a second block. Any program is right either way, and few differ.
    has_few_blocks: bool = False


@dataclass(frozen=True)
class ScalarSlot:
    parameter: int
    dtype: DType

    @property
    def size(self) -> int:
        """In bytes, as for every slot."""
        return self.dtype.itemsize


@dataclass(frozen=True)
class AddressSlot:
    """64 bits: an array's first element, or a list's table in device memory.

    A table has a row of 64-bit words per item: its address, its extents, its byte strides.
    """

    parameter: int

    size = 8


@dataclass(frozen=True)
class ExtentSlot:
    """An array's extent, or a list's length (axis 0), as `dtype`."""

    parameter: int
    axis: int
    dtype: DType

    @property
    def size(self) -> int:
        return self.dtype.itemsize


@dataclass(frozen=True)
class StrideSlot:
    """An array's stride in bytes, as int64."""

    parameter: int
    axis: int

    size = 8


@dataclass(frozen=True)
class GridSlot:
    """An extent of the grid that the user asked for, as int32."""

    axis: int

    size = 4


@dataclass(frozen=True)
class TensorMapSlot:
    """A tiled tensor map by value: 128 bytes, aligned to 64. Elements outside read as zero.

    `axes` lists the array's axes from the contiguous one outwards, and `box` follows that order.
    The map's elements are unsigned integers of the array's item size, unless a reduction needs
    to know their `element`. If that is tfloat32, loads round float32 to nearest even.

    A box can be cut short anywhere along `clipped_axis`. The map is then only one box long on that
    axis, so a box that starts at `box - n` has `n` elements. Two last axes, with `SLIDE_STRIDES`,
    add any offset to the address, which wraps at 64 bits. Axes on which the box has one element
    are part of that offset, and not in `axes`. The map itself must not start before the array:
    the card touches that address when a box is wholly outside.

    For a list, the parameter is instead 64 bits: the address of a map for each item.
    """

    parameter: int
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    element: DType | None = None
    clipped_axis: int | None = None
    is_list: bool = False

    @property
    def size(self) -> int:
        return 8 if self.is_list else TENSOR_MAP_BYTES


Slot = ScalarSlot | AddressSlot | ExtentSlot | StrideSlot | GridSlot | TensorMapSlot


@dataclass(frozen=True)
class Parameter:
    """A run-time argument: a scalar, an array or a list of arrays."""

    facts: ScalarFacts | ArrayFacts
    itemsize: int
    is_written: bool


@dataclass(frozen=True)
class Owners:
    """Which thread holds which element: the axis, step and radix of each digit of its number."""

    shape: tuple[int, ...]
    digits: tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Note:
    """A decision of the scheduler, with the source line that it concerns."""

    file: str
    line: int  # 0 for the kernel as a whole
    text: str
    advice: str = ""  # what the user could change to get a faster path
    owners: Owners | None = None


@dataclass(frozen=True)
class Recipe:
    """How to launch a program, on arguments of any shape for which its facts hold."""

    parameters: tuple[Parameter, ...]
    slots: tuple[Slot, ...]  # the entry's parameters in order, each at its natural alignment
    threads: int
    shared_bytes: int  # all of it dynamic
    # A persistent program walks the user's grid itself. It takes a 1-D launch of at most the grid's
    # total (below 2^31). The best is that, or the blocks that the card holds at once, if fewer.
    persistent: bool
    # If they wait for each other, it needs the whole total, so that blocks start in order.
    blocks_may_wait: bool
    # It runs `griddepcontrol.wait` before it touches memory, so it may be launched with
    # programmatic stream serialisation, whatever the kernel before it. It never lets the next
    # kernel start early unless the user asks, since that one may read before it waits.
    starts_early: bool
    # The PTX groups so many launched blocks along the first axis. With `neighbours` they walk
    # the grid as a box of those extents. Otherwise each of the user's blocks needs its own group.
    blocks_in_cluster: int
    neighbours: tuple[int, ...]


@dataclass(frozen=True)
class Program(Recipe):
    """A compiled kernel, with its recipe."""

    entry: str
    ptx: str
    llvm: str
    schedule: str
    depends_on_blocks: bool  # so that `has_few_blocks` gives another program
    notes: tuple[Note, ...]
