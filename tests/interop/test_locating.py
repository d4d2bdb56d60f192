"""`tile.locate`, and `tile.opaque` host functions that plan with it."""

import numpy as np
import pytest

import tile
from tests.runtime.common import copy

VIEWS = np.s_[:], np.s_[1:3, ::2], np.s_[2, 1], np.s_[:0], np.s_[3:, 4:], np.s_[:, None, 0]


def arrays_of(library):
    whole = np.zeros((4, 6), np.float16)
    views = [whole[key] if key != (2, 1) else whole[2, 1, ...] for key in VIEWS]
    if library == "numpy":
        return [*views, whole[::-1, :2].T]
    return list(map(pytest.importorskip("torch").from_numpy, views))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_it_agrees_with_asarray(library):
    arrays = arrays_of(library) * 2  # the second time, it knows them
    for x in arrays:
        (layout, address), known = tile.locate(x), tile.asarray(x)
        assert (layout.shape, layout.strides, address) == (
            known.shape,
            known.strides,
            known.address,
        )
        assert layout.dtype is tile.float16 and layout.on_host
        for y in arrays:
            other, at = tile.locate(y)
            assert layout.overlaps(other, at - address) == known.may_overlap(y)


def test_an_opaque_function_plans_at_each_run():
    torch, sizes = pytest.importorskip("torch"), []

    @tile.opaque(lambda x: tile.empty_like(x))
    def copied(x):
        sizes.append(size := tile.locate(x)[0].shape[0])
        if size == 5:
            return x
        copy[1](x, out := tile.empty_like(x), 1 << size.bit_length())
        return out

    def run(x):
        return copied(x).add_(1)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (3, 5, 90):
            assert compiled(x := torch.ones(size)).sum() == 2 * size == 2 * x.sum()
    assert sizes == [3, 5, 90]


def test_tensors_of_every_kind():
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.zeros(2, 3))
    others = x.expand(4, 2, 3), x.view(2, 3, *[1] * 8), x.bool(), x.to(torch.float8_e5m2), x.char()
    for each in (x, x * 2, *others) * 2:
        (layout, address), known = tile.locate(each), tile.asarray(each)
        assert (layout.dtype.numpy, layout.strides) == (known.dtype, known.strides)
        assert address == each.data_ptr()
    with pytest.raises(ValueError, match="on meta"):
        tile.locate(x.to("meta"))
    with pytest.raises(TypeError, match="sparse"):
        tile.locate(x.to_sparse())
