"""Random kernels that keep few tiles, and view, fold, carry and overwrite them in every order.

They aim at what `tests/fuzz` seldom reaches: deferred tiles, and buffers that are reused in place.
"""

import random

from tests.fuzz.cases import Case, View
from tests.native.support import wholly_native

NAMES = "abcd"


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.size = self.random.choice([2, 3, 8, 16, 20, 32, 33, 48])

    def name(self):
        return self.random.choice(NAMES)

    def offset(self):
        return f"({self.random.choice([0, 0, 1, -2, 'n'])}, {self.random.choice([0, 0, 3, -1])})"

    def expression(self, depth=2):
        if not depth or self.random.random() < 0.2:
            return self.name()
        x, y, n = self.expression(depth - 1), self.expression(depth - 1), self.size
        axis, array = self.random.randrange(2), f"a{self.random.randrange(2)}"
        three = f"tile.arange(3)[{self.random.choice([':, None, None', 'None, None, :'])}]"
        short_axis = 0 if three.endswith("None]") else 2
        stretched = f"{x}[None]" if short_axis == 0 else f"{x}[:, :, None]"
        forms = [
            f"({x} + {y})",
            f"({x} - {y} * 3)",
            f"({x} * {y})",
            f"tile.where({x} > {y}, {x}, n)",
            f"{x}.T",
            f"{x}[::-1]",
            f"{x}[:, ::-1]",
            f"({x}[:1] + {y}[:, -1:])",
            f"({x} + {y}[{n // 2}, 1])",
            f"({x} - {y}.sum({axis}, keepdims=True))",
            f"({x} ^ {y}.max())",
            f"tile.cumsum({x}, {axis}, reverse={self.random.random() < 0.5})",
            f"({stretched} * {three} + 1).sum({short_axis})",
            f"({x}[:, :, None] * ({y}[:, :, None] + tile.arange(2))).sum({axis})[:, :1] + {y}",
            f"tile.roll({x}, n, {axis})",
            f"{x}.reshape(-1)[::-1].reshape({n}, {n})",
            f"tile.mma({x}.astype(tile.int8), {y}.astype(tile.int8), {self.name()} >> 8)",
            f"tile.load({array}, offset={self.offset()}, shape=({n}, {n}))",
            f"tile.gather({array}, (tile.arange({n})[:, None], {x} % {n + 2} - 1))",
        ]
        return f"({self.random.choice(forms)})"

    def statements(self, depth):
        for _ in range(self.random.randint(1, 4)):
            kind, first, second = self.random.random(), *self.random.sample(NAMES, 2)
            if kind < 0.45 or (kind > 0.75 and not depth):
                yield f"{first} = {self.expression()}"
            elif kind < 0.6:
                other = self.random.choice([first, self.expression(1)])
                yield f"{first}, {second} = {self.expression(1)}, {other}"
            elif kind <= 0.75:
                array = f"a{self.random.randrange(2)}"
                yield f"tile.store({array}, offset={self.offset()}, tile={self.expression(1)})"
            else:
                yield self.random.choice(["for _ in range(n):"] * 2 + [f"if {first}[0, 0] & 4:"])
                yield from (f"    {line}" for line in self.statements(depth - 1))

    def case(self):
        n = self.size
        lines = [
            f"{name} = tile.load(a{k % 2}, offset=({k}, 0), shape=({n}, {n}))"
            for k, name in enumerate(NAMES)
        ]
        lines += ["for _ in range(n):", *(f"    {line}" for line in self.statements(1))]
        lines += self.statements(2)
        lines += [f"tile.store(a2, ({k}, 0), {name})" for k, name in enumerate(NAMES)]
        shapes = (n + 3, n + 2), (n + 3, n + 3), (4 * n, n)
        orders = [(0, 1), self.random.choice([(0, 1), (1, 0)]), (0, 1)]
        views = [
            View("int32", shape, tuple((0, extent, 1) for extent in shape), order)
            for shape, order in zip(shapes, orders, strict=True)
        ]
        return Case("".join(f"    {line}\n" for line in lines), tuple(views), n=2)


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("fuzz_seed") * 10**6
    metafunc.parametrize("seed", range(first, first + (metafunc.config.getoption("fuzz") or 12)))


def test_native_code_agrees_with_the_interpreter(seed):
    with wholly_native():
        Program(seed).case().check()
