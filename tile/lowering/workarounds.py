"""Edits to finished PTX that steer around faults of ptxas. LLVM would undo them any earlier.

ptxas (12.8 to 13.3 at least) drops a negation when it fuses two integer `max` or `min` into one
three-operand instruction. It also negates 16-bit integers in 32 bits, so that -32768 does not wrap.
A subtraction from a zero that it cannot see is no negation to it. That zero hides constants too.
"""

from __future__ import annotations

import re

UNSEEN_ZERO = "unseen_zero"
_NEGATION = re.compile(r"^\t(neg\.s16|abs\.s16|neg\.s32)\s+(%\w+), (%\w+);", re.MULTILINE)


def work_around_ptxas(ptx: str) -> str:
    ptx, header = _hide_negations(ptx), ".address_size 64\n"
    if f"[{UNSEEN_ZERO}]" not in ptx:
        return ptx
    return ptx.replace(header, f"{header}.const .align 4 .b32 {UNSEEN_ZERO} = 0;\n", 1)


def _hide_negations(ptx: str) -> str:
    if "\tneg.s" not in ptx and "\tabs.s16" not in ptx:  # much quicker than the searches below
        return ptx
    has_extremes = re.search(r"\b(min|max)(\.relu)?\.[su]32", ptx) is not None

    def hidden(match: re.Match[str]) -> str:
        instruction, result, operand = match.groups()
        if instruction == "neg.s32" and not has_extremes:
            return match[0]
        type = instruction[4:]
        negate = f".reg .{type} z; ld.const.{type} z, [{UNSEEN_ZERO}]; sub.{type} z, z, {operand};"
        finish = (
            f"max.s16 {result}, z, {operand};"
            if instruction == "abs.s16"
            else f"mov.{type} {result}, z;"
        )
        return f"\t{{ {negate} {finish} }}"

    return _NEGATION.sub(hidden, ptx)
