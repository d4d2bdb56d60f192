"""Chooses the warps of a kernel with no products, from its work and its registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tile.ir.core import Function, Op
from tile.lowering.analysis.accesses import is_narrow
from tile.lowering.analysis.assignment import patched_sizes
from tile.lowering.analysis.classes import Classes
from tile.lowering.analysis.crossings import Crossings
from tile.lowering.analysis.facts import Facts
from tile.lowering.analysis.free import free_values
from tile.lowering.analysis.registers import peak_words
from tile.lowering.analysis.sharing import shared_runs
from tile.lowering.analysis.sizes import largest_tile
from tile.lowering.layouts.digits import binary_part
from tile.lowering.ops.reductions import AnyOwn, JoinWays
from tile.lowering.ops.strided import NewStrided, ReadBox
from tile.lowering.target import REGISTER_FILE, WARP
from tile.ops.control import Loop
from tile.ops.memory import Access, Gather, IndexedAccess, Load
from tile.ops.pointwise import Elementwise
from tile.ops.reductions import Fold, Reduce, Scan
from tile.ops.views import Take, TakeBox

_MOST_ELEMENTS = 64  # of one tile in a thread
_LOOP_WORDS = 32  # that a thread keeps through a loop of arithmetic
_SCATTERED_EACH = _CALLS_EACH = 16
_UNEVEN_EACH = 4
_CROWDED_WORDS = REGISTER_FILE * 5 // 8
_MANY_WIDE_READS, _MOVES_EACH, _OPERATIONS_EACH = 12, 1024, 1024
_WHOLE_GROUP_WORDS, _MOST_DIGITS_IN_PART = 128, 5


def warps_without_products(function: Function, facts: Facts) -> int:
    ops, largest = list(function.body.walk()), largest_tile(function)
    bodies = [op.body.ops for op in ops if isinstance(op, Loop)]
    innermost = [body for body in bodies if not any(isinstance(op, Loop) for op in body)]
    if sizes := patched_sizes(ops):
        wanted = _for_patches(ops, max(sizes) // WARP)
        wanted = min(max(wanted, _for_arithmetic(ops)), max(map(binary_part, sizes)) // WARP)
        wanted = max(wanted, min(_for_networks(ops), binary_part(largest) // WARP))
    else:
        wanted = _for_streaming(ops, innermost, largest // WARP, facts)
        busier = max(
            _for_loops(function, innermost),
            _for_scattered(function, ops),
            _for_calls(ops),
            _for_networks(ops),
            _for_exits(ops),
            _for_arithmetic(ops),
        )
        wanted = max(wanted, min(busier, binary_part(largest) // WARP))
        for shape, (_, length) in shared_runs(ops, facts).items():
            if math.prod(shape) == largest:  # a thread takes two runs, or at least one
                runs = largest // WARP // length
                wanted = min(max(wanted, min(runs // 2, 8)), runs)
        wanted = min(wanted, _for_crossings(function, ops, largest))
    wanted = max(1, wanted, min(largest // WARP // (2 * _MOST_ELEMENTS), 32))
    held = peak_words(function, (Load,), only_matrices=False)
    wanted = max(wanted, min(held // WARP // _WHOLE_GROUP_WORDS, 8))
    if innermost and _CROWDED_WORDS <= peak_words(function, (Fold,), False) < 2 * REGISTER_FILE:
        wanted = min(wanted, 8)  # each further thread would keep its own addresses and counters
    return 1 << wanted.bit_length() - 1


def _between(per_lane: int, least: int, usual: int) -> int:
    """Four warps if each thread then has `least` elements, and more for more than `usual`."""
    return max(
        min(per_lane // least, 4), min(per_lane // usual, 8), min(per_lane // _MOST_ELEMENTS, 32)
    )


def _for_streaming(ops: list[Op], innermost: list[list[Op]], per_lane: int, facts: Facts) -> int:
    """A thread should move at least a vector, and hold at most a few dozen elements."""
    # Shuffles and barriers cost the same however few it holds, so folds want fewer threads.
    wanted = _between(per_lane, 32 if any(isinstance(op, Fold) for op in ops) else 8, 32)
    narrow = [op for op in ops if isinstance(op, Load) and is_narrow(op, facts)]
    wanted = max(wanted, min(_read_by_each(narrow) // 16, 16))  # or too few bytes are in flight
    if any(isinstance(op, Fold) for body in innermost for op in body):
        wanted = max(wanted, min(_read_by_each(ops) // 32, 16))  # a second block hides the waits
    return wanted


def _read_by_each(ops: Sequence[Op]) -> int:
    """The most elements that one read gives a lane, if there were only one warp."""
    reads = (op for op in ops if isinstance(op, Load | Gather))
    return max((op.result.tile_type.size for op in reads), default=0) // WARP


def _for_patches(ops: list[Op], per_lane: int) -> int:
    """The more results a thread has, the more of them each read of shared memory serves."""
    if any(isinstance(op, JoinWays) for op in ops):
        return max(min(per_lane, 8), per_lane // _MOST_ELEMENTS)
    reads = [op.result for op in ops if isinstance(op, ReadBox)]
    if all(binary_part(read.tile_type.size) < binary_part(per_lane) * WARP for read in reads):
        return _between(per_lane, 2, 32)  # pairs
    is_filled_slowly = any(isinstance(op, NewStrided) and op.width == 1 for op in ops)
    if all(read.dtype.itemsize < 4 for read in reads) and not is_filled_slowly:
        return _between(per_lane, 32, 32)
    is_crowded = sum(read.dtype.itemsize == 8 for read in reads) > _MANY_WIDE_READS
    return _between(per_lane, 16, 8 if is_crowded else 16)


def _for_arithmetic(ops: list[Op]) -> int:
    """Where a result takes hundreds of operations, a large patch saves little, and spills."""
    results = (op.result for op in ops if isinstance(op, Elementwise))
    words = sum(x.tile_type.size * -(-x.dtype.itemsize // 4) for x in results)
    return min(words // WARP // _OPERATIONS_EACH, 8)


def _for_loops(function: Function, innermost: list[list[Op]]) -> int:
    """A loop that touches no memory waits for its own results, which more warps hide."""
    if all(any(isinstance(x, Access) for op in body for x in op.walk()) for body in innermost):
        return 1
    return min(peak_words(function, (Fold,), only_matrices=False) // WARP // _LOOP_WORDS, 8)


def _for_exits(ops: list[Op]) -> int:
    """A warp stays in such a loop for its slowest element, so it should have few."""
    sizes = (op.busy.tile_type.size for op in ops if isinstance(op, AnyOwn))
    return min(max(sizes, default=0) // WARP // _UNEVEN_EACH, 16)


def _for_scattered(function: Function, ops: list[Op]) -> int:
    """Each element at a place that the data choose takes an address and an instruction."""
    accesses = [op for op in ops if isinstance(op, IndexedAccess)]
    free = free_values(function) if accesses else set()
    scattered = (
        op.mask.tile_type.size
        for op in accesses
        if not (op.indices[-1:] and (op.indices[-1].is_scalar or op.indices[-1] in free))
    )
    return min(sum(scattered) // WARP // _SCATTERED_EACH, 8)


def _for_calls(ops: list[Op]) -> int:
    """libdevice's functions branch, so a thread's elements do not overlap, and only warps do."""
    sizes = (op.result.tile_type.size for op in ops if isinstance(op, Elementwise) and op.is_call)
    return min(max(sizes, default=0) // WARP // _CALLS_EACH, 16)


def _for_networks(ops: list[Op]) -> int:
    """A sort, or a scan of several tiles, holds elements and their partners through long code."""
    moved = sum(op.result.tile_type.size for op in ops if type(op) is Take)
    scans = (op.tiles for op in ops if isinstance(op, Scan))
    held = max((len(tiles) * tiles[0].tile_type.size for tiles in scans if tiles[1:]), default=0)
    return min(max(moved // _MOVES_EACH, held // _LOOP_WORDS) // WARP, 16)


def _for_crossings(function: Function, ops: list[Op], largest: int) -> int:
    """So few that a thread holds all the elements that are brought together, or a fair part."""
    if any(isinstance(op, TakeBox | Reduce) for op in ops):
        size, digits = Crossings(function, Classes(function)).most_needed()
        if digits and 4 * size >= largest:  # a small table is not worth starving the rest for
            words_each = max(1, peak_words(function, (TakeBox, Reduce), False) // size)
            if words_each << digits > _WHOLE_GROUP_WORDS:  # in two rounds if it can be, or three
                digits = min(-(-digits // 2), _MOST_DIGITS_IN_PART)
            return size // WARP >> digits
    return 32
