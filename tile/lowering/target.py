"""Everything that differs between the GPUs that we compile for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Flag, auto

from tile.errors import TileUnsupportedFeatureError

WARP = 32
WARPGROUP = 4  # warps
REGISTER_FILE, MOST_REGISTERS = 64 * 1024, 255
SECTOR_BYTES, CACHE_LINE_BYTES = 32, 128


def thread_registers(warps: int, blocks: int) -> int:
    """The most that a thread may have. Each quarter of the register file serves whole warps."""
    sharing = -(-warps * blocks // WARPGROUP) * WARPGROUP * WARP
    return min(REGISTER_FILE // sharing // 8 * 8, MOST_REGISTERS)


class Feature(Flag):
    """The instructions that some GPUs lack."""

    NONE = 0
    ASYNC_COPY = auto()  # `cp.async`
    MBARRIER = auto()  # without which a kernel has only one role
    WARP_REDUCE = auto()  # `redux.sync`
    BFLOAT16 = auto()  # its arithmetic, and the maxima of both 16-bit floats
    DEEP_MMA = auto()  # 32 bytes of K at a time; and bfloat16, tfloat32 and float64
    FLOAT8 = auto()  # conversions to and from it
    FLOAT8_MMA = auto()  # by `mma.sync`, in hardware
    TMA = auto()  # with the proxy fences and `elect.sync` that it needs
    SLEEPING_WAIT = auto()  # `mbarrier.try_wait`
    STMATRIX = auto()
    EARLY_LAUNCH = auto()  # `griddepcontrol`
    CLUSTERS = auto()
    WIDE_ATOMICS = auto()  # additions of 16 bytes at a time, and of bfloat16
    TFLOAT32_TO_EVEN = auto()  # `cvt.rn.tf32`
    WIDE_FLOAT64_MMA = auto()  # 16x8x8
    MOVABLE_REGISTERS = auto()  # `setmaxnreg`
    WGMMA = auto()


@dataclass(frozen=True)
class Costs:
    """What a multiprocessor does in a cycle, and how long things take. Fitted on an H100."""

    multiply_add_bytes: int = 4096  # of the tensor cores: their multiply-adds, times the item size
    arithmetic_lanes: int = 128
    special_lanes: int = 16
    shared_bytes: int = 128
    product_latency: int = 96  # cycles from a product's last multiply-add to its result
    sharing: float = 2  # the norm that joins two bounds on time; infinite if gaps were all filled
    # Turns pay if the special-function unit has at most this share of the tensor cores' work.
    special_share_for_turns: float = 2 / 3
    stream_bytes: int = 24 * 1024  # that a ring keeps in flight where no product needs it deep
    enough_slots: int = 4  # beyond these, a second block on the multiprocessor gains more
    deep_ring_bytes: int = 64 * 1024  # more slots than that pay only while they fit in these
    narrow_band: int = 8  # rows of blocks that run together, if their own tiles are the larger
    wide_band: int = 16
    waves_per_group: int = 2  # more would even out the end better, but overflow the L2 cache


@dataclass(frozen=True)
class Target:
    name: str
    llvm_cpu: str
    ptx_version: int  # the lowest that has all the instructions we use, times ten
    shared_bytes: int  # the most that one block may have
    features: Feature = Feature.NONE
    most_threads: int = 2048  # on a multiprocessor
    most_blocks: int = 32
    float8_ptx_version: int = 0  # if its conversions came later than `ptx_version`
    reserved_bytes: int = 1024  # of shared memory, by the driver for each block
    costs: Costs = Costs()

    @property
    def number(self) -> int:
        return _number(self.name)

    @property
    def is_for_one_arch(self) -> bool:
        return self.llvm_cpu.endswith("a")

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def runs_on(self, arch: str) -> bool:
        """Whether such a card loads our PTX."""
        least, own = _number(self.llvm_cpu), _number(arch)
        return least == own if self.is_for_one_arch else least <= own

    def shared_bytes_of(self, blocks: int) -> int:
        """The most that each may have, of so many blocks on one multiprocessor."""
        return (
            self.shared_bytes + self.reserved_bytes
        ) // blocks // 128 * 128 - self.reserved_bytes


_AMPERE = (
    Feature.ASYNC_COPY
    | Feature.MBARRIER
    | Feature.WARP_REDUCE
    | Feature.BFLOAT16
    | Feature.DEEP_MMA
)
_ADA = _AMPERE | Feature.FLOAT8 | Feature.FLOAT8_MMA
_HOPPER = ~Feature.FLOAT8_MMA
# Blackwell's own instructions have run on no card here, so it gets PTX that an H100 runs too.
_BLACKWELL = _HOPPER & ~(Feature.WGMMA | Feature.MOVABLE_REGISTERS | Feature.CLUSTERS)

SM_75 = Target("sm_75", "sm_75", 70, 64 * 1024, Feature.NONE, 1024, 16, reserved_bytes=0)
SM_80 = Target("sm_80", "sm_80", 71, 163 * 1024, _AMPERE)
SM_86 = Target("sm_86", "sm_80", 71, 99 * 1024, _AMPERE, 1536, 16)
SM_87 = Target("sm_87", "sm_80", 71, 163 * 1024, _AMPERE, 1536, 16)
SM_89 = Target("sm_89", "sm_89", 78, 99 * 1024, _ADA, 1536, 24, float8_ptx_version=81)
SM_90 = Target("sm_90", "sm_90a", 80, 227 * 1024, _HOPPER)
SM_100 = Target("sm_100", "sm_90", 86, 227 * 1024, _BLACKWELL)
SM_103 = replace(SM_100, name="sm_103")
SM_110 = Target("sm_110", "sm_90", 86, 227 * 1024, _BLACKWELL, 1536, 24)
SM_120 = Target("sm_120", "sm_90", 86, 99 * 1024, _BLACKWELL | Feature.FLOAT8_MMA, 1536, 24)
SM_121 = replace(SM_120, name="sm_121")
TARGETS = SM_75, SM_80, SM_86, SM_87, SM_89, SM_90, SM_100, SM_103, SM_110, SM_120, SM_121
MOST_SHARED_BYTES = max(target.shared_bytes for target in TARGETS)


def _number(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not match:
        raise ValueError(f"{arch!r} is not an architecture; write it like 'sm_90'")
    return int(match[1])


def find_target(arch: str) -> Target:
    """The target for a name such as "sm_90".

    An unknown card gets code that it can load, within the least limits of its predecessors.
    """
    number = _number(arch)
    if number < SM_75.number:
        raise TileUnsupportedFeatureError(f"tile needs sm_75 (Turing) or later, not {arch}")
    safe = (x for x in (SM_120, SM_86, SM_75) if x.runs_on(arch))
    return next((x for x in TARGETS if x.number == number), None) or next(safe)


def closest_target(asked: Target, card: Target) -> Target:
    """What stands in for `asked` on a card that may have less shared memory."""
    if asked.shared_bytes <= card.shared_bytes:
        return asked
    return SM_120 if asked.has(Feature.TMA) else SM_86
