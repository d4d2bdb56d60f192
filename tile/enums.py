"""The options that operations take. A member's name as a string stands for the member."""

from enum import Enum


class PaddingMode(Enum):
    """What a load gives for elements outside the array. `UNDETERMINED` gives zero."""

    UNDETERMINED = "undetermined"
    ZERO = "zero"
    NEG_ZERO = "neg_zero"
    NAN = "nan"
    POS_INF = "pos_inf"
    NEG_INF = "neg_inf"
    WRAP = "wrap"
    CLAMP = "clamp"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


# These give elements of the array itself, and not a constant.
EDGE_MODES = (PaddingMode.WRAP, PaddingMode.CLAMP, PaddingMode.REFLECT, PaddingMode.SYMMETRIC)


class RoundingMode(Enum):
    """How a floating-point result is rounded.

    `RN` is to the nearest, with ties to even, and `RA` with ties away from zero. `RZ` is toward
    zero, `RM` down and `RP` up. `RZI` truncates to an integer. `APPROX` and `FULL` choose a
    quicker or a more accurate function: see numerics.md. A member's name as a string serves too.
    """

    RN = "nearest_even"
    RZ = "zero"
    RM = "negative_inf"
    RP = "positive_inf"
    RA = "nearest_away"
    FULL = "full"
    APPROX = "approx"
    RZI = "nearest_int_to_zero"


class MemoryOrder(Enum):
    """How an access is ordered against those of other blocks: see language.md.

    A load or store with any order but `WEAK` also needs a `memory_scope`.
    """

    WEAK = "weak"
    RELAXED = "relaxed"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"


ACQUIRES = (MemoryOrder.ACQUIRE, MemoryOrder.ACQ_REL)
RELEASES = (MemoryOrder.RELEASE, MemoryOrder.ACQ_REL)


class MemoryScope(Enum):
    """Who takes part in an ordered access: a block, the GPU, or the host and other GPUs too."""

    NONE = "none"
    BLOCK = "block"
    CLUSTER = "cluster"
    DEVICE = "device"
    SYS = "sys"
