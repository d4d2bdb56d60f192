"""Mistakes that newcomers make, and the whole of what they are told."""

import re
import traceback
from pathlib import Path

import pytest

import tile
from tests.frontend.support import ir_of

HELPERS = """
TABLE = [1, 2, 3]
WEIGHTS = np.ones(4)
def double(x):
    return x + missing
@dataclasses.dataclass
class Mutable:
    size: int
"""

# Each entry of the file is a kernel's body, a line of dashes, and the error.
MISTAKES = [
    tuple(entry.split("\n---\n"))
    for entry in (Path(__file__).parent / "messages.txt").read_text().strip().split("\n\n")
]


def message_for(body):
    with pytest.raises(tile.TileError) as caught:
        ir_of(body, HELPERS)
    return f"{type(caught.value).__qualname__}: {caught.value}"


@pytest.mark.parametrize(
    ("body", "expected"), MISTAKES, ids=[re.sub(r"\W+", "_", body)[:50] for body, _ in MISTAKES]
)
def test_message(body, expected):
    assert message_for(body) == expected


def test_an_error_has_a_message_and_a_place_but_few_frames_of_ours():
    with pytest.raises(tile.TileTypeError) as caught:
        ir_of("é = 'é'; x = tile.bid(3)")
    error = caught.value
    assert error.message == "the grid has axes 0, 1 and 2, but no axis 3"
    assert (error.loc.line, error.loc.text[error.loc.column : error.loc.end_column]) == (
        2,
        "tile.bid(3)",
    )
    frames = traceback.extract_tb(error.__traceback__)
    assert [frame.name for frame in frames if "tests" not in frame.filename] == ["translate"]
