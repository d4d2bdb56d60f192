"""Everything that differs between the GPUs that we compile for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Flag, auto

from tile.errors import TileUnsupportedFeatureError

WARP = 32
WARPGROUP = 4  # warps
REGISTER_FILE, MOST_REGISTERS = 64 * 1024, 255
SECTOR_BYTES, CACHE_LINE_BYTES = 32, 128
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


def thread_registers(warps: int, blocks: int) -> int:
    """The most that a thread may have. Each quarter of the register file serves whole warps."""
    sharing = -(-warps * blocks // WARPGROUP) * WARPGROUP * WARP
    return min(REGISTER_FILE // sharing // 8 * 8, MOST_REGISTERS)


class Feature(Flag):
    """The instructions that some GPUs lack."""

    NONE = 0
    FLOAT8 = auto()  # conversions to and from it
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
    float8_ptx_version: int = 0  # if its conversions came later than `ptx_version`
    most_threads: int = 2048  # on a multiprocessor
    most_blocks: int = 32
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
        return (self.shared_bytes + _RESERVED_BYTES) // blocks // 128 * 128 - _RESERVED_BYTES


SM_80 = Target("sm_80", "sm_80", 71, 163 * 1024)
SM_86 = Target("sm_86", "sm_80", 71, 99 * 1024, most_threads=1536, most_blocks=16)
SM_89 = Target(
    "sm_89",
    "sm_89",
    78,
    99 * 1024,
    Feature.FLOAT8,
    float8_ptx_version=81,
    most_threads=1536,
    most_blocks=24,
)
SM_90 = Target("sm_90", "sm_90a", 80, 227 * 1024, ~Feature.NONE)


def _number(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not match:
        raise ValueError(f"{arch!r} is not an architecture; write it like 'sm_90'")
    return int(match[1])


def find_target(arch: str) -> Target:
    """The target for a name such as "sm_90". Later cards than Hopper run the Ampere schedule."""
    number = _number(arch)
    if number < 80:
        raise TileUnsupportedFeatureError(f"tile needs sm_80 (Ampere) or later, not {arch}")
    return {80: SM_80, 90: SM_90}.get(number, SM_86 if number < 89 else SM_89)
