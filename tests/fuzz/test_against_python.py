"""Random programs must compute as kernels what they compute as plain Python with NumPy.

pytest tests/fuzz/test_against_python.py --device cpu --fuzz 2000 --fuzz-seed 1
"""

import random

import numpy as np
import pytest

import tile
from tests.frontend.support import define

OUTSIDE = """
TABLE, ARRAY = [5, 3, 8, 1, 9], np.array([[4, 9, 2], [3, 5, 7]], np.int32)
SPARSE = {1: 4, 7: 2, 30: 5}
def adder(amount):
    return lambda x: (x + amount) % 97
def bump(items, by):
    items[by % 3] = (items[0] + by) % 97
"""
START = """
def program(a, b):
    c, total, f = 1, 0, abs
    items, spare, named = [a, 2, b], [4, b, 6], {"x": a, "y": 3}
    t = np.array([a, b, 1, 2, 3, 4])
"""
END = "    return state(a, b, c, f(5), total * 4, *items, *spare, *named.values(), *t)\n"
STATE = """
def state(*numbers):
    return functools.reduce(lambda result, x: (result * 31 + int(x)) % 65521, numbers, 0)
"""


class Writer:
    """Its numbers stay small, and its floats are quarters, so that all is exact."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.serial, self.names = 0, ["a", "b", "c"]

    def source(self, depth):
        return OUTSIDE + STATE + START + "".join(self.block(depth, 1, in_loop=False)) + END

    def number(self, depth=1):
        if not depth:
            return self.pick([*self.names, *self.names, "2", "7"])
        x, y = (self.number(self.random.randrange(depth)) for _ in range(2))
        name = self.pick([*self.names, "t[a % 6]"])
        return self.pick(
            [
                f"({x} * 3 + {y}) % 97",
                f"({x} if {self.condition(depth - 1)} else {y})",
                f"TABLE[{x} % 10 - 5]",
                f"ARRAY[{x} % 2, {y} % 3]",
                f"SPARSE.get({x}, {y})",
                f"items[{x} % 3]",
                f"spare[{x} % 3 - 3]",
                f"named['{self.pick('xy')}']",
                f"t[{x} % 6]",
                f"t[{name} % 4 : 3 + {name} % 4][{y} % 3]",
                f"f({x})",
                f"({x}, {y}, 5)[{y} % 3]",
                f"sum(each * {x} for each in items) % 97",
                "max(each + k for k, each in enumerate(spare)) % 97",
            ]
        ).join("()")

    def condition(self, depth=1):
        x, y = self.number(depth), self.number(0)
        tests = f"{x} % 2", f"{x} < {y}", f"{x} % 3 == 0 or {y} > 9", f"{x} in items"
        return self.pick([*tests, f"any(each > {x} for each in spare)", f"{x} not in SPARSE"])

    def assignment(self):
        x, y = self.number(2), self.number()
        return self.pick(
            [
                *[f"{self.pick('abc')} = {x}"] * 4,
                f"total += {x} % 8 / 4",
                f"total = 0 if {self.condition()} else total + 1",
                f"items[{y} % 3] = {x}",
                f"spare[{self.pick('012')}] += {x} % 5",
                f"items.append({x}); c = items.pop(0)",
                f"items = [(each + {y}) % 97 for each in spare]",
                "items, spare = spare, items",
                f"spare = items{self.pick(['', '[:]', '.copy()'])}",
                f"bump(items, {x})",
                f"named['{self.pick('xy')}'] = {x}",
                f"t[{y} % 6] = {x}",
                "t[c % 5 : c % 5 + 2] = t[::-3]",
                f"t[t > {y}] -= 1",
                "t = t[t % 6]",
                f"f = {self.pick([f'adder({y})', 'abs', f'functools.partial(min, {y})'])}",
                f"a, *rest = {x}, *items; b = rest[-1]",
            ]
        )

    def block(self, depth, level, in_loop):
        for _ in range(self.random.randint(1, 3)):
            yield from self.statement(depth, level, in_loop)
        if level > 1 and self.random.random() < 0.3:
            jumps = ["break", "continue"] * 2 * in_loop + [END.strip()]
            yield f"{'    ' * level}{self.pick(jumps)}\n"

    def statement(self, depth, level, in_loop):
        indent, kind = "    " * level, self.pick(["=", "=", "if", "for", "for", "while"])
        if kind == "=" or not depth:
            yield f"{indent}{self.assignment()}\n"
            return
        self.serial += 1
        name, count, names = f"i{self.serial}", f"{self.number()} % 4", self.names
        if kind == "if":
            yield f"{indent}if {self.condition()}:\n"
        elif kind == "while":
            yield f"{indent}{name} = 0\n{indent}while {name} < {count}:\n{indent}    {name} += 1\n"
        else:
            sources = f"range({count})", f"reversed(range({count}))", "range(2)", "(a, 3)", "items"
            source = self.pick([*sources, "list(spare)", "TABLE[:2]"])
            head = self.pick([f"{name} in {source}", f"_, {name} in zip(TABLE, {source})"])
            yield f"{indent}for {head}:\n"
        self.names = names if kind == "if" else [*names, name]
        yield from self.block(depth - 1, level + 1, in_loop or kind != "if")
        self.names = names
        if self.random.random() < 0.3:
            yield f"{indent}else:\n"
            yield from self.block(depth - 1, level + 1, in_loop)


@tile.kernel
def tabulate(program, out):
    tile.store(out, (tile.bid(0), tile.bid(1)), program(tile.bid(0), tile.bid(1) * 7))


def seeds(config, device, default):
    count = config.getoption("fuzz") or (default if device.kind == "interpreter" else default // 10)
    return range(config.getoption("fuzz_seed") * count, (config.getoption("fuzz_seed") + 1) * count)


@pytest.mark.devices(arch="sm_90")
def test_programs(device, pytestconfig):
    refused, tried = [], seeds(pytestconfig, device, 30)
    for seed in tried:
        source = Writer(seed).source(3 if pytestconfig.getoption("fuzz") else 2)
        program, out = define(source)["program"], np.zeros((3, 2), np.int64)
        try:
            tabulate[out.shape](program, out)
        except tile.TileTypeError as error:  # lists that only some paths share
            assert "may or may not hold" in error.message, source
            refused.append(seed)
        else:
            assert out.tolist() == [[program(a, b * 7) for b in range(2)] for a in range(3)], source
    assert len(refused) <= len(tried) / 3


def random_subscript(generator, shape):
    """Source for a key, in which `p` is 1 and `i` holds 1, -1 and 0, at run time."""
    keys, picked = [], generator.choice(["i", "i[:, None]", "[1, 0, 1]"])
    for extent in shape:
        slices = ":", "::-1", "1:", "::2", "p : p + 1", f"p - 1 : p + {extent - 1} : 2"
        slices += "p : p - 1 : -1", "p - 3 : p - 2"
        keys.append(generator.choice([*slices, "0", "-1", "p", "-p", "i", picked, picked]))
    if generator.random() < 0.4:
        start = generator.randrange(len(keys) + 1)
        keys[start : generator.randint(start, len(keys))] = ["..."]
    if generator.random() < 0.3:
        keys.insert(generator.randrange(len(keys) + 1), "None")
    return ", ".join(keys)


@tile.kernel
def with_subscripts(function, a, indices, p, out, shape: tile.Constant, part: tile.Constant):
    results = function(tile.load(a, 0, a_size(shape)).reshape(shape), tile.load(indices, 0, 3), p)
    tile.static_assert(results[0].shape == part)
    tile.store(out, 0, tile.cat([each.reshape(-1) for each in results], 0))


def a_size(shape):
    return np.prod(shape).item()


@pytest.mark.devices(arch="sm_90")
def test_subscripts(device, pytestconfig):
    for seed in seeds(pytestconfig, device, 40):
        generator = random.Random(seed)
        shape = tuple(generator.choices([2, 3, 4], k=generator.randint(1, 3)))
        key = random_subscript(generator, shape)
        source = f"""def function(x, i, p):
            y, z, w = x.copy(), x.copy(), x.copy()
            y[{key}] = np.cumsum(x[{key}]).reshape(x[{key}].shape)
            z[{key}] += 100
            w[{key}] = np.sum(x[{key}], 0) if x[{key}].ndim else -1
            return x[{key}], y, z, w, TABLE[{key}]
        """
        a, indices = np.arange(np.prod(shape), dtype=np.int32), np.array([1, -1, 0], np.int32)
        function = define(source, TABLE=-a.reshape(shape))["function"]
        results = function(a.reshape(shape), indices, 1)
        expected = np.concatenate([each.ravel() for each in results])
        out = np.zeros_like(expected)
        with_subscripts[1](function, a, indices, 1, out, shape, results[0].shape)
        assert out.tolist() == expected.tolist(), (shape, source)
