"""A table in the module, through which the blocks of one launch find each other.

Only the device knows which launches run at once: a captured launch may be in many instances of a
graph. So a block claims a free entry with a key made of the launch's `%gridid`, and others look for
that key. Whoever is last frees the entry. A claim releases, and a search acquires.
"""

from __future__ import annotations

from tile.lowering.emit.context import Context
from tile.lowering.emit.words import Word, uniform

ENTRIES = 1024  # a card runs at most 128 launches at once
_ENTRY_BYTES = 16  # its key, or 0; and then a word for its owner


def launch_key(context: Context) -> Word:
    (grid_id,) = context.writer.ptx("mov.u64 $0, %gridid;", outputs=["i64"])
    return context.threads.word(grid_id, "i64") + 1


def entry_address(context: Context, entry: Word) -> Word:
    table = context.module.zeroed("claims", ENTRIES * _ENTRY_BYTES)
    return context.threads.word(table, "i64") + ((entry & (ENTRIES - 1)) * _ENTRY_BYTES).to("i64")


def claim_entry(context: Context, key: Word) -> None:
    threads, writer = context.threads, context.writer

    def attempt(carried: list[str]) -> tuple[str, list[str]]:
        entry = threads.word(carried[0])
        (before,) = writer.ptx(
            "atom.acq_rel.gpu.global.cas.b64 $0, [$1], 0, $2;",
            entry_address(context, entry),
            key,
            updates=[key.like(0).typed],
            when=threads.is_first,
        )
        return _in_first_lane(context, key.like(before).test("ne", 0)), [(entry + 1).name]

    writer.repeat([key.to("i32").typed], attempt)


def free_entry(context: Context, address: Word, when: str, order: str) -> None:
    context.writer.ptx(f"st.{order}.gpu.global.u64 [$0], 0;", address, when=when)


def _in_first_lane(context: Context, condition: str) -> str:
    """Loops end on this, so that ptxas sees that a warp stays together."""
    return uniform(context.threads.word(1).where(condition, 0), context.target).test("ne", 0)


def find_entry(context: Context, key: Word) -> Word:
    """The entry may not be there yet, so the search starts again, a step longer each time."""
    threads, writer = context.threads, context.writer

    def attempt(carried: list[str]) -> tuple[str, list[str]]:
        step, reach, _ = map(threads.word, carried)
        entry = key.to("i32") + step & (ENTRIES - 1)
        (found,) = writer.ptx(
            "ld.acquire.gpu.global.u64 $0, [$1];",
            entry_address(context, entry),
            updates=[key.typed],
            when=threads.is_first,
        )
        goes_on = step < reach
        following = (step + 1).where(goes_on, 0), reach.where(goes_on, reach + 1), entry
        return _in_first_lane(context, key.test("ne", key.like(found))), [
            each.name for each in following
        ]

    return threads.word(writer.repeat([threads.word(0).typed] * 3, attempt)[-1])
