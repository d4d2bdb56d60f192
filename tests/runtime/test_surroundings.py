"""A kernel sees the present value of whatever it reads from outside, however it is launched."""

import dataclasses
import enum
import functools
import os
import pickle
import sys
import types
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tile
from tests.runtime.common import run_python, write_script
from tile.runtime import definition
from tile.runtime.compiling import translation

pytestmark = pytest.mark.devices(arch="sm_90")

GAIN = 2.0
config = types.ModuleType("config")
TABLE, OPTIONS, ARRAY = [1.0, 2.0], {"gain": 2.0, "nested": {"gains": [2.0]}}, np.full(3, 2.0)
LARGE = np.full(20_000, 2.0)


class Plain:
    gain = 2.0

    def scaled(self):
        return self.gain

    @property
    def through_global(self):
        return GAIN

    @classmethod
    def of_class(cls):
        return cls.gain

    def __getitem__(self, key):
        return self.gain


class Derived(Plain):
    def scaled(self):
        return super().scaled()


class Slotted:
    __slots__ = ("gain",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: float = 0.0
    shared = 2.0

    def __neg__(self):
        return GAIN

    def method(self):
        return GAIN


@dataclasses.dataclass
class Mutable:
    gain: float = 2.0


class Mode(enum.Enum):
    ONLY = 0

    def gain(self):
        return GAIN


class Point(tile.Struct):
    x: tile.float32

    def scaled(self):
        return self.x * GAIN


class Body(tile.Struct):
    at: Point


plain, derived, slotted, frozen, mutable = Plain(), Derived(), Slotted(), Frozen(), Mutable()

weak, vectorised = weakref.ref(plain), np.vectorize(lambda _: GAIN)


def helper():
    return GAIN


def with_default(gain=2.0):
    return gain


def with_keyword(*, gain=2.0):
    return gain


def patched():
    return 2.0


@tile.function
def marked():
    return helper()


@contextmanager
def managed():
    yield GAIN


def in_manager():
    with managed() as gain:
        return gain


def field_of(owner):
    return owner.gain


def by_import():
    import config_of_surroundings

    return config_of_surroundings.gain


def or_default():
    try:
        return config.optional
    except AttributeError:
        return 2.0


RETURNING = {2.0: lambda: 2.0, 3.0: lambda: 3.0, 5.0: lambda: 5.0}


def rebind(name, make=lambda value: value):
    return lambda patch, value: patch.setitem(globals(), name, make(value))


def attribute(owner, name, make=lambda value: value):
    return lambda patch, value: patch.setattr(owner, name, make(value), raising=False)


def item(owner, key):
    return lambda patch, value: owner.__setitem__(key, value)


def absent_if_two(owner, name, make=lambda value: value):
    def change(patch, value):
        patch.setitem(owner, name, make(value))
        if value == 2:
            del owner[name]

    return change


def cell():
    gain = 2.0

    def change(patch, value):
        nonlocal gain
        gain = value

    return (lambda: gain), change


def in_environment(patch, value):
    patch.setenv("GAIN_OF_TEST", str(value))


def fixed(value):
    return RETURNING[value]


READS = {
    "global": (lambda: GAIN, rebind("GAIN")),
    "numpy scalar": (lambda: GAIN, rebind("GAIN", np.float32)),
    "tuple": (lambda: max(GAIN[0], GAIN[1]), rebind("GAIN", lambda value: (0.0, value))),
    "cell": cell(),
    "helper's global": (lambda: marked(), rebind("GAIN")),
    "manager's global": (in_manager, rebind("GAIN")),
    "module": (lambda: config.gain, attribute(config, "gain")),
    "module as a value": (lambda: field_of(config), attribute(config, "gain")),
    "class": (lambda: Plain.gain, attribute(Plain, "gain")),
    "base class": (lambda: field_of(Derived), attribute(Plain, "gain")),
    "class of a dataclass": (lambda: Frozen(1.0).shared, attribute(Frozen, "shared")),
    "dataclass": (lambda: field_of(frozen), rebind("frozen", Frozen)),
    "method": (lambda: frozen.method(), rebind("GAIN")),
    "operator": (lambda: -frozen, rebind("GAIN")),
    "enum's method": (lambda: Mode.ONLY.gain(), rebind("GAIN")),
    "struct's method": (lambda: Body(Point(1.0)).at.scaled(), rebind("GAIN")),
    "rebound helper": (lambda: helper(), rebind("helper", fixed)),
    "code": (lambda: patched(), attribute(patched, "__code__", lambda x: fixed(x).__code__)),
    "default": (lambda: with_default(), attribute(with_default, "__defaults__", lambda x: (x,))),
    "keyword default": (lambda: with_keyword(), item(with_keyword.__kwdefaults__, "gain")),
    "hidden builtin": (
        lambda: abs(-2.0),
        absent_if_two(globals(), "abs", lambda value: HIDING[value]),
    ),
    "list item": (lambda: tile.static_eval(TABLE[1]), item(TABLE, 1)),
    "list": (lambda: tile.static_eval(max(TABLE)), item(TABLE, 1)),
    "new list": (lambda: tile.static_eval(max(TABLE)), rebind("TABLE", lambda value: [value])),
    "length": (lambda: tile.static_eval(len(TABLE)), rebind("TABLE", lambda n: [0] * int(n))),
    "unrolled": (lambda: tuple(x for x in tile.static_iter(TABLE))[1], item(TABLE, 1)),
    "either": (
        lambda: tile.static_eval((plain if TABLE else config).gain),
        attribute(plain, "gain"),
    ),
    "dict": (lambda: tile.static_eval(OPTIONS["gain"]), item(OPTIONS, "gain")),
    "dict.get": (lambda: tile.static_eval(OPTIONS.get("x", 2.0)), absent_if_two(OPTIONS, "x")),
    "nested": (
        lambda: tile.static_eval([*OPTIONS.values()][1]["gains"][0]),
        item(OPTIONS["nested"]["gains"], 0),
    ),
    "array": (lambda: tile.static_eval(float(ARRAY.mean())), item(ARRAY, ...)),
    "large array": (lambda: tile.static_eval(float(np.max(LARGE))), item(LARGE, -1)),
    "object": (lambda: tile.static_eval(plain.gain), attribute(plain, "gain")),
    "object's method": (lambda: tile.static_eval(derived.scaled()), attribute(derived, "gain")),
    "object's class": (lambda: tile.static_eval(field_of(Derived())), attribute(Plain, "gain")),
    "class method": (lambda: tile.static_eval(Derived.of_class()), attribute(Derived, "gain")),
    "object's index": (lambda: tile.static_eval(plain[TABLE]), attribute(plain, "gain")),
    "property": (lambda: tile.static_eval(Plain().through_global), rebind("GAIN")),
    "slot": (lambda: tile.static_eval(field_of(slotted)), attribute(slotted, "gain")),
    "astuple": (
        lambda: tile.static_eval(dataclasses.astuple(mutable)[0]),
        attribute(mutable, "gain"),
    ),
    "getattr": (
        lambda: tile.static_eval(getattr(config, "X".lower(), 2.0)),
        absent_if_two(vars(config), "x"),
    ),
    "new attribute": (
        lambda: tile.static_eval(or_default()),
        absent_if_two(vars(config), "optional"),
    ),
    "partial": (
        lambda: tile.static_eval(helper()),
        rebind("helper", lambda value: functools.partial(with_default, value)),
    ),
    "vectorised": (lambda: tile.static_eval(float(vectorised(0))), rebind("GAIN")),
    "weak": (lambda: tile.static_eval(weak().gain), attribute(plain, "gain")),
    "import": (lambda: tile.static_eval(by_import()), attribute(config, "gain")),
    "environ": (lambda: tile.static_eval(float(os.environ["GAIN_OF_TEST"])), in_environment),
    "getenv": (lambda: tile.static_eval(float(os.getenv("GAIN_OF_TEST"))), in_environment),
}
HIDING = {2.0: None, 3.0: lambda x: 3.0, 5.0: lambda x: 5.0}


@pytest.fixture
def translations():
    with mock.patch.object(definition, "translate", wraps=definition.translate) as counting:
        yield counting


def storing(read):
    @tile.kernel
    def store(out, TILE: tile.Constant[int] = 1):
        tile.store(out, 0, tile.full((TILE,), read(), out.dtype))

    return store


@pytest.mark.parametrize("name", READS)
def test_a_change_is_seen_and_going_back_is_free(name, monkeypatch, translations):
    read, change = READS[name]
    monkeypatch.setitem(sys.modules, "config_of_surroundings", config)
    store, out = storing(read), np.zeros(1, np.float32)
    for value in [2.0, 3.0, 3.0, 5.0, 2.0, 3.0, 2.0]:
        change(monkeypatch, value)
        store[1](out)
        assert out[0] == value
    assert translations.call_count == 3


@tile.kernel
def put_gain(out, TILE: tile.Constant[int] = 1):
    tile.store(out, 0, tile.full((TILE,), GAIN, out.dtype))


@tile.kernel
def put_result(out, function):
    tile.store(out, 0, tile.full((1,), function(), out.dtype))


def launches():
    fresh, bound = put_gain.replace_hints(), put_gain.replace_hints()[1]
    tuned = tile.autotune([{"TILE": 1}], quiet=True)(fresh)
    copied, one = pickle.loads(pickle.dumps(put_gain)), np.ones((1, 1), np.float32)
    return {
        "subscript": lambda out: fresh[1](out),
        "kept subscript": bound,
        "launch": lambda out: tile.launch(None, (1,), fresh, (out, 1)),
        "tuned": lambda out: tuned[1](out),
        "pickled": lambda out: copied[1](out),
        "argument": lambda out: put_result[1](out, helper),
        "epilogue": lambda out: tile.kernels.matmul(one, one[0], out, epilogue=lambda x: x * GAIN),
    }


@pytest.mark.parametrize(
    "way", ["subscript", "kept subscript", "launch", "tuned", "pickled", "argument", "epilogue"]
)
def test_every_way_to_launch(device, way, monkeypatch):
    launch, out = launches()[way], tile.empty(1, tile.float32)
    for value in [2.0] * 4 + [3.0] * 4 + [2.0, 3.0, 2.0]:
        monkeypatch.setitem(globals(), "GAIN", value)
        launch(out)
        assert out.to_numpy()[0] == value


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_values_that_take_turns_need_no_general_launch(device, monkeypatch):
    fresh, out = put_gain.replace_hints(), tile.empty(1, tile.float32)
    with mock.patch.object(definition, "run", wraps=definition.run) as general:
        for value in "223232323":
            monkeypatch.setitem(globals(), "GAIN", float(value))
            fresh[1](out)
            assert out.to_numpy()[0] == float(value)
    assert general.call_count == 3


def test_compile(monkeypatch):
    out, texts = np.zeros(1, np.float32), []
    for value in [2.0, 3.0, 2.0]:
        monkeypatch.setitem(globals(), "GAIN", value)
        texts.append(put_gain.compile(out).program)
    assert texts[0] is texts[2]
    assert ["0x40400000" in each.ptx or "1077936128" in each.ptx for each in texts] == [0, 1, 0]


def test_values_that_python_finds_equal_are_told_apart(monkeypatch):
    out = np.zeros(1, np.float32)
    for value in [0.0, -0.0, 0, -0.0]:
        monkeypatch.setitem(globals(), "GAIN", value)
        put_gain[1](out)
        assert np.signbit(out[0]) == np.signbit(value)


def test_a_deleted_global_is_an_error(monkeypatch):
    out = np.zeros(1, np.float32)
    put_gain[1](out)
    monkeypatch.delitem(globals(), "GAIN")
    with pytest.raises(tile.TileSyntaxError, match="`GAIN` is not defined"):
        put_gain[1](out)


def test_a_method_of_an_array_of_records(monkeypatch):
    @tile.kernel
    def scale(bodies, out):
        tile.store(out, 0, tile.load(bodies, 0, 1).at.scaled())

    out = np.zeros(1, np.float32)
    for value in [2.0, 3.0]:
        monkeypatch.setitem(globals(), "GAIN", value)
        scale[1](np.ones(1, Body), out)
        assert out[0] == value


def test_a_tuned_kernel_leaves_a_choice_that_no_longer_compiles(device, monkeypatch):
    @tile.autotune([{"TILE": 2}, {"TILE": 4}], quiet=True)
    @tile.kernel
    def put_size(out, TILE: tile.Constant[int]):
        tile.static_assert(TILE == GAIN)
        tile.store(out, 0, tile.full((1,), TILE, out.dtype))

    out = tile.empty(1, tile.float32)
    for value in [2, 2, 2, 4, 4, 2]:
        monkeypatch.setitem(globals(), "GAIN", value)
        put_size[1](out)
        assert out.to_numpy()[0] == value


def test_what_is_not_read_may_change_for_free(translations):
    state, table, data = Plain(), {"gain": 1.0}, np.zeros(2)
    store = storing(lambda: tile.static_eval(state.scaled() * table.get("gain") * len(data)))
    out = np.zeros(1, np.float32)
    for step in range(3):
        state.step = table["step"] = data[0] = step
        store[1](out)
    assert (out[0], translations.call_count) == (4, 1)


def test_a_change_that_leaves_the_kernel_as_it_was_needs_no_back_end():
    table, out = [5.0, 0.0], np.zeros(1, np.float32)
    store = storing(lambda: tile.static_eval(max(table)))
    with mock.patch.object(
        translation, "compile_in_time", wraps=translation.compile_in_time
    ) as end:
        for table[1] in [1.0, 2.0, 3.0]:
            store.compile(out)
    assert end.call_count == 1


def test_what_compiling_itself_writes_is_no_change(translations):
    log, memo, count = [], {}, 0

    def gain():
        nonlocal count
        count += 1
        log.append(count)
        return memo.setdefault("gain", 2.0)

    store, out = storing(lambda: tile.static_eval(gain())), np.zeros(2, np.float32)
    for size in [1, 2, 1, 2]:
        store[1](out, size)
    assert log == [1, 2]
    memo["gain"] = 3.0
    store[1](out)
    assert out[0] == 3


def test_a_change_while_compiling_is_seen(monkeypatch):
    translate, store, out = definition.translate, storing(helper), np.zeros(1, np.float32)

    def interrupted(*arguments):
        function = translate(*arguments)
        monkeypatch.setitem(globals(), "GAIN", 3.0)  # as another thread might
        return function

    monkeypatch.setattr(definition, "translate", interrupted)
    store[1](out)
    store[1](out)
    assert out[0] == 3


def test_a_module_that_is_first_imported_while_compiling(tmp_path, monkeypatch):
    write_script(tmp_path / "config_of_surroundings.py", "gain = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    store, out = storing(lambda: tile.static_eval(by_import())), np.zeros(1, np.float32)
    store[1](out)
    with mock.patch("config_of_surroundings.gain", 3.0):
        store[1](out)
    del sys.modules["config_of_surroundings"]
    assert out[0] == 3


def test_the_check_of_a_helper_calls_no_audit_hook():
    """Such a hook cannot be removed, and PyTorch's compiler leaves one."""
    script = """if True:
        import sys
        from tile.runtime.binding.watching import watch
        def helper(x=1): return x
        is_current = watch(lambda: helper())
        sys.addaudithook(lambda event, _: event == "object.__getattr__" and print(event))
        print(is_current())
    """
    assert run_python("-c", script).split() == ["True"]
