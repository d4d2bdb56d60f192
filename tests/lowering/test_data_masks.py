"""Masks that come from arrays, on the scores of attention."""

import numpy as np
import pytest

import tile
from tests.lowering.schedules import Schedule
from tests.lowering.support import assert_agrees, product, whole, zeros

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def same_document(documents, allowed, i, j):
    return tile.load(documents, i, 128)[:, None] == tile.load(documents, j, 128)


def given_whole(documents, allowed, i, j):
    return tile.load(allowed, (i, j), (128, 128))


@pytest.mark.parametrize("mask_of", [same_document, given_whole])
def test_it_is_made_where_it_is_used_and_its_causal_part_is_guarded(device, mask_of):
    @tile.kernel
    def attend(q, k, documents, allowed, out):
        i, acc = tile.bid(0), tile.zeros((128, 64), tile.float32)
        queries, rows = tile.load(q, (i, 0), (128, 64)), i * 128 + tile.arange(128)
        for j in range(i + 1):
            keys = tile.load(k, (j, 0), (128, 64))
            mask = mask_of(documents, allowed, i, j) & (j * 128 + tile.arange(128) <= rows[:, None])
            scores = tile.where(mask, product(queries, keys.T), 0)
            acc = tile.mma(scores.astype(keys.dtype), keys, acc)
        tile.store(out, (i, 0), acc)

    documents, allowed = np.arange(256, dtype=np.int32) // 90, whole(256, 256) > 0
    arguments = whole(256, 64), whole(256, 64, seed=1), documents, allowed, zeros(256, 64)
    assert_agrees(attend, 2, *arguments)
    loop = Schedule(attend.compile(*arguments, arch="sm_90")).main_loop
    steps = [op["function"] or op.name for op in loop.find("elementwise", "from_shared", "await")]
    maker = "equal" if mask_of is same_document else "from_shared"
    assert "await" not in steps[steps.index(maker) : steps.index("where")]
    assert any(branch.find("elementwise") for branch in loop.find("if"))
