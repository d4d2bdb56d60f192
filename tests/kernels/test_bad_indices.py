"""Offsets, lengths and pages on a GPU cannot be refused without a wait, so bad ones give NaN."""

from functools import partial

import numpy as np
import pytest

import tile
from tile import kernels

pytestmark = pytest.mark.devices("sim", "cuda", arch="sm_90")


def ones(*shape):
    return tile.to_device(np.ones(shape, np.float16))


def numbers(values, dtype=np.int32):
    return tile.to_device(np.array(values, dtype))


def test_offsets_of_groups(device):
    a, b = ones(8, 16), ones(2, 16, 16)
    for offsets in [5, 3], [-1, 8], [3, 9]:
        assert np.isnan(kernels.grouped_matmul(a, b, numbers(offsets)).to_numpy()).all()
    assert (kernels.grouped_matmul(a, b, numbers([0, 8])).to_numpy() == 16).all()


def test_offsets_of_sequences(device):
    x, right = ones(6, 1, 16), numbers([0, 2, 6], np.int64)
    wrong = numbers([0, 2, 2**32 + 6], np.int64)
    for result in kernels.varlen_attention(x, x, x, right, wrong, return_lse=True):
        assert np.isnan(result.to_numpy()).all()
    assert (kernels.varlen_attention(x, x, x, right, right).to_numpy() == 1).all()


def test_lengths_and_pages_spoil_only_their_sequence(device):
    cache, lengths = ones(2, 16, 1, 16), numbers([33, -1, 17, 17, 16])
    table = numbers([[0, 1], [0, 1], [0, 2], [-1, 0], [1, -1]])
    out = kernels.paged_attention(ones(5, 1, 1, 16), cache, cache, lengths, table).to_numpy()
    assert np.isnan(out[:4]).all() and (out[4] == 1).all()


def test_pages_behind_a_window_may_be_gone(device):
    cache, table = ones(1, 16, 1, 16), numbers([[-1, 0]])
    out = kernels.paged_attention(ones(1, 1, 1, 16), cache, cache, 20, table, window_size=(3, 0))
    assert (out.to_numpy() == 1).all()


def test_pages_behind_a_window_may_be_gone_on_the_host_too():
    q, cache = np.ones((1, 1, 1, 16), np.float16), np.ones((2, 16, 1, 16), np.float16)
    attend = partial(kernels.paged_attention, q, cache, cache, 20, np.array([[-1, 0]]))
    assert (attend(window_size=(3, 0)) == 1).all()
    with pytest.raises(IndexError, match="the page -1"):
        attend(window_size=(4, 0))


@pytest.mark.parametrize(("dtype", "page"), [("u1", 16), ("u4", 4), ("u8", 16)])
def test_unsigned_lengths_and_pages(device, dtype, page):
    cache, lengths = ones(2, page, 1, 16), numbers([page + 1] * 2, dtype)
    table = numbers([[0, 1], [0, 2]], dtype)
    results = kernels.paged_attention(
        ones(2, 1, 1, 16), cache, cache, lengths, table, return_lse=True
    )
    out, lse = (x.to_numpy() for x in results)
    assert (out[0] == 1).all() and np.isfinite(lse[0]).all()
    assert np.isnan(out[1]).all() and np.isnan(lse[1]).all()
