"""The contract with the runtime: the processor, and how native code is called and calls back.

    PyObject *start(const int64_t *words, PyObject *runtime);    runs a launch
    PyObject *join(int64_t *state, PyObject *runtime);           helps with one that has started

Both are called without the GIL, and return NULL or an exception that `runtime` raised.

`words` begins with the grid's three extents. From `FIRST_PARAMETER` on it has each parameter: a
scalar in the low bytes of one word; an array as its address, its extents and its byte strides; a
list as its length and the address of a table of such arrays.

The code calls `runtime(state, event, a, b, c)`, and stops if that is negative. A short launch never
calls it. Ops are numbered in the order of `Region.walk`, and blocks with the grid's first axis
running fastest.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from tile.ir.core import Op, Value
from tile.ir.uses import inputs

WORD_BYTES = 8
FIRST_PARAMETER = 4  # the launcher has a word for a stream, which a CPU ignores
TRIPS_PER_WAIT = 256
FIRST_PAUSE = 50_000  # in units of work, which are about one instruction on a vector


class State(IntEnum):
    """The words that the threads of a launch share."""

    WORDS = 0  # their address
    TAKEN = 1  # how many blocks some thread has taken on, which may pass the total
    SHARES = 2  # a thread takes one such share of the remaining blocks at a time
    IS_OPEN = 3  # set before any event. `start` repeats `FINISH` until the runtime clears it
    HELPERS = 4  # how many have joined. `start` spins a while for them, which is quicker than sleep


class Event(IntEnum):
    PAUSE = 0  # () The thread has done its allowance of work. The result is its next one
    WAIT = 1  # (op, block, idle trips) A `while` loop may be waiting for another block
    REFER = 2  # (op, block, frame) Compute an op that has no native code; see `framed_values`
    NO_MEMORY = 3  # (bytes) The thread found no room for its tiles
    FINISH = 4  # (has failed) The thread that started the launch has no more to do


@dataclass(frozen=True)
class Processor:
    """A CPU, in LLVM's terms."""

    triple: str
    name: str
    features: str = ""  # such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """How many float32 fill a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    def masks_loads(self, itemsize: int) -> bool:
        return self.has("avx512bw") or (self.has("avx") and itemsize >= 4)

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86


def framed_values(op: Op) -> list[Value]:
    """What the frame of `REFER` holds: all that an op takes from outside, and then its results.

    A tile is the address of its elements in row-major order. An array is as in a launch.
    """
    own = {value for inner in op.walk() for value in inner.results}
    own.update(x for inner in op.walk() for region in inner.regions for x in region.arguments)
    return [*dict.fromkeys(value for value in inputs(op) if value not in own), *op.results]
