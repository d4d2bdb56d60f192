"""The counter from which a persistent kernel draws its uneven blocks.

Only the device knows which launches run at once: a captured launch may be in many instances of a
graph. So each launch borrows a counter from a table in its module. Its first block writes the
launch's `%gridid` into a free entry, the others look for that, and the last draw frees the entry.
"""

from __future__ import annotations

from tile.dtypes import uint32
from tile.lowering.emit.context import Context, emit_op
from tile.lowering.emit.convert import through_shared
from tile.lowering.emit.words import Variable, Word, special_register, uniform
from tile.lowering.ops.grid import DrawPosition
from tile.lowering.program import GridSlot

ENTRIES = 1024  # a card runs at most 128 launches at once
_ENTRY_BYTES, _COUNT_OFFSET = 16, 8  # an entry has its owner, or 0, and then its count


def _owner(context: Context) -> Word:
    (grid_id,) = context.writer.ptx("mov.u64 $0, %gridid;", outputs=["i64"])
    return context.threads.word(grid_id, "i64") + 1


def _address(context: Context, entry: Word) -> Word:
    table = context.module.zeroed("counters", ENTRIES * _ENTRY_BYTES)
    return context.threads.word(table, "i64") + ((entry & (ENTRIES - 1)) * _ENTRY_BYTES).to("i64")


def _has_blocks_left(context: Context) -> str:
    """Whether the user's grid is larger than the launch. If it is not, nothing is drawn."""
    x, y, z = (context.threads.word(context.module.parameter(GridSlot(i))) for i in range(3))
    return x * y * z > special_register(context.writer, "nctaid.x")


def borrow_counter(context: Context) -> None:
    """For the role that starts out waiting for its first tiles, where this costs no time."""
    roles, threads, writer = context.module.plan.roles, context.threads, context.writer
    if context.function is not roles[0].function or not any(
        isinstance(op, DrawPosition) for role in roles for op in role.function.body.walk()
    ):
        return

    def borrow() -> None:
        owner = _owner(context)

        def attempt(carried: list[str]) -> tuple[str, list[str]]:
            entry = threads.word(carried[0])
            (before,) = writer.ptx(
                "atom.acquire.gpu.global.cas.b64 $0, [$1], 0, $2;",
                _address(context, entry),
                owner,
                updates=[owner.like(0).typed],
                when=threads.is_first,
            )
            return _in_first_lane(context, owner.like(before).test("ne", 0)), [(entry + 1).name]

        writer.repeat([owner.to("i32").typed], attempt)

    is_first_block = special_register(writer, "ctaid.x").equals(0)
    writer.branch(
        writer.all_of(is_first_block, threads.team.equals(0), _has_blocks_left(context)), borrow
    )


def _in_first_lane(context: Context, condition: str) -> str:
    """Loops end on this, so that ptxas sees that a warp stays together."""
    return uniform(context.threads.word(1).where(condition, 0), context.target).test("ne", 0)


def _find_entry(context: Context) -> Word:
    """The entry may not be there yet, so the search starts again, a step longer each time."""
    threads, writer, owner = context.threads, context.writer, _owner(context)

    def attempt(carried: list[str]) -> tuple[str, list[str]]:
        step, reach, _ = map(threads.word, carried)
        entry = owner.to("i32") + step & (ENTRIES - 1)
        (found,) = writer.ptx(
            "ld.acquire.gpu.global.u64 $0, [$1];",
            _address(context, entry),
            updates=[owner.typed],
            when=threads.is_first,
        )
        goes_on = step < reach
        following = (step + 1).where(goes_on, 0), reach.where(goes_on, reach + 1), entry
        return _in_first_lane(context, owner.test("ne", owner.like(found))), [
            each.name for each in following
        ]

    return threads.word(writer.repeat([threads.word(0).typed] * 3, attempt)[-1])


@emit_op.register
def _draw_position(op: DrawPosition, context: Context) -> None:
    """Each of the user's blocks ends with one draw, so the last draw wraps the count to zero."""
    threads, writer, layout = context.threads, context.writer, context.layouts[op.result]
    has_blocks_left, last = _has_blocks_left(context), context.word(op.last)
    known = Variable(writer)  # the entry plus ENTRIES, once it has been found
    writer.branch(
        writer.all_of(has_blocks_left, known.get().equals(0)),
        lambda: known.set(_find_entry(context) + ENTRIES),
    )
    address, draws = (
        _address(context, known.get()),
        writer.all_of(has_blocks_left, threads.is_first),
    )
    drawn = writer.ptx(
        "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;",
        address + _COUNT_OFFSET,
        last,
        updates=[threads.word(0).typed],  # in the other lanes, which `uniform` then ignores
        when=draws,
    )
    is_last = writer.all_of(draws, last.equals(last.like(drawn[0])))
    writer.ptx("st.release.gpu.global.u64 [$0], 0;", address, when=is_last)
    if threads.warps > 1:
        drawn = through_shared(threads, uint32, drawn, layout, layout)
    position = uniform(threads.word(drawn[0]), context.target) + context.word(op.first)
    context.define(op.result, [position.where(has_blocks_left, context.word(op.otherwise)).name])
