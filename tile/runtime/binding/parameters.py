"""What a kernel's annotations ask of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, NoneType, SimpleNamespace
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from tile.annotations import ArrayAnnotation, ConstantAnnotation, ListAnnotation, ScalarAnnotation
from tile.frontend.objects import Reads

Marker = ConstantAnnotation | ArrayAnnotation | ScalarAnnotation | ListAnnotation


class Rule(NamedTuple):
    """The annotation of one value. That of a tuple may have a rule for each item."""

    marker: Marker | None = None
    items: tuple[Rule, ...] | None = None
    repeats: bool = False  # `tuple[A, ...]`
    reads: Reads | None = None  # of an object, where one may be passed
    conflict: str = ""  # why no value can be passed

    @property
    def is_constant(self) -> bool:
        return isinstance(self.marker, ConstantAnnotation)

    def for_items(self, count: int) -> tuple[Rule, ...]:
        if self.items is None:
            return (self,) * count
        if self.repeats:
            return self.items * count
        if len(self.items) != count:
            raise TypeError(f"its annotation asks for {len(self.items)} items, not {count}")
        return self.items


def parameter_rules(function: Callable[..., Any]) -> dict[str, Rule]:
    names = dict(_enclosing_names(function))
    rules = {
        name: _rule(_evaluated(parameter.annotation, function, names))
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
    }
    if is_method(rules):
        rules["self"] = rules["self"]._replace(reads=Reads())
    return rules


def is_method(rules: Mapping[str, Rule]) -> bool:
    return next(iter(rules), None) == "self"


def _enclosing_names(function: Any) -> Iterator[tuple[str, Any]]:
    """The locals of the scope that is defining `function`, which postponed annotations may use."""
    if not any(isinstance(each, str) for each in function.__annotations__.values()):
        return
    frame = inspect.currentframe()
    while frame is not None:
        codes = (each for each in frame.f_code.co_consts if isinstance(each, CodeType))
        if any(code is function.__code__ for code in codes):
            yield from frame.f_locals.items()
            return
        frame = frame.f_back


def _evaluated(annotation: Any, function: Any, names: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return get_type_hints(holder, function.__globals__, names, include_extras=True)["hint"]
    except NameError:
        if "Const" in annotation or "Annotated" in annotation or "Int64" in annotation:
            raise
        return Any  # a plain type that is imported only for type checkers


def _rule(annotation: Any, inherited: Marker | None = None) -> Rule:
    markers = {inherited} if inherited else set()
    if get_origin(annotation) is Union and get_args(annotation)[1:] == (NoneType,):
        return _rule(get_args(annotation)[0], inherited)._replace(items=None)
    if get_origin(annotation) is Annotated:
        annotation, *metadata = get_args(annotation)
        markers |= {each for each in metadata if isinstance(each, Marker)}
    if len(markers) > 1:
        kinds = " and ".join(sorted(type(each).__name__ for each in markers))
        return Rule(conflict=f"it has annotations that exclude each other: {kinds}")
    marker = markers.pop() if markers else None
    if get_origin(annotation) is not tuple or not hasattr(annotation, "__args__"):
        return Rule(marker, reads=Reads() if isinstance(marker, ConstantAnnotation) else None)
    items = get_args(annotation)
    repeats = items[-1:] == (...,)
    items = items[:-1] if repeats else items
    return Rule(marker, tuple(_rule(item, marker) for item in items), repeats)
