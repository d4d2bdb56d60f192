"""The source that is compiled is the source that Python ran."""

import __future__

import importlib
import sys

import numpy as np
import pytest

import tile
from tests.frontend.support import define

KERNEL = "import tile\n{imports}\n@tile.kernel\ndef fill(out):\n    tile.store(out, 0, {value})\n"


def result_of(kernel):
    out = np.zeros(1, np.int32)
    kernel[1](out)
    return out[0]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes modules that can be imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_a_file_edited_after_import(write):
    write("edited", KERNEL.format(imports="def later(): return 1", value="later()"))
    module = importlib.import_module("edited")
    old = module.fill
    write("edited", KERNEL.format(imports="def later(): return 22", value="later() + 1"))
    assert result_of(importlib.reload(module).fill) == 23
    assert result_of(old) == 22  # its own source, and the module's new function


def test_a_new_file_that_was_run_with_postponed_annotations(tmp_path):
    path, names = tmp_path / "generated.py", {}
    path.write_text(KERNEL.format(imports="", value="5"))
    exec(compile(path.read_text(), path, "exec", __future__.annotations.compiler_flag), names)
    assert result_of(names["fill"]) == 5


def test_a_lambda_from_static_eval_in_a_new_file(write):
    value = "tile.static_eval(lambda x: x + out.ndim)(2)"
    write("evaluating", KERNEL.format(imports="", value=value))
    assert result_of(importlib.import_module("evaluating").fill) == 3


def test_a_helper_in_another_edited_file(write):
    write("helpers", "def value(): return 1\n")
    write("by_name", KERNEL.format(imports="from helpers import value", value="value()"))
    by_name = importlib.import_module("by_name")
    write("helpers", "def value(): return 333\n")
    assert result_of(by_name.fill) == 1


def test_a_change_that_came_before_the_source_was_kept_is_reported(write):
    write("library", "def value(): return 1\n")
    write("user", KERNEL.format(imports="import library", value="library.value()"))
    importlib.import_module("library")
    write("library", "def value(): return 333\n")
    with pytest.raises(tile.TileSyntaxError, match="has changed since `value` was imported"):
        result_of(importlib.import_module("user").fill)


def test_code_with_no_source_says_what_to_do():
    names = {}
    exec(KERNEL.format(imports="", value=1), names)
    with pytest.raises(tile.TileSyntaxError, match=r"(?s)source of `fill`.*Define it in a file"):
        result_of(names["fill"])


def test_lambdas_that_share_a_line():
    source = "fs = (lambda: 1), (lambda: 20), (lambda x: lambda: x * 3)(100), lambda: (lambda: 7)()"
    names = define(KERNEL.format(imports=source, value="fs[0]() + fs[1]() + fs[2]() + fs[3]()"))
    assert result_of(names["fill"]) == 328


def test_an_indented_kernel_with_a_closure_and_a_string_at_the_margin():
    def make(value):
        @tile.kernel
        def fill(out):
            """A docstring
at the margin."""  # fmt: skip
            tile.store(out, 0, value)

        return fill

    assert [result_of(make(value)) for value in (4, 5)] == [4, 5]
