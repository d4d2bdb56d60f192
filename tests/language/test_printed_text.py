"""Large tiles and unusual characters, in `print` and `assert`."""

import numpy as np
import pytest

import tile
from tests.language.test_printing import printed  # noqa: F401


@tile.kernel
def show(x, shape: tile.Constant):
    print("x:", tile.load(x, (0,) * x.ndim, shape), "end")


@pytest.mark.parametrize("shape", [(100,), (70, 1), (5, 3, 4), (2, 3, 33)], ids=str)
def test_tiles_that_take_several_calls(printed, shape):  # noqa: F811
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    show[1](x, shape)
    assert printed() == f"x: {x.tolist()} end\n"


def test_the_code_does_not_grow_with_the_rows():
    ptx = show.compile(np.zeros((128, 128), np.float32), (128, 128), arch="sm_90").ptx
    assert ptx.count("vprintf") < 12


@tile.kernel
def say(x, text: tile.Constant[str]):
    print(text, tile.load(x, 0, ()))


def test_text_stays_text(printed):  # noqa: F811
    text = '%s %n 100% $0 {1} \\0 "q" \t\x1b[0m \x7f é 漢 😀 */ //'
    say[1](np.int32([7]), text)
    assert printed() == f"{text} 7\n"


def test_a_nul_is_printed_or_refused(device, printed):  # noqa: F811
    if device.is_host:
        say[1](np.int32([7]), "a\0b")
        assert printed() == "a\0b 7\n"
        return
    for text in ("a\0b", "a\udc80b"):
        with pytest.raises(tile.TileUnsupportedFeatureError, match="cannot print"):
            say[1](np.int32([7]), text)


@pytest.mark.devices("sim")
def test_a_nul_does_not_cut_an_assertion_short(printed):  # noqa: F811
    @tile.kernel
    def fails(x):
        assert tile.load(x, 0, ()) == 0, "before\0after %d"

    with pytest.raises(Exception, match=r"before\\x00after %d"):
        fails[1](np.int32([7]))
    assert "before\\x00after %d\n" in printed()
