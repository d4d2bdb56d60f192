"""A launch that has been traced, and how it runs once XLA has given it buffers.

A call is known by a digest of all that it means. So an executable from JAX's cache on disk finds
the call that this process has traced, or none.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tile.interop.arrays import OwnArray
from tile.interop.view import ArrayView
from tile.lowering.program import VECTOR_BYTES
from tile.runtime.arrays.device_array import asarray
from tile.runtime.binding.arguments import Argument
from tile.runtime.binding.grid import Grid, checked_grid
from tile.runtime.compiling.translation import Translation
from tile.runtime.launch.general import Launched, run
from tile.runtime.launch.native import words_of
from tile.runtime.launch.packing import operand_of
from tile.runtime.launch.recipes import Inputs
from tile.runtime.settings import settings
from tile.runtime.tracing.configurations import configured, grid_among, translated
from tile.runtime.tracing.templates import substituted
from tile.runtime.xla.handler import Handler, Place, Request

_calls: dict[int, Call] = {}


@dataclass(frozen=True)
class _Choice:
    translation: Translation
    arguments: Sequence[Argument]  # each view's owner is its `Place`
    grid: Grid

    def meaning(self) -> str:
        translation = self.translation
        arguments = [
            x.scalar.tobytes() if x.scalar is not None else [(y.owner, y.shape) for y in x.views]
            for x in self.arguments
        ]
        return repr(
            (translation.text, translation.places, translation.options, arguments, self.grid)
        )


class Call:
    """`args` has a view with no memory for each array. `grids` comes from `grids_of`."""

    def __init__(self, kernel: Any, grids: Sequence[Any], args: Sequence[Any]) -> None:
        self._kernel, self._grids, self._args, self._settings = kernel, grids, args, settings.get()
        bound = [(x, x.bind(values, as_cutile=True)) for x, values in configured(kernel, args, {})]
        self._choices: dict[int, _Choice] = {}
        for position, variant in translated(bound).items():
            arguments, grid = bound[position][1].arguments, grids[position % len(grids)]
            self._choices[position] = _Choice(variant.value, arguments, checked_grid(grid))
            for argument in (arguments[each] for each in variant.value.written):
                if not all(view.owner.is_result for view in argument.views):
                    raise ValueError(
                        f"argument '{argument.name}' is a JAX array, which cannot change, but "
                        f"{kernel.definition.function.__name__} writes to it; pass an "
                        "OutputPlaceholder or an InputOutput"
                    )

    def register(self) -> int:
        """Its key. Executables may run at any time, so calls last as long as the process."""
        meaning = self._settings, [(n, choice.meaning()) for n, choice in self._choices.items()]
        key = int.from_bytes(hashlib.sha256(repr(meaning).encode()).digest()[:8]) >> 1
        _calls.setdefault(key, self)
        return key

    def serve(self, handler: Handler, request: Request) -> None:
        on_host, device = request.stream is None, self._settings.device

        def placed(view: ArrayView) -> ArrayView:
            address = request.address_of(view.owner)
            return replace(view, address=address, on_host=on_host, stream=request.stream)

        if on_host and device in (None, "cuda"):  # JAX has chosen the device
            device = "cpu"
        token = settings.set(replace(self._settings, device=device))
        try:
            choice = self._choose(request, placed)
            arguments = [replace(x, views=list(map(placed, x.views))) for x in choice.arguments]
            launched = run(choice.translation, arguments, choice.grid, request.stream)
            if launched and not handler.has(request):
                _add_node(handler, request, launched, choice.grid)
        finally:
            settings.reset(token)

    def _choose(self, request: Request, placed: Any) -> _Choice:
        first = next(iter(self._choices.values()))
        if len(self._choices) == 1:
            return first

        def array(x: Any) -> Any:
            return asarray(OwnArray(placed(x._view))) if isinstance(x, OwnArray) else x

        kernel, args = self._kernel, substituted(array, self._args)
        given = kernel.definition.signature.bind_partial(*args).arguments
        position = kernel.choose(grid_among(self._grids, kernel, args, {}), request.stream, given)
        return self._choices.get(position, first)


def _add_node(handler: Handler, request: Request, launched: Launched, grid: Grid) -> None:
    """Only addresses differ between runs, and XLA keeps what is written apart from the rest."""
    views = [view for argument in launched.arguments for view in argument.views]
    if launched.start is None or any(view.address % VECTOR_BYTES for view in views):
        return
    marked = [
        replace(x, views=[replace(y, address=y.owner) for y in x.views]) for x in launched.arguments
    ]
    words = words_of(Inputs(list(map(operand_of, marked)), grid), request.stream or 0)
    places = {index: word for index, word in enumerate(words) if isinstance(word, Place)}
    numbers = [0 if index in places else int(word) for index, word in enumerate(words)]
    handler.add(request, launched.start(), numbers, places)


def serve(handler: Handler, request: Request) -> None:
    if request.key not in _calls:
        raise RuntimeError("this tile kernel was traced in another process; trace it again")
    _calls[request.key].serve(handler, request)
