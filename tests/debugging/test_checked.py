"""`tile.checked()` reports races and broken promises, and nothing else."""

import re
import time

import numpy as np
import pytest

import tile


def run_checked(kernel, blocks, *arguments):
    with tile.checked():
        kernel[blocks](*arguments)


@tile.kernel
def smooth(x):
    left = tile.load(x, offset=(0, tile.bid(0) * 4 - 1), shape=(2, 4))
    tile.store(x, (0, tile.bid(0)), left + 1)


def test_the_message_names_the_element_both_blocks_and_both_lines():
    with pytest.raises(tile.TileRaceError) as caught:
        run_checked(smooth, 2, np.zeros((2, 8), np.float32))
    line = smooth._pyfunc.__code__.co_firstlineno
    assert str(caught.value) == (
        "two blocks race on `x[0, 3]`: block (1, 0, 0) reads it\n"
        f"  test_checked.py:{line + 2}, in smooth\n"
        "    left = tile.load(x, offset=(0, tile.bid(0) * 4 - 1), shape=(2, 4))\n"
        "           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n"
        f"  and block (0, 0, 0) writes it at test_checked.py:{line + 3}, in smooth\n"
        "    tile.store(x, (0, tile.bid(0)), left + 1)\n"
        "    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n"
        "  Give each block its own elements, use atomics, or order them by release and acquire."
    )


def read(x, out):
    tile.store(out, tile.bid(0), tile.gather(x, 2))


def write(x, out):
    tile.scatter(x, 2, 1)


def update(x, out):
    tile.atomic_add(x, 2, 1, memory_order="RELAXED")


def update_for_this_block(x, out):
    tile.atomic_add(x, 2, 1, memory_scope="BLOCK")


def atomic_read(x, out):
    value = tile.load(x, 2, (), memory_order="RELAXED", memory_scope="DEVICE")
    tile.store(out, tile.bid(0), value)


def masked_write(x, out):
    tile.scatter(x, tile.arange(8) - 2, 1, mask=tile.arange(8) != 4)


def failed_exchange(x, out):
    tile.atomic_cas(x, 2, 99, 1, memory_order="RELAXED")


@tile.kernel
def in_turn(first, second, x, out):
    if tile.bid(0) == 0:
        first(x, out)
    else:
        second(x, out)


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        (read, write, True),
        (write, write, True),
        (write, update, True),
        (read, update, True),
        (write, atomic_read, True),
        (update, update_for_this_block, True),
        (write, failed_exchange, True),
        (read, read, False),
        (update, update, False),
        (update, atomic_read, False),
        (read, atomic_read, False),
        (read, failed_exchange, False),
        (write, masked_write, False),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_which_accesses_conflict(first, second, races):
    for pair in [(first, second), (second, first)]:
        arguments = *pair, np.zeros(4, np.int32), np.zeros(2, np.int32)
        if races:
            with pytest.raises(tile.TileRaceError, match=re.escape("`x[2]`")):
                run_checked(in_turn, 2, *arguments)
        else:
            run_checked(in_turn, 2, *arguments)


@tile.kernel
def locked_sum(lock, total, taking, giving, late):
    while tile.atomic_cas(lock, tile.bid(0) % lock.shape[0], 0, 1, memory_order=taking) == 1:
        pass
    if not late:
        tile.store(total, 0, tile.load(total, 0, 4) + 1)
    tile.atomic_xchg(lock, tile.bid(0) % lock.shape[0], 0, memory_order=giving)
    if late:
        tile.store(total, 0, tile.load(total, 0, 4) + 1)


def test_a_correct_lock_is_no_race():
    total = np.zeros(4, np.int32)
    run_checked(locked_sum, 256, np.zeros(1, np.int32), total, "ACQUIRE", "RELEASE", False)
    assert total.tolist() == [256] * 4


@pytest.mark.parametrize(
    ("locks", "taking", "giving", "late"),
    [
        (1, "RELAXED", "RELEASE", False),
        (1, "ACQUIRE", "RELAXED", False),
        (1, "ACQUIRE", "RELEASE", True),
        (2, "ACQUIRE", "RELEASE", False),
    ],
    ids=["no acquire", "no release", "after the release", "two locks"],
)
def test_a_faulty_lock_is_a_race(locks, taking, giving, late):
    arrays = np.zeros(locks, np.int32), np.zeros(4, np.int32)
    with pytest.raises(tile.TileRaceError, match=re.escape("`total[0]`")):
        run_checked(locked_sum, 4, *arrays, taking, giving, late)


@tile.kernel
def last_block_sums(parts, done, total, silent):
    """Every block but `silent` releases its part."""
    tile.store(parts, tile.bid(0), tile.bid(0))
    if tile.bid(0) == silent:
        count = tile.atomic_add(done, 0, 1, memory_order="RELAXED")
    else:
        count = tile.atomic_add(done, 0, 1, memory_order="RELEASE")
    if count == tile.num_blocks(0) - 1:
        tile.load(done, 0, (), memory_order="ACQUIRE", memory_scope="DEVICE")
        tile.store(total, 0, tile.load(parts, 0, 64).sum())


def test_atomic_updates_pass_releases_on():
    def arrays():
        return np.zeros(50, np.int32), np.zeros(1, np.int32), np.zeros(1, np.int32)

    run_checked(last_block_sums, 50, *(right := arrays()), -1)
    assert right[2] == sum(range(50))
    with pytest.raises(tile.TileRaceError, match=re.escape("`parts[17]`")):
        run_checked(last_block_sums, 50, *arrays(), 17)


@tile.kernel
def forgotten_reader(x, flag, out):
    if tile.bid(0) < 2:
        read(x, out)
    if tile.bid(0) > 0:
        tile.atomic_add(flag, 0, 1)
    if tile.bid(0) == 2:
        write(x, out)


def test_an_ordered_reader_does_not_hide_an_earlier_one():
    with pytest.raises(tile.TileRaceError, match=re.escape("block (0, 0, 0) reads it")):
        run_checked(forgotten_reader, 3, *(np.zeros(4, np.int32) for _ in range(3)))


@tile.kernel
def copy(source, target):
    tile.store(target, tile.bid(0), tile.load(source, tile.bid(0), 4).astype(target.dtype))


def test_overlapping_arguments_are_compared_by_address():
    x = np.arange(16, dtype=np.int32)
    run_checked(copy, 4, x, x)
    run_checked(copy, 2, x[::2], x[1::2])
    run_checked(copy, 2, x.view(np.int8)[:16:2], x.view(np.int8)[1:16:2])
    with pytest.raises(tile.TileRaceError, match=re.escape("`source[8]`")):
        run_checked(copy, 4, x[::-1], x)
    with pytest.raises(tile.TileRaceError, match=re.escape("`target[4]`")):
        run_checked(copy, 2, x, x.view(np.int8)[11:])


@tile.kernel
def fill_items(arrays):
    tile.store(arrays[tile.bid(0) % 2].slice(0, 1, 3), (0, 1), tile.ones((1, 2), tile.float32))


def test_slices_and_lists_are_named_as_the_host_sees_them():
    arrays = [np.zeros((4, 4), np.float32).T for _ in range(2)]
    run_checked(fill_items, 2, arrays)
    with pytest.raises(tile.TileRaceError, match=re.escape("`arrays[0][1, 2]`")):
        run_checked(fill_items, 3, arrays)


def unchecked_load(x, n):
    return tile.load(x, n, 4, check_bounds=False).sum()


def unchecked_gather(x, n):
    return tile.gather(x, tile.arange(4) - n + 1, mask=tile.arange(4) < 3, check_bounds=False).sum()


def unchecked_store(x, n):
    tile.store(x.slice(0, 0, 8), n, tile.zeros(4, x.dtype), check_bounds=False)
    return 0


def raw_load(x, n):
    return x.get_raw_memory().load_offset(n * 9)


def divisible(x, n):
    return tile.assume_divisible_by(n * n + 7, 8)


@tile.kernel
def promise(function, x, n):
    tile.store(x, 0, function(x, n))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unchecked_load, "block (0, 0, 0) reads element (10,) of `x`, whose shape is (10,)"),
        (unchecked_gather, "reads element (-1,) of `x`"),
        (unchecked_store, "writes element (8,) of a view of `x`, whose shape is (8,)"),
        (raw_load, "reads offset 18 of the raw memory of `x`, which spans 10 elements"),
        (divisible, "the value is 11, which breaks the promise that 8 divides it"),
    ],
)
def test_broken_promises(function, message):
    run_checked(promise, 1, function, np.zeros(10, np.int32), 1)
    with pytest.raises(tile.TileBoundsError, match=re.escape(message)) as caught:
        run_checked(promise, 1, function, np.zeros(10, np.int32), 2)
    assert caught.value.loc.function == function.__name__


@pytest.mark.devices("sim", "cuda", arch="sm_90")
def test_device_arrays_are_copied(device):
    x = tile.to_device(np.arange(16, dtype=np.int32))
    copy[2](x[:8], x[8:])
    run_checked(copy, 2, x[::2], x[1::2])
    assert x.to_numpy().tolist() == [0, 0, 2, 2, 4, 4, 6, 6] * 2
    with pytest.raises(tile.TileRaceError):
        run_checked(copy, 2, x[:8], x[1:9])


@tile.kernel
def histogram(x, bins):
    tile.atomic_add(bins, tile.load(x, tile.bid(0), 128), 1)


def test_thousands_of_blocks_take_seconds():
    x, bins = np.random.default_rng(0).integers(0, 256, 128 * 2000), np.zeros(256, np.int32)
    start = time.process_time()
    run_checked(histogram, 2000, x, bins)
    assert time.process_time() - start < 10
    assert bins.tolist() == np.bincount(x).tolist()
