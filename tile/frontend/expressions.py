"""Evaluating expressions, which emits the ops that compute them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tile.errors import (
    Location,
    TileError,
    TileInternalError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)
from tile.frontend import operators, static
from tile.frontend.attributes import get_attribute
from tile.frontend.containers import Dict, List, as_key
from tile.frontend.debugging import emit_breakpoint
from tile.frontend.generators import as_function, consumes_generators
from tile.frontend.host import admit
from tile.frontend.iteration import Walk, find_walk, items_of, unrolled, walk_of
from tile.frontend.limits import MAX_STATIC_ITEMS
from tile.frontend.merging import choose, short_circuit
from tile.frontend.methods import make_dict
from tile.frontend.mutation import now, up_to_date
from tile.frontend.places import Place, nowhere
from tile.frontend.scopes import Closure, Frame, assigned_names, here
from tile.frontend.sequences import reader_of_row
from tile.frontend.strings import format_field
from tile.ir.builder import cursor
from tile.library.builtin import Proxy, active_compiler
from tile.library.constants import describe, known, needs_constant
from tile.library.printing import concatenate


class At:
    """Gives a place to the ops that are emitted, and the errors raised, within it."""

    def __init__(self, loc: Location) -> None:
        self.loc = loc

    def __enter__(self) -> None:
        self.cursor = cursor()
        self.outer, self.cursor.loc = self.cursor.loc, self.loc

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.cursor.loc = self.outer
        if isinstance(error, TileError):
            error.loc = error.loc or self.loc
        elif isinstance(error, Exception) and not isinstance(error, RecursionError):
            message = f"the compiler failed here with {type(error).__name__}: {error}"
            raise TileInternalError(message, self.loc) from error


def evaluate(node: ast.expr, frame: Frame) -> Any:
    with At(frame.locate(node)):
        frame.budget.spend()
        match node:
            case ast.Name():
                return frame.read(node.id)
            case ast.Constant():
                return admit(node.value, "this literal")
            case ast.Attribute():
                return get_attribute(evaluate(node.value, frame), node.attr)
            case ast.Call():
                return frame.budget.check_group(_call(node, frame))
            case ast.Tuple():
                return frame.budget.check_group(_items(node.elts, frame))
            case ast.List():
                return frame.budget.check_group(List(_items(node.elts, frame)))
            case ast.Set():
                return frozenset(map(as_key, _items(node.elts, frame)))
            case ast.Dict():
                return frame.budget.check_group(_dict(node, frame))
            case ast.BinOp():
                left, right = _items([node.left, node.right], frame)
                return operators.binary(operators.BINARY[type(node.op)], left, right)
            case ast.UnaryOp(op=ast.Not(), operand=ast.BoolOp()):
                return operators.logical_not(condition(node.operand, frame))
            case ast.UnaryOp(op=ast.Not()):
                return operators.logical_not(evaluate(node.operand, frame))
            case ast.UnaryOp():
                return operators.unary(
                    operators.UNARY[type(node.op)], evaluate(node.operand, frame)
                )
            case ast.BoolOp():
                return _deciding_operand(node.values, isinstance(node.op, ast.And), frame)
            case ast.Compare():
                return _compare(evaluate(node.left, frame), node.ops, node.comparators, frame)
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                return choose(
                    condition(test, frame),
                    lambda: evaluate(then, frame),
                    lambda: evaluate(otherwise, frame),
                )
            case ast.Subscript(ast.Subscript() as row) if not isinstance(node.slice, ast.Slice):
                with At(frame.locate(row)):
                    rows, key = _items([row.value, row.slice], frame)
                    read = reader_of_row(rows, key)
                    read = read or partial(operators.get_item, operators.get_item(rows, key))
                return read(evaluate(node.slice, frame))
            case ast.Subscript():
                return operators.get_item(*_items([node.value, node.slice], frame))
            case ast.Slice():
                parts = node.lower, node.upper, node.step
                return slice(*(part and known(evaluate(part, frame)) for part in parts))
            case ast.Lambda():
                return make_closure(node, frame)
            case ast.GeneratorExp():
                return _comprehension(node.elt, node.generators, frame)
            case ast.ListComp():
                return List(_comprehension(node.elt, node.generators, frame))
            case ast.SetComp():
                return frozenset(map(as_key, _comprehension(node.elt, node.generators, frame)))
            case ast.DictComp():
                pair = ast.copy_location(ast.Tuple([node.key, node.value]), node)
                return make_dict(_comprehension(pair, node.generators, frame))
            case ast.JoinedStr():
                return concatenate([evaluate(part, frame) for part in node.values])
            case ast.FormattedValue():
                value = evaluate(node.value, frame)
                spec = evaluate(node.format_spec, frame) if node.format_spec else ""
                return format_field(value, node.conversion, spec)
        raise TileSyntaxError("this expression is not supported in a kernel")


def condition(node: ast.expr, frame: Frame) -> Any:
    """Evaluate to a bool, or to a run-time bool scalar."""
    with At(frame.locate(node)):
        if isinstance(node, ast.BoolOp):
            return _short_circuit(node.values, isinstance(node.op, ast.And), frame)
        return operators.truth(evaluate(node, frame))


def assign(target: ast.expr, value: Any, frame: Frame) -> None:
    with At(frame.locate(target)):
        match target:
            case ast.Name():
                if isinstance(known(value), Proxy) and not value.value.name:
                    value.value.name = target.id
                frame.variables[target.id] = value
            case ast.Subscript():
                place_of(target.value, frame).set_item(evaluate(target.slice, frame), value)
            case ast.Attribute():
                place_of(target.value, frame).set(target.attr, value)
            case ast.Starred():
                assign(target.value, value, frame)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for each, item in zip(targets, _unpacked(value, targets), strict=True):
                    assign(each, item, frame)


def _unpacked(value: Any, targets: list[ast.expr]) -> Sequence[Any]:
    refusal = f"cannot unpack {describe(value)} into {len(targets)} names"
    if not find_walk(value):
        raise TileTypeError(refusal)
    items = items_of(value)
    star = next((k for k, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    spare = len(items) - len(targets) + (star is not None)
    if spare < 0 or (spare and star is None):
        raise TileValueError(refusal)
    if star is None:
        return items
    return *items[:star], List(items[star : star + spare]), *items[star + spare :]


def place_of(node: ast.expr, frame: Frame) -> Place:
    """Evaluate what an assignment changes a part of."""
    with At(frame.locate(node)):
        match node:
            case ast.Name(id=name) if name in frame.local_names:

                def put(value: Any) -> None:
                    assign(node, value, frame)
                    if name in frame.function.borrowed_names:
                        frame.unread[name] = here()

                return Place(frame.read(name), put)
            case ast.Subscript():
                return place_of(node.value, frame).item(evaluate(node.slice, frame))
            case ast.Attribute():
                return place_of(node.value, frame).attribute(node.attr)
        return Place(evaluate(node, frame), nowhere(f"`{ast.unparse(node)}`"))


def make_closure(node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Closure:
    defaults = [evaluate(default, frame) for default in node.args.defaults]
    keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    by_keyword = {each.arg: evaluate(default, frame) for each, default in keywords if default}
    return Closure(node, frame.function.file, frame.function.host, frame, defaults, by_keyword)


def _items(nodes: Sequence[ast.expr], frame: Frame) -> tuple[Any, ...]:
    """A later one may change a list that an earlier one gave."""
    items: list[tuple[Any, int]] = []
    for node in nodes:
        if not isinstance(node, ast.Starred):
            items.append((evaluate(node, frame), now()))
        else:
            with At(frame.locate(node)):
                values = items_of(evaluate(node.value, frame))
            frame.budget.spend(len(values))
            items += ((value, now()) for value in values)
    return tuple(up_to_date(*item) for item in items)


def _dict(node: ast.Dict, frame: Frame) -> Dict:
    result = Dict()
    for key, value in zip(node.keys, node.values, strict=True):
        if key:
            name = as_key(evaluate(key, frame))
            result[name] = evaluate(value, frame)
        elif isinstance(entries := evaluate(value, frame), dict):
            result.update(entries)
        else:
            raise TileTypeError(f"`**` needs a dict, not {describe(entries)}")
    return result


def _call(node: ast.Call, frame: Frame) -> Any:
    form = static.form_of(node, frame.function)
    if form is static.static_eval:
        return static.run_eval(node, frame)
    if form is static.static_assert:
        return static.run_assert(node, frame)
    if form is static.static_iter:
        return tuple(static.run_iter(node, frame))
    function, found_at = evaluate(node.func, frame), now()
    if function is breakpoint and not (node.args or node.keywords):
        return emit_breakpoint(frame)
    is_of_generator = bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)
    if is_of_generator and consumes_generators(function) and not node.keywords:
        function, args = _consumer(function, node.args[0], frame)
        args += _items(node.args[1:], frame)
    else:
        args = _items(node.args, frame)
    kwargs: dict[str, Any] = {}
    given_at = now()
    for keyword in node.keywords:
        value = evaluate(keyword.value, frame)
        entries = {keyword.arg: value} if keyword.arg else value
        if not isinstance(entries, dict) or not all(isinstance(key, str) for key in entries):
            raise TileTypeError(f"`**` needs a dict of keywords, not {describe(value)}")
        if repeated := sorted(entries.keys() & kwargs.keys()):
            raise TileTypeError(f"the keyword `{repeated[0]}` is given twice")
        kwargs |= entries
    function, args = up_to_date(function, found_at), up_to_date(args, given_at)
    return active_compiler.get().call(function, args, kwargs)


def _consumer(function: Any, generator: Any, frame: Frame) -> tuple[Any, tuple[Any, ...]]:
    """What to call for `function(generator)`, and on what. Plain items need no loop or branch."""
    first, *others = generator.generators
    with At(frame.locate(first.iter)):
        items = walk_of(evaluate(first.iter, frame))
    if isinstance(items.length, int) and items.length <= MAX_STATIC_ITEMS:
        if function is sum and not any(clause.ifs for clause in generator.generators):
            return function, (_comprehension(generator.elt, [first, *others], frame, items),)
        items = Walk(items.length, items.item, unrolls=True)
    return make_closure(as_function(function, generator), frame), (items,)


def _short_circuit(nodes: Sequence[ast.expr], is_and: bool, frame: Frame) -> Any:
    """The truth of an `and` or an `or`, whose operands may then have any types."""
    first = condition(nodes[0], frame)
    if len(nodes) == 1:
        return first
    rest = partial(_short_circuit, nodes[1:], is_and, frame)
    return choose(first, rest, lambda: False) if is_and else choose(first, lambda: True, rest)


def _deciding_operand(nodes: Sequence[ast.expr], is_and: bool, frame: Frame) -> Any:
    """The value of an `and` or an `or`."""
    first = evaluate(nodes[0], frame)
    if len(nodes) == 1:
        return first
    with At(frame.locate(nodes[0])):
        holds = operators.truth(first)
    rest = partial(_deciding_operand, nodes[1:], is_and, frame)
    if not isinstance(holds, bool):
        return short_circuit(first, holds, rest, is_and=is_and)
    if holds is is_and:
        return rest()
    # Beside a test, a flag of 0 or 1 is a bool, so that the result can serve as a mask.
    is_flag = isinstance(first, int) and first == holds
    return holds if is_flag and (is_and or isinstance(nodes[-1], ast.Compare)) else first


def _compare(left: Any, kinds: list[ast.cmpop], nodes: list[ast.expr], frame: Frame) -> Any:
    right = evaluate(nodes[0], frame)
    result = operators.compare(kinds[0], left, right)
    if len(nodes) == 1:
        return result
    return choose(
        operators.truth(result), lambda: _compare(right, kinds[1:], nodes[1:], frame), lambda: False
    )


def _comprehension(
    element: ast.expr, clauses: list[ast.comprehension], frame: Frame, first: Walk | None = None
) -> tuple[Any, ...]:
    """As in Python, the `first` iterable is evaluated outside its scope."""
    with At(frame.locate(clauses[0].iter)):
        items = iter(unrolled(first or evaluate(clauses[0].iter, frame)))
    scope = frame.comprehension(frozenset(assigned_names(clause.target for clause in clauses)))
    with scope.running():
        return frame.budget.check_group(tuple(_generate(element, clauses, items, scope)))


def _generate(
    element: ast.expr, clauses: list[ast.comprehension], items: Iterator[Any], scope: Frame
) -> Iterator[Any]:
    clause, *inner = clauses
    for item in items:
        assign(clause.target, item, scope)
        if not all(_filter(test, scope) for test in clause.ifs):
            continue
        if not inner:
            yield evaluate(element, scope)
            continue
        with At(scope.locate(inner[0].iter)):
            following = iter(unrolled(evaluate(inner[0].iter, scope)))
        yield from _generate(element, inner, following, scope)


def _filter(node: ast.expr, frame: Frame) -> bool:
    passes = condition(node, frame)
    if not isinstance(passes, bool):
        with At(frame.locate(node)):
            raise needs_constant(
                "the filter of a comprehension must be a constant, as the number of items must",
                "Give every item a value, as in `x if x > 0 else 0`.",
                passes,
            )
    return passes
