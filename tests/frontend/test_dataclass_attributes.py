"""A kernel sees a dataclass as its fields, and must not take a class's value for an instance's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

import tile


@dataclass(frozen=True)
class Scale:
    factor: int
    doubled = 0

    def __post_init__(self):
        if self.factor:
            object.__setattr__(self, "doubled", 2 * self.factor)

    @cached_property
    def tripled(self):
        return 3 * self.factor


@tile.kernel
def store_doubled(out, scale):
    tile.store(out, 0, scale.doubled)


def test_an_attribute_that_hides_a_class_attribute_is_refused():
    out, scale = np.ones(1, np.int32), Scale(3)

    @tile.kernel
    def captured(out):
        tile.store(out, 0, scale.doubled)

    for launch in (lambda: store_doubled[1](out, scale), lambda: captured[1](out)):
        with pytest.raises(tile.TileTypeError, match="has its own `doubled`, which is not a field"):
            launch()
    assert out[0] == 1


def test_class_attributes_and_cached_properties_are_allowed():
    out, scale = np.ones(1, np.int32), Scale(0)
    assert scale.tripled == 0
    store_doubled[1](out, scale)
    assert out[0] == 0
