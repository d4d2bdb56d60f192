"""Every Python sample in the README and the manual runs.

A page's samples are one script, in order. A sample may be preceded by an HTML comment:
`<!-- needs: cuda torch -->` runs it only on a GPU and with those modules, and
`<!-- raises: TileTypeError -->` expects that error.
"""

import importlib.util
import linecache
import re
from contextlib import nullcontext
from pathlib import Path

import pytest

import tile

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(
    r"(?:<!-- (needs|raises): (.*?) -->\s*)?^```python\n((?s:.*?))^```", re.MULTILINE
)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if SAMPLE.search(page.read_text())
]


def is_there(need, device):
    return device.kind == "cuda" if need == "cuda" else importlib.util.find_spec(need)


@pytest.mark.devices("cpu", "cuda", arch="sm_90")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples(page, device):
    text, names = page.read_text(), {"__name__": __name__}
    for sample in SAMPLE.finditer(text):
        directive, argument, code = sample.groups()
        if directive == "needs" and not all(is_there(need, device) for need in argument.split()):
            continue
        # Like a notebook's cell, with the page's own line numbers.
        source = "\n" * text.count("\n", 0, sample.start(3)) + code
        cell = f"<{page.name} at {sample.start()}>"
        linecache.cache[cell] = len(source), None, source.splitlines(keepends=True), cell
        with pytest.raises(getattr(tile, argument)) if directive == "raises" else nullcontext():
            exec(compile(source, cell, "exec"), names)
