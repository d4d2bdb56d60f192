"""Methods, named tuples, complex numbers, and the host arrays that are not NumPy's plain ones."""

import array
import pickle
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import tile


def on_host(x):
    return x if isinstance(x, np.ndarray) else x.to_numpy()


@dataclass
class Optimiser:
    weights: object
    rate: float = 0.5
    block: int = 8
    steps: int = 0

    def __post_init__(self):
        self.options = SimpleNamespace(taps=[1, 2], clip=None, owner=self)
        self.history = np.array([object()])

    @property
    def gain(self):
        return sum(self.options.taps)

    def change(self, gradient):
        return self.rate * gradient * self.gain

    @tile.kernel
    def step(self, gradients):
        change = self.change(tile.load(gradients, 0, self.block))
        if self.options.clip is not None and not hasattr(self, "unclipped"):
            change = tile.minimum(change, self.options.clip)
        tile.store(self.weights, 0, tile.load(self.weights, 0, self.block) - change)

    @tile.autotune([{"SIZE": 4}, {"SIZE": 8}])
    @tile.kernel
    def reset(self, SIZE: tile.Constant[int]):
        for i in range(tile.num_tiles(self.weights, 0, SIZE)):
            tile.store(self.weights, i, tile.full(SIZE, self.rate, tile.float32))


@pytest.mark.devices(arch="sm_90")
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_method_reads_its_object_at_each_launch(device, is_on_device):
    place = tile.to_device if is_on_device else np.array
    gradients, expected = place(np.ones(8, np.float32)), np.zeros(8)
    optimiser = Optimiser(place(np.zeros(8, np.float32)))
    changes = [("steps", 1)] * 3 + [("rate", 2.0), ("block", 4), ("clip", 1.0), ("unclipped", 1)]
    for name, value in [*changes, ("taps", [5]), ("weights", place(np.zeros(8, np.float32)))]:
        setattr(optimiser.options if name in ("clip", "taps") else optimiser, name, value)
        optimiser.step[1](gradients)
        is_clipped = optimiser.options.clip and not hasattr(optimiser, "unclipped")
        expected *= name != "weights"
        expected[: optimiser.block] -= 1 if is_clipped else optimiser.change(1)
        assert np.array_equal(on_host(optimiser.weights), expected), name
    for optimiser.rate in (3.0, 4.0, 5.0, 6.0):
        optimiser.reset[lambda _: 1]()
        assert (on_host(optimiser.weights) == optimiser.rate).all()


def test_a_new_object_rate_or_unread_attribute_compiles_nothing():
    gradients = np.ones(8, np.float32)
    Optimiser(gradients.copy()).step[1](gradients)
    count = len(list(Optimiser.step.definition.translations))
    other = Optimiser(gradients.copy(), rate=1.0, steps=9)
    tile.launch(None, 1, other.step, [gradients])
    Optimiser.step[1](other, gradients)
    assert (other.weights == -5).all() and len(
        list(Optimiser.step.definition.translations)
    ) == count
    assert "store" in other.step.compile(gradients).ir


def test_a_change_to_the_class_is_seen(monkeypatch):
    optimiser = Optimiser(np.zeros(8, np.float32))
    optimiser.step[1](np.ones(8, np.float32))
    monkeypatch.setattr(Optimiser, "change", lambda self, gradient: gradient * self.steps - 2)
    optimiser.step[1](np.ones(8, np.float32))
    assert (optimiser.weights == 0.5).all()


def test_a_method_can_be_pickled():
    step = pickle.loads(pickle.dumps(Optimiser(np.zeros(8, np.float32)).step))
    step[1](np.ones(8, np.float32))
    assert (step.instance.weights == -1.5).all()


def test_a_method_of_a_torch_module():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.arange(4.0))

        @tile.kernel
        def scale(self, x):
            tile.store(x, 0, tile.load(x, 0, 4) * tile.load(self.weight, 0, 4))

        def forward(self, x):
            x = x + 1
            self.scale[1](x)
            return x + 1

    module = Scale()
    for run in (module, torch.compile(module, backend="aot_eager")):
        assert run(torch.ones(4)).tolist() == [1, 3, 5, 7]


@tile.kernel
def put(out, function, value):
    tile.store(out, 0, function(value))


def test_a_kernel_with_no_self_is_only_kept_in_a_class():
    class Kernels:
        store = put

    Kernels().store[1](out := np.zeros(1), abs, -2)
    assert out[0] == 2


class Span(NamedTuple):
    data: object
    start: int

    def first(self):
        return tile.load(self.data, self.start, ())


def test_named_tuples_and_complex_numbers(device):
    data, out = tile.to_device(np.arange(4.0)), tile.to_device(np.zeros(1, np.complex128))
    for k in range(4):
        put[1](out, Span.first, Span(data, k))
        assert on_host(out)[0] == k
        put[1](out, np.conj, 0.1 + k * 0.2j)
        assert on_host(out)[0] == 0.1 - k * 0.2j
    put[1](narrow := np.zeros(1, np.complex64), lambda z: z * np.float32(2), 1 + 2j)
    assert narrow[0] == 2 + 4j


@pytest.mark.devices(arch="sm_90")
def test_a_constant_may_be_a_list_a_dict_or_an_object(device):
    @tile.kernel
    def count(out, shape: tile.Constant, options: tile.Constant):
        tile.store(out, 0, tile.ones(shape, tile.int32).sum() * options["inner"].gain)

    out = tile.to_device(np.zeros(1))
    for shape, gain in [([2, 3], 1.5)] * 3 + [([2, 4], 1.5), ([2, 4], 2)]:
        count[1](out, shape, {"inner": SimpleNamespace(gain=gain)})
        assert on_host(out)[0] == np.prod(shape) * gain


def test_a_function_may_capture_a_table():
    table, out = np.arange(4), np.zeros(1)
    for table[2] in (5, 6):
        put[1](out, lambda i: table[i], 2)
        assert out[0] == table[2]


@tile.kernel
def double(source, target):
    tile.store(target, 0, tile.load(source, 0, 4) * 2)


class Wrapper:
    """As a pandas Series or an xarray DataArray does, it gives NumPy its data or a copy."""

    def __init__(self, data, *, copies=False):
        self.data, self.copies = data, copies

    def __array__(self, dtype=None, copy=None):
        return self.data.copy() if self.copies else self.data


def test_buffers_and_what_converts_to_numpy(device):
    numbers = array.array("i", [1, 2, 3])
    double[1](numbers, memoryview(numbers))
    double[1](Wrapper(np.asarray(numbers), copies=True), Wrapper(out := np.zeros(3, np.int32)))
    assert out.tolist() == [4, 8, 12]
    for target in (Wrapper(out, copies=True), memoryview(numbers).toreadonly()):
        with pytest.raises(ValueError, match="'target' is read-only"):
            double[1](numbers, target)


def test_pandas_and_xarray():
    pandas, xarray = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    double[1](pandas.Series([1.0, 2.0]), out := xarray.DataArray(np.zeros(2)))
    assert out.values.tolist() == [2, 4]


def test_dates_and_text(device):
    @tile.kernel
    def edit(days, later, names):
        tile.store(later, 0, tile.load(days, 0, 4) + 7)
        letters = tile.load(names, (0, 0), (2, 3))
        tile.store(names, (0, 0), tile.where(letters > 96, letters - 32, letters))

    days = np.array(["2020-01-30", "1969-12-31"], "M8[D]")
    for names in (np.array(["abc", "d"]), np.array([b"abc", b"d"])):
        edit[1](days, later := np.zeros_like(days), names)
        assert (later == days + 7).all() and names.astype(str).tolist() == ["ABC", "D"]
    with pytest.raises(tile.TileTypeError, match="unit"):
        edit[1](days, days.astype("M8[s]"), names)


def test_another_byte_order(device):
    @tile.kernel
    def twice_over(a, b, records):
        tile.store(a, 0, tile.load(a, 0, 4) + 1)
        tile.store(b, 0, tile.load(b, 0, 4) * 2)
        tile.store(records["n"], 0, tile.load(records, 0, 2).n + 1)

    numbers, records = np.arange(8, dtype=">f4"), np.ones(2, [("n", ">i2"), ("x", ">f8", 2)])
    for _ in range(3):
        twice_over[1](numbers[:4], numbers[3:7], records)
    assert numbers.tolist() == [3, 4, 5, 38, 32, 40, 48, 7]
    assert records["n"].tolist() == [4, 4] and (records["x"] == 1).all()
    assert "float32" in double.compile(numbers, numbers).ir
