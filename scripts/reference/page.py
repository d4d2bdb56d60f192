"""The text of the page: for each public name, its docstring, arguments, dtypes and example."""

import inspect
import re
import tomllib
from enum import Enum
from pathlib import Path

import tile
from scripts.reference.dtypes import FAMILIES, can_try, describe_dtypes
from scripts.reference.examples import run_example
from tile.library.memory.raw import RawArrayMemory

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
SOURCE = tomllib.loads(Path(__file__).with_name("entries.toml").read_text())

INTRODUCTION = """\
# Reference

[language.md](language.md) has the rules that the operations share, and [numerics.md](numerics.md)
their accuracy. [kernels.md](kernels.md) covers `tile.kernels`.

An example is the body of a kernel, launched as one block, unless it is marked as host code. The
comments show what its lines gave when they were run; floats are rounded to three places.

**Dtypes** says what the operands may be, and after the arrow, what the result then is. *Floats* are
{floats}. *Storage floats* are {storage floats}.

`python -m scripts.reference` writes this page.
"""

# A name goes under the first heading that lists its module.
SECTIONS = {
    "The grid": "library.grid",
    "Loads and stores": "library.memory.tiled",
    "Gathers, scatters and atomics": "library.memory.indexed library.memory.atomics",
    "Arrays": "library.memory.arrays library.memory.raw",
    "Making tiles": "library.values library.constructors library.random",
    "Shapes and indexing": "library.shapes library.indexing library.matrices library.scattering",
    "Conversions": "dtypes library.conversion",
    "Arithmetic": "library.elementwise.(arithmetic|powers|bitwise|comparisons)",
    "Mathematical functions": "library.elementwise.(mathematics|special) library.derivatives",
    "Complex numbers": "library.records.complex_numbers",
    "Matrix products": "library.matmul",
    "Reductions, scans and sorting": "library.folds library.sorting library.searching",
    "Structs": "records library.records",
    "Printing and checks": "library.checks library.printing frontend.strings",
    "Inline PTX": "library.assembly",
    "Compile time": "frontend",
    "Options and annotations": "enums annotations",
    "On the host": "runtime interop",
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


def given_for(name):
    given = SOURCE["entries"].get(name, {})
    return {"example": given} if isinstance(given, str) else given


def meanings(function, given):
    """For each parameter, its own description, or the usual one, or None."""
    known = SOURCE["arguments"] | given.get("arguments", {})
    return {each: known.get(each) for each in inspect.signature(function).parameters}


def needs_trying(function, given):
    return not {"dtypes", "host"} & given.keys() and bool(inspect.signature(function).parameters)


def omissions():
    """What entries.toml still has to say."""
    for name, value in documented().items():
        given = given_for(name)
        if not {"example", "host"} & given.keys():
            yield f"{name} needs an example"
        if inspect.isfunction(value):
            mentioned = re.findall(r"\w+", " ".join(value.__doc__.split("`")[1::2]))
            for each, meaning in meanings(value, given).items():
                if not meaning and each not in mentioned:
                    yield f"{name} needs a description of `{each}`, here or in its docstring"
            if needs_trying(value, given) and not can_try(value):
                yield f"{name} needs its dtypes"


def entry(name, value):
    given = given_for(name)
    title, details = name, ""
    if inspect.isfunction(value):
        title += signature(value)
        is_tried = given and needs_trying(value, given) and can_try(value)
        arguments = meanings(value, given).items()
        facts = {
            "Arguments": " ".join(f"`{each}`: {text}." for each, text in arguments if text),
            "Dtypes": describe_dtypes(value) if is_tried else given.get("dtypes"),
        }
        details = "\n".join(f"- **{label}:** {text}" for label, text in facts.items() if text)
    elif isinstance(value, type):
        details = "\n".join(members(value))
    parts = [f"### `{title}`", given.get("text") or inspect.getdoc(value), details]
    if "host" in given:
        parts.append(f"```py\n# On the host\n{run_example(given['host'], on_host=True)}\n```")
    elif "example" in given:
        parts.append(f"```py\n{run_example(given['example'], on_host=False)}\n```")
    return "\n\n".join(filter(None, parts))


def section_of(value):
    for heading, modules in SECTIONS.items():
        if any(re.match(rf"tile\.{module}\b", value.__module__) for module in modules.split()):
            return heading
    raise LookupError(f"no section lists the module {value.__module__}")


def public():
    named = {name: getattr(tile, name) for name in sorted(tile.__all__)}
    return named | {"RawArrayMemory": RawArrayMemory}


def is_exception(value):
    return isinstance(value, type) and issubclass(value, Exception)


def documented():
    """The names that get an entry."""
    return {
        name: value
        for name, value in public().items()
        if inspect.isfunction(value)
        or (isinstance(value, type) and value.__doc__ and not is_exception(value))
        or "text" in given_for(name)
    }


def page():
    entries = {heading: [] for heading in SECTIONS}
    for name, value in documented().items():
        heading = "Options and annotations" if "text" in given_for(name) else section_of(value)
        entries[heading].append(entry(name, value))
    errors = [
        "## Exceptions\n\nSome print under cuTile's names for them.\n",
        "| Class | A traceback shows | Means |",
        "|---|---|---|",
    ]
    errors += (
        f"| `{name}` | `{x.__name__}` | {x.__doc__} |"
        for name, x in public().items()
        if is_exception(x)
    )
    families = {name: ", ".join(map(str, dtypes)) for name, dtypes in FAMILIES.items()}
    sections = (f"## {heading}\n\n" + "\n\n".join(found) for heading, found in entries.items())
    return (
        "\n\n".join([INTRODUCTION.format_map(families).strip(), *sections, "\n".join(errors)])
        + "\n"
    )
