"""Blocks that differ in their work are drawn from a counter. Each must still run exactly once."""

import ctypes
import itertools

import numpy as np
import pytest

import tile
from tests.lowering.support import whole, zeros
from tile.lowering.emit import counters
from tile.lowering.program import AddressSlot
from tile.runtime.drivers import current_driver

SIZE, LINE = 64, 3


def add_products(a, b, c, first, stop):
    i, acc = tile.bid(1) * tile.num_blocks(0) + tile.bid(0), tile.zeros((SIZE, SIZE), tile.float32)
    for _ in range(first, stop):
        acc = tile.mma(tile.load(a, (0, 0), (SIZE, SIZE)), tile.load(b, (0, 0), (SIZE, SIZE)), acc)
    tile.store(c, (i, 0), tile.load(c, (i, 0), (SIZE, SIZE)) + acc)


def growing(a, b, counts, c):
    add_products(a, b, c, 0, tile.bid(0))


def shrinking(a, b, counts, c):
    add_products(a, b, c, -tile.bid(0), 0)


def from_memory(a, b, counts, c):
    add_products(a, b, c, 0, tile.load(counts, tile.bid(0), ()))


def returning_early(a, b, counts, c):
    if tile.bid(0) == 0:
        return
    add_products(a, b, c, 0, 1)
    if tile.bid(0) == 2:
        add_products(a, b, c, 0, 1)


def problem(lines):
    """The arguments, and what a launch adds to the last. Block `i` of a line adds `i` products."""
    a, b, counts = whole(SIZE, SIZE), whole(SIZE, SIZE, seed=1), np.arange(LINE, dtype=np.int32)
    added = np.tile(np.kron(counts[:, None], np.float32(a) @ np.float32(b)), (lines, 1))
    return (a, b, counts, zeros(*added.shape)), added


def assert_launches_add_up(function, device):
    lines = 400 if device.kind == "cuda" else 2  # more blocks than the card holds at once
    (arrays, added), kernel = problem(lines), tile.kernel(function)
    on_device = [tile.to_device(each) for each in arrays]
    for _ in range(2):  # the second finds the counter as the first left it
        kernel[LINE, lines](*on_device)
    np.testing.assert_array_equal(on_device[-1].to_numpy(), 2 * added)
    assert "drawn from a counter" in str(kernel.compile(*arrays, arch=device.arch).explain())


@pytest.mark.devices("sim", "cuda")
@pytest.mark.parametrize("function", [growing, shrinking, from_memory, returning_early])
def test_each_block_runs_once(device, function):
    assert_launches_add_up(function, device)


@pytest.mark.devices("sim")
def test_a_launch_leaves_the_counters_of_running_launches_alone(device):
    (arrays, added), kernel = problem(2), tile.kernel(growing)
    kernel[LINE, 2](*arrays)
    simulated = current_driver()
    (address,) = simulated._functions[-1][0].global_addresses.values()
    table = simulated.device.memory.view(address, counters.ENTRIES * 16).view(np.uint64)
    assert not table.any()

    # The next launch looks first at the last two entries, and then at the first.
    simulated.device.launch_numbers = itertools.count(7 * counters.ENTRIES - 3)
    table[-4:], table[:2] = (100, 1, 101, 2), (102, 3)
    before = table.copy()
    kernel[LINE, 2](*arrays)
    np.testing.assert_array_equal(arrays[-1], 2 * added)
    np.testing.assert_array_equal(table, before)


def count_visits(a, b, visits):
    """One block is still running, and has yet to draw, when the next launch begins."""
    acc = tile.zeros((SIZE, SIZE), tile.float32)
    for _ in range(2000 if tile.bid(0) + tile.bid(1) == 0 else 1):
        acc = tile.mma(tile.load(a, (0, 0), (SIZE, SIZE)), tile.load(b, (0, 0), (SIZE, SIZE)), acc)
    tile.atomic_add(visits, (tile.bid(1), tile.bid(0)), 1 + (acc.sum() != acc.sum()))


@pytest.mark.devices("cuda", arch="sm_90")
def test_instances_of_one_graph_at_the_same_time(device):
    """Each is pointed at an output of its own, so that one cannot do another's blocks unseen."""
    from cuda.bindings import driver as cu

    cupy, lines, repeats = pytest.importorskip("cupy"), 1000, 50
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    a, kernel = cupy.asarray(whole(SIZE, SIZE)), tile.kernel(count_visits)
    first, *outputs = (cupy.zeros((lines, LINE), np.int32) for _ in range(1 + len(streams)))
    kernel[LINE, lines](a, a, first)
    compiled = kernel.compile(a, a, first)
    assert "drawn from a counter" in str(compiled.explain())
    tile.synchronize()
    with streams[0]:
        cu.cuStreamBeginCapture(streams[0].ptr, cu.CUstreamCaptureMode(0))
        kernel[LINE, lines](a, a, first)
        _, graph = cu.cuStreamEndCapture(streams[0].ptr)

    node, slots = cu.cuGraphGetNodes(graph, 1)[1][0], compiled.program.slots
    _, details = cu.cuGraphKernelNodeGetParams(node)
    table = (ctypes.c_void_p * len(slots)).from_buffer_copy(
        ctypes.string_at(int(details.kernelParams), 8 * len(slots))
    )
    instances = [cu.cuGraphInstantiate(graph, 0)[1] for _ in streams]
    for instance, output in zip(instances, outputs, strict=True):
        address = ctypes.c_uint64(output.data.ptr)
        table[slots.index(AddressSlot(2))] = ctypes.addressof(address)
        details.kernelParams = ctypes.addressof(table)
        assert not cu.cuGraphExecKernelNodeSetParams(instance, node, details)[0]
    for _ in range(repeats):
        for instance, stream in zip(instances, streams, strict=True):
            assert not cu.cuGraphLaunch(instance, stream.ptr)[0]
    tile.synchronize()
    np.testing.assert_array_equal([each.get() for each in outputs], repeats)


@pytest.mark.cuda
def test_streams_and_graphs_at_the_same_time():
    cupy, lines, repeats = pytest.importorskip("cupy"), 400, 20
    ((*inputs, out), added), kernel = problem(lines), tile.kernel(growing)
    inputs, outputs = list(map(cupy.asarray, inputs)), [cupy.asarray(out) for _ in range(3)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in outputs]
    tile.synchronize()

    def launch(which, stream):
        with stream:
            kernel[LINE, lines](*inputs, outputs[which])

    for _ in range(2):
        launch(2, streams[0])
    streams[0].begin_capture()
    launch(2, streams[0])
    graph = streams[0].end_capture()
    tile.synchronize()
    for _ in range(repeats):
        launch(0, streams[0])
        launch(1, streams[1])
        graph.launch(streams[2])
    tile.synchronize()
    for output, launches in zip(outputs, (repeats, repeats, repeats + 2), strict=True):
        np.testing.assert_array_equal(output.get(), launches * added)
