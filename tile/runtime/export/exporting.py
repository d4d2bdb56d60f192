"""From a kernel and examples of its arguments to the two files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tile.errors import TileError, TileInternalError, TileUnsupportedFeatureError
from tile.lowering.target import SM_86, closest_target, find_target
from tile.runtime.binding.arguments import Binding
from tile.runtime.binding.parameters import Rule
from tile.runtime.compiling.translation import Translation
from tile.runtime.export.interface import Interface
from tile.runtime.export.names import check_function_name
from tile.runtime.export.source import source
from tile.runtime.export.variants import Examples, variants


def export(
    folder: str | os.PathLike[str],
    name: str,
    archs: str | Sequence[str],
    rules: Mapping[str, Rule],
    values: Sequence[Any],
    translate: Callable[[Binding], Translation],
) -> tuple[Path, Path]:
    """Nothing is written unless everything compiles."""
    folder = Path(folder)
    check_function_name(name)
    targets = {find_target(each) for each in ([archs] if isinstance(archs, str) else archs)}
    if not targets:
        raise ValueError("give at least one architecture, such as 'sm_90'")

    binding = Examples(rules, values, are_large=False)
    ordinary, large = translate(binding), None
    interface = Interface(name, binding, ordinary.written)
    try:
        large = translate(Examples(rules, values, are_large=True))
    except TileInternalError:
        raise
    except TileError:
        pass  # it needs int32 extents, so it would refuse such arrays in Python too
    variants_for = partial(variants, ordinary, large, binding.arguments, interface.alignments)
    found = {target: list(variants_for(target)) for target in targets}
    for target in (x for x in targets if not x.is_for_one_arch):
        smaller = closest_target(target, SM_86)  # since later cards may have less shared memory
        need = max(variant.program.shared_bytes for variant in found[target])
        if need > smaller.shared_bytes and smaller not in found:
            with suppress(TileUnsupportedFeatureError):  # its options may need the larger card
                found[smaller] = list(variants_for(smaller))
    newest_first = sorted(found, key=lambda target: -target.number)
    compiled = [variant for target in newest_first for variant in found[target]]

    constants = dict(zip(rules, binding.template, strict=True))
    header = interface.header(ordinary.function.name, [x.name for x in newest_first], constants)
    paths, code = (folder / f"{name}.h", folder / f"{name}.c"), source(interface, compiled)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, (header, code), strict=True):
        path.write_text(text, encoding="ascii")
    return paths
