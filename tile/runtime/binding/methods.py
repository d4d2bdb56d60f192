"""Kernels that are methods. Their first parameter is named `self`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from tile.runtime.binding.parameters import is_method


class BoundKernel:
    """A kernel, tuned or not, with its `self`."""

    def __init__(self, kernel: Any, instance: object) -> None:
        self.kernel, self.instance = kernel, instance

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self.kernel[grid], self.instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a kernel cannot be called directly; launch it as method[grid](...)")

    def __iter__(self) -> NoReturn:
        raise TypeError("a kernel is not iterable")

    def launch(self, launch: Callable[..., None], stream: Any, grid: Any, args: Any) -> None:
        launch(stream, grid, self.kernel, (self.instance, *args))

    def compile(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel.compile(self.instance, *args, **kwargs)

    def export(self, folder: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel.export(folder, self.instance, *args, **kwargs)

    def tune(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel.tune(grid, self.instance, *args, **kwargs)

    def replace_hints(self, **hints: Any) -> BoundKernel:
        return BoundKernel(self.kernel.replace_hints(**hints), self.instance)


def bound_to(kernel: Any, instance: object, owner: type | None = None) -> Any:
    """What an instance's attribute gives. A kernel with no `self` is only kept in the class."""
    is_bound = instance is not None and is_method(kernel.definition.rules)
    return BoundKernel(kernel, instance) if is_bound else kernel
