"""Write docs/reference.md from the docstrings of the public names: python -m scripts.reference"""

import inspect
import re
from enum import Enum
from pathlib import Path

import tile
from tile.library.memory.raw import RawArrayMemory

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

INTRODUCTION = """\
# Reference

Every public name, from its docstring. [language.md](language.md) has the rules that they share, and
[numerics.md](numerics.md) their accuracy. `python -m scripts.reference` writes this page.
"""

# A name goes under the first heading that lists its module.
SECTIONS = {
    "The grid": "library.grid",
    "Loads and stores": "library.memory.tiled",
    "Gathers, scatters and atomics": "library.memory.indexed library.memory.atomics",
    "Arrays": "library.memory.arrays library.memory.raw",
    "Making tiles": "library.values library.constructors library.random",
    "Shapes and indexing": "library.shapes library.indexing library.matrices",
    "Conversions": "dtypes library.conversion",
    "Arithmetic": "library.elementwise.(arithmetic|powers|bitwise|comparisons)",
    "Mathematical functions": "library.elementwise.(mathematics|special)",
    "Complex numbers": "library.records.complex_numbers",
    "Matrix products": "library.matmul",
    "Reductions, scans and sorting": "library.folds library.sorting library.searching",
    "Structs": "records library.records",
    "Printing and checks": "library.checks library.printing frontend.strings",
    "Inline PTX": "library.assembly",
    "Compile time": "frontend",
    "Options and annotations": "enums annotations",
    "On the host": "runtime interop",
    "Exceptions": "errors",
}


class Spelled(str):
    """A default that shows as it would be written."""

    __repr__ = str.__str__


def spelled(default):
    if isinstance(default, Enum):
        return Spelled(f"{type(default).__name__}.{default.name}")
    if isinstance(default, tile.DType) or default is ...:
        return Spelled(getattr(default, "name", "..."))
    return default


def signature(function):
    parameters = [
        each.replace(annotation=each.empty, default=spelled(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def members(cls):
    if issubclass(cls, Enum):
        yield f"Members: {', '.join(f'`{name}`' for name in cls.__members__)}."
        return
    plain = []
    for name, member in vars(cls).items():
        if not name.startswith("_") and (
            inspect.isfunction(member) or isinstance(member, property)
        ):
            title = f"`.{name}{signature(member) if inspect.isfunction(member) else ''}`"
            if member.__doc__:
                yield f"- {title}: {' '.join(member.__doc__.split())}"
            else:
                plain.append(f"`.{name}`")
    if plain:
        yield f"- {', '.join(plain)}"


def entry(name, value):
    is_class = isinstance(value, type)
    title = name if is_class else name + signature(value)
    parts = [f"### `{title}`", inspect.getdoc(value), "\n".join(members(value)) if is_class else ""]
    return "\n\n".join(filter(None, parts))


def section_of(value):
    for heading, modules in SECTIONS.items():
        if any(re.match(rf"tile\.{module}\b", value.__module__) for module in modules.split()):
            return heading
    raise LookupError(f"no section lists the module {value.__module__}")


def page():
    entries = {heading: [] for heading in SECTIONS}
    public = {name: getattr(tile, name) for name in sorted(tile.__all__)} | {
        "RawArrayMemory": RawArrayMemory
    }
    for name, value in public.items():
        if inspect.isfunction(value) or (isinstance(value, type) and value.__doc__):
            entries[section_of(value)].append(entry(name, value))
    sections = (f"## {heading}\n\n" + "\n\n".join(found) for heading, found in entries.items())
    return INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
