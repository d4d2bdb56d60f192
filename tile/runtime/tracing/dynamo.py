"""Two functions that Dynamo, the tracer of `torch.compile`, has us evaluate for it.

Dynamo imports this module when it first meets a launch. What cannot go into a graph is a graph
break, after which the same call runs as it does outside, with its own errors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch._dynamo import exc, variables
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import CurrentStreamSource, GlobalSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.streams import StreamVariable
from torch.utils.weak import WeakIdKeyDictionary

from tile.interop.streams import stream_handle
from tile.interop.tracing import is_traced, untraced
from tile.library.aggregates import check_attributes, make_instance
from tile.runtime.binding.constant_keys import Identity, constant_key, is_record
from tile.runtime.binding.surroundings import Surroundings
from tile.runtime.binding.watching import watch
from tile.runtime.tracing import operators
from tile.runtime.tracing.recording import current_stream, launch_or_record
from tile.runtime.tracing.stand_ins import HeldFloat, example
from tile.runtime.tracing.templates import Hole, filler

# For each compiled function, the first two values of each float that it has given to a kernel.
_floats = WeakIdKeyDictionary()


@untraced
def in_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo does not look into `function`, and later tracers run it on tensors with no data."""
    return function(*args, **kwargs)


@untraced
def require_current(stream: Any) -> None:
    """An operator of a graph runs on the current stream, so a launch may name no other."""
    raise RuntimeError("only Dynamo calls this")


def _trace_in_graph(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    reader = _Reader()
    output, proxies, held = reader.output, reader.proxies, set[int]()
    with _breaking_on_errors():
        target = reader.outside_value(function, Identity)
        keywords = {name: reader.read(value) for name, value in kwargs.items()}
        fill = filler((tuple(map(reader.read, args)), keywords))

        def tile_call(*operands: Any) -> Any:
            args, kwargs = fill([_float_in(x) if i in held else x for i, x in enumerate(operands)])
            return target(*args, **kwargs)

        examples = [each.node.meta["example_value"] for each in proxies]
        tests = _rehearse(output, target, partial(tile_call, *examples))
    for test in tests:
        _guard(None, test, "what a tile kernel reads from outside is unchanged")
    for position, number in enumerate(examples):
        if not isinstance(number, torch.SymFloat):
            continue
        if target is launch_or_record and not number.node.expr.is_number:
            held.add(position)
            proxies[position] = _holding(output, proxies[position])
        else:
            proxies[position] = float(number)
    proxy = output.create_proxy("call_function", tile_call, tuple(proxies), {})
    return wrap_fx_proxy(output.current_tx, proxy)


def _rehearse(output: Any, target: Any, call: Callable[[], Any]) -> set[Callable[[], bool]]:
    """Make the call on tensors with no data, to learn its errors and what it depends on."""
    rules = getattr(target, "_tile_rules", None)  # of its gradients, which run only later
    found: list[operators.Dependency] = [(rules, watch(rules))] if rules else []
    token = operators.dependencies.set(found)
    try:
        with output.fake_mode:
            call()
    finally:
        operators.dependencies.reset(token)
    for subject, _ in found:
        _refuse_pending_changes(output.side_effects, subject)
    return {test for _, test in found}


def _holding(output: Any, number: Any) -> Any:
    """PyTorch compiles again for each value of a float, unless it only meets tensors."""

    def add(function: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = output.create_proxy("call_function", function, args, kwargs)
        return wrap_fx_proxy(output.current_tx, proxy).as_proxy()

    return add(torch.mul, add(torch.ones, (), dtype=torch.float64, device="cpu"), number)


def _float_in(tensor: Any) -> Any:
    return HeldFloat(tensor) if is_traced(tensor) else tensor.item()


def _trace_require_current(stream: Any) -> Any:
    reader, stream = _Reader(), stream.realize()
    with _breaking_on_errors():
        if isinstance(stream, variables.GetAttrVariable) and stream.name == "cuda_stream":
            stream = stream.obj.realize()
        entered = list(reader.output.current_tx.symbolic_stream_state.cur_stream_stack)
        is_current = isinstance(stream.source, CurrentStreamSource) and len(entered) == 1
        if is_current or (len(entered) > 1 and stream is entered[-1].realize()):
            return variables.ConstantVariable.create(None)
        is_outside = isinstance(stream, StreamVariable | variables.UserDefinedObjectVariable)
        value = (
            reader.outside_value(stream, stream_handle) if is_outside else reader.constant(stream)
        )
        handle = stream_handle(value)
        if len(entered) > 1 or handle != current_stream():
            raise ValueError("the launch names a stream other than the current one")
    _guard(None, lambda: handle == current_stream(), "a tile launch's stream is the current one")
    return variables.ConstantVariable.create(None)


@contextmanager
def _breaking_on_errors() -> Iterator[None]:
    try:
        yield
    except exc.TorchDynamoException:
        raise
    except Exception as error:
        exc.unimplemented(
            gb_type="A call of tile cannot go into the graph",
            context="",
            explanation=f"{type(error).__name__}: {error}",
            hints=[],
        )


def _guard(source: Any, holds: Callable[..., bool], text: str) -> None:
    """Compile again when `holds` is false: of the value at `source`, or with None of nothing."""

    def check(value: Any) -> bool:
        try:
            return holds(value) if source else holds()
        except Exception:
            return False

    def tile_guard(builder: Any, guard: Any) -> None:
        manager = builder.get_guard_manager(guard) if source else builder.guard_manager.root
        manager.add_lambda_guard(check, [text], guard.user_stack)

    install_guard((source or GlobalStateSource()).make_guard(tile_guard))


def _refuse_pending_changes(effects: Any, subject: Any) -> None:
    """Dynamo makes a function's assignments after its graph has run: too late for a kernel."""
    changed = {key: x for key, x in effects.id_to_variable.items() if effects.is_modified(x)}
    if not changed:
        return
    around = Surroundings(subject)
    reached = around.objects()
    names = {read.variable for read in around.reads.values()} | around.code.names
    for key, variable in changed.items():
        assigned = set(effects.store_attr_mutations.get(variable, ()))
        if isinstance(variable, variables.NewGlobalVariable):
            is_read = isinstance(variable.source, GlobalSource) and bool(assigned & names)
        else:
            is_whole = not assigned or isinstance(variable, variables.CellVariable)
            is_read = key in reached and (is_whole or around.may_read(assigned))
        if is_read:
            raise ValueError("the compiled function changes something that the kernel reads")


class _Reader:
    """Turns Dynamo's variables into a template, whose holes `proxies` fill."""

    def __init__(self) -> None:
        self.output = InstructionTranslator.current_tx().output
        self.proxies: list[Any] = []

    def read(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return self._numpy_scalar(variable)
        if isinstance(variable, variables.TensorVariable) or self._varies(variable):
            self.proxies.append(variable.as_proxy())
            return Hole(len(self.proxies) - 1)
        return self._group(variable, self.read)

    def constant(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return self._numpy_scalar(variable)
        if isinstance(variable, variables.TensorVariable):
            raise TypeError("a constant cannot be or capture an array")
        return self._group(variable, self.constant)

    def _varies(self, variable: Any) -> bool:
        """A float costs the launch its place in a CUDA graph, so it must be seen to change."""
        if not isinstance(variable, variables.SymNodeVariable):
            return False
        number = variable.sym_num
        if not isinstance(number, torch.SymFloat) or number.node.hint is None:
            return True
        seen = _floats.setdefault(self.output.root_tx.f_code, {}).setdefault(str(number), [])
        if len(seen) < 2 and repr(example(number)) not in seen:
            seen.append(repr(example(number)))
            if len(seen) == 2:  # PyTorch has noted that it had to be a constant
                TensorifyState.force_specializations -= {*map(str, number.node._expr.free_symbols)}
        return len(seen) == 2

    def _group(self, variable: Any, read: Callable[[Any], Any]) -> Any:
        tx = self.output.current_tx
        if isinstance(variable, variables.SymNodeVariable):
            return variable.evaluate_expr(self.output)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, variables.FunctoolsPartialVariable) and not variable.source:
            keywords = {name: self.constant(x) for name, x in variable.keywords.items()}
            args = map(self.constant, variable.args)
            return partial(self.constant(variable.func), *args, **keywords)
        kind = variable.python_type()
        if kind in (tuple, list, torch.Size):
            items = [read(item) for item in variable.unpack_var_sequence(tx)]
            return items if kind is list else tuple(items)
        if kind is dict and not variable.source:
            return {name: read(x) for name, x in variable.keys_as_python_constant().items()}
        if hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.frozen:
            names = [each.name for each in dataclasses.fields(kind)]
            if not is_record(instance := getattr(variable, "value", None)):
                if isinstance(instance, kind):
                    check_attributes(instance)
                fields = {name: read(variable.var_getattr(tx, name)) for name in names}
                return make_instance(kind, fields)
        if variable.source is None or isinstance(variable, variables.ConstantVariable):
            return variable.as_python_constant()
        return self.outside_value(variable, Identity if hasattr(kind, "compile") else constant_key)

    def outside_value(self, variable: Any, key_of: Callable[[Any], Any]) -> Any:
        """Dynamo itself takes two closures of one function, or objects of one class, for equal."""
        source = variable.source
        if source is None:
            return variable.as_python_constant()
        scopes = {"L": self.output.local_scope, "G": self.output.global_scope}
        value = eval(source.name, _get_closure_vars() | scopes)
        key = key_of(value)

        def is_same(other: Any) -> bool:
            return bool(key_of(value) == key and (other is value or key_of(other) == key))

        _guard(source, is_same, f"{source.name} is the same to a tile kernel")
        return value

    def _function(self, variable: Any) -> FunctionType:
        """One that the compiled function defines."""
        cells = variable.closure.items if variable.closure else ()
        contents = (self.constant(self.output.side_effects.load_cell(cell)) for cell in cells)
        function = FunctionType(
            variable.get_code(), variable.f_globals, closure=tuple(map(CellType, contents))
        )
        if variable.defaults:
            function.__defaults__ = self.constant(variable.defaults)
        if variable.kwdefaults:
            function.__kwdefaults__ = self.constant(variable.kwdefaults)
        return function

    def _numpy_scalar(self, variable: Any) -> Any:
        """Dynamo holds NumPy's scalars, like its arrays, in tensors."""
        if variable.source:
            return self.outside_value(variable, constant_key)
        known = variable.as_proxy().node.meta["example_value"].constant
        if known is None or known.ndim:
            raise TypeError("a graph can hold only PyTorch's tensors, not NumPy's arrays")
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return np.asarray(known)[()]


for _function, _tracer in ((in_graph, _trace_in_graph), (require_current, _trace_require_current)):
    VariableBuilder._id_dispatch()[id(_function)] = partial(
        lambda tracer, builder, value: variables.LambdaVariable(tracer), _tracer
    )
