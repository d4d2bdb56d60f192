"""The kinds of card that the ready kernels choose different tiles for."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

SMALL_SHARED_BYTES = 99 * 1024


class Family(Enum):
    TURING = auto()
    AMPERE = auto()  # and Ada
    HOPPER = auto()
    BLACKWELL = auto()  # and later


def family_of(card: Any) -> Family:
    """Host arrays, which have no card, get Ampere's tiles wherever their kernels run."""
    major = 8 if card is None else int(card.arch.removeprefix("sm_")) // 10
    return {7: Family.TURING, 8: Family.AMPERE, 9: Family.HOPPER}.get(major, Family.BLACKWELL)


def is_small(card: Any) -> bool:
    return card is not None and card.shared_bytes <= SMALL_SHARED_BYTES
