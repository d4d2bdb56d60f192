"""What the back end is told about arguments."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tile.dtypes import int32, int64
from tile.lowering.program import ArrayFacts, ScalarFacts
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.facts import specialise
from tile.runtime.binding.parameters import Rule


def bind(*values):
    return Binding({f"p{index}": Rule() for index in range(len(values))}, values)


def facts(*values):
    return specialise(bind(*values).arguments).arguments


def test_arrays():
    m = np.zeros((10, 40), np.float32)
    assert m.ctypes.data % 16 == 0
    assert facts(m) == (ArrayFacts(16, (16, 4), (1, 8), 1, True, 0),)
    assert facts(m.T) == (ArrayFacts(16, (4, 16), (8, 1), 0, True, 0),)
    assert facts(m[:, 1:38]) == (ArrayFacts(4, (16, 4), (1, 1), 1, True, 0),)
    assert facts(m[::-1, ::2]) == (ArrayFacts(16, (16, 8), (1, 1), None, False, 0),)
    assert facts(as_strided(m, (8, 1), (4, 4)))[0].contiguous_axis == 0
    assert not facts(m[:0])[0].is_regular
    assert facts([m, m[:, 2:6]]) == (ArrayFacts(8, (16, 4), (1, 4), 1, True, 0),)


def test_integers():
    assert facts(32, 24, 1, 0, -3, 2.0) == (
        ScalarFacts(16, is_positive=True),
        ScalarFacts(8, is_positive=True),
        ScalarFacts(1, is_positive=True, is_one=True),
        ScalarFacts(16),
        ScalarFacts(1),
        ScalarFacts(1),
    )


def test_alias_groups():
    x, y = np.zeros(100), np.zeros(100)

    def groups(*values):
        return [each.alias_group for each in facts(*values)]

    assert groups(x, y, x[:0]) == [0, 1, 2]
    assert groups(x[:50], x[50:], y, y[::-1]) == [0, 1, 2, 2]
    assert groups(x[90:], x[:10], x[9:91]) == [0, 0, 0]
    assert groups(y, x, [x[:1], y[:1]]) == [0, 0, 0]


def test_index_dtype_follows_extents_and_strides():
    byte = np.zeros(1, np.int8)
    arrays = [as_strided(byte, (n,), (s,)) for n, s in [(3, 2**30), (2**31, 0), (1, 2**31)]]
    placeholders = bind(*arrays).template
    assert [each.type.index_dtype for each in placeholders] == [int32, int64, int64]
    assert [each.long_axes for each in placeholders] == [set(), {0}, set()]
