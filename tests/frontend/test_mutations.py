"""A kernel with a random mistake either compiles or gets an error in the user's terms."""

import ast
import random

import pytest

import tile
from tests.frontend.support import define, ir_of
from tile.passes.simplify import optimise
from tile.passes.verifier import verify

OUTSIDE = """
from tests.frontend.support import Body
@dataclasses.dataclass(frozen=True, order=True)
class Pair:
    first: object
    second: object = 2
from types import SimpleNamespace
T, D, A, O = [1.5, 2, 3], {1: 2, "a": [3]}, np.arange(8).reshape(2, 4), SimpleNamespace(r=2.0)
@contextlib.contextmanager
def guard(x):
    yield x
def helper(x, *rest, scale=2, **options):
    if x.ndim:
        return x * scale
    return x
"""

KERNELS = [
    """
    acc = tile.zeros((16, 16), tile.float32)
    for k in range(0, tile.num_tiles(m, 1, (16, 16), "C"), 1):
        x = tile.load(m, (tile.bid(0), k), (16, 16), order=(1, 0), padding_mode="ZERO", latency=2)
        if k == n or not k < 3 < n:
            continue
        acc = tile.mma(x, x.T, acc) * math.sqrt(n)
    tile.store(m, offset=(0, n), tile=acc.astype(m.dtype), check_bounds=True)
    """,
    """
    i = tile.arange(8, dtype=tile.int32) + tile.assume_divisible_by(n, 8)
    x = tile.gather(arrays[n], i, mask=tile.in_bounds(a, 0, 8), padding_value=0.5)
    while tile.atomic_cas(ints, 0, 0, 1, memory_order="ACQUIRE") == 1:
        if len(arrays) in (1, n):
            break
    tile.scatter(a.slice(0, 1, n), i[::-1], helper(x, 1, scale=max(n, 2)))
    tile.atomic_max(a, (i,), x)
    """,
    """
    view = m.tiled_view((4, 4), traversal_steps=(2, 2))
    pair = Pair(view.load((0, n)), second=a.get_raw_memory().load_offset(n))
    for i, name in tile.static_iter(enumerate("ab")):
        with guard(pair) as held:
            pair = dataclasses.replace(held, second=float(i)) if n else pair
        print(f"{name} {pair.second:.2f}", (n, i) == (1, 2), sep="-".join((name, str(n))))
    view.atomic_store_add((0, 0), pair.first)
    rows = tile.load_advanced_indexing(m, (tile.load(ints, 0, 4), tile.Slice(n, 4)))
    tile.printf("%d %f", n, (lambda *xs: xs[0])(*(rows, 1)))
    assert abs(n) % 2 == int(tile.static_eval(m.ndim - 2)), "odd"
    """,
    """
    x = tile.load(a, 0, 16).reshape((4, 4))
    y = tile.where(x > 0, tile.exp(x), tile.full((4, 4), n, x.dtype)) ** 2
    y = tile.cat((y, tile.cumsum(y, 1)), 0)[1:5, :] - tile.max(x, axis=1, keepdims=True)
    z = tile.extract(tile.permute(y, (1, 0)), (0, n), (4, 1)) // tile.sum(y, (0, 1))
    z = tile.reduce(tile.broadcast_to(z, (4, 2)), 1, lambda p, q: p + q, 0)
    tile.store(ints, 0, tile.bitcast(tile.sort(z), tile.int32) << tile.argmax(z) & 255)
    """,
    """
    p = tile.load(records, 0, 4, padding_value=Body(mass=1, pos=(0, n, 2)))
    q = tile.where(p.mass > 0, tile.replace(p, pos=p["pos"] * 2), tile.gather(records, n))
    q = tile.cat((q, tile.flip(q, 0)), 0).reshape((2, 4)).T[::2, 0]
    total = tile.reduce(q, 0, lambda x, y: Body(x.pos + y.pos, x.mass + y.speed()), 0)
    tile.scatter(records, tile.arange(2), tile.full(2, total, Body).astype(records.dtype))
    tile.store(records["pos"], (0, 0), q.pos)
    tile.store(records, 0, q)
    """,
    """
    xs, total, f = [0, n], 0, abs
    for i, (u, v) in enumerate(zip(T, reversed(xs))):
        if u > n:
            break
        total += sum(v * k for k in range(n) if k % 2) + T[n] + D.get(n, 0) + A[n, 1]
    for j in range(n):
        xs[j] += O.r
        f = (lambda y, j=j: y + j) if j else functools.partial(min, 1)
    d = {k: f(k) for k in (1, 2)}
    first, *rest = sorted(d.values()) + list(map(f, xs))
    print(max(rest, key=abs), isinstance(total, float), f"{first!r}", hasattr(O, "r"), 1 in xs)
    """,
    """
    x = tile.load(a, 0, [8])
    x[n : n + 2] = x[[1, 0]]
    x[x > 0] += 1
    y = np.stack([x, np.where(x > 0, x, 1)], 0)[:, tile.arange(4)]
    z = tile.exp(y * 1j) / (2 + 1j) ** n
    z[0] = tile.conj(z[1])
    w = tile.mma(z, z.T, 0).sum() + tile.searchsorted(x, 0.5) + tile.outer(x, x).diagonal(1)[0]
    p = tile.load(records, 0, 4)
    p.pos[:, 0] = tile.ldexp(tile.fmod(x[:4], 2), n & 0xFFFF0000)
    w += np.vstack([x, x]).max() + np.finfo(a.dtype).eps + np.round(np.dot(x, x), 1)
    tile.store(a, 0, abs(w) + tile.nextafter(x, 1).std())
    """,
]

STRANGERS = """
    a m ints arrays n None ... True 0 -1 3 2**31 2**63 -2**63 1e99 math.nan "C" () (n,) (1,2,3)
    ((1,),) tile tile.int8 tile.bool_ tile.tfloat32 tile.load tile.Tile tile.TiledView
    tile.Slice(0,2) tile.PaddingMode tile.PaddingMode.NAN np.uint64(7) Pair Pair(n) helper guard(1)
    range range(n) f"{n}" slice(2) a.shape a.slice a.tiled_view(2) tile.ones((2,1),tile.bool_)
    round str getattr (lambda**k:k)(x=1) operator.getitem math.floor
    records Body Body(n,1) tile.zeros(4,Body) Body.dtype np.complex64(1) "mass"
    [] [n] [[1],[2,3]] {1:n} {1} T D A O 1j n*1j np.sum zip(T,T) A>1 slice(n,n+2) T.append D.items()
""".split()  # noqa: SIM905


def places_in(tree):
    return [
        (parent, name, child)
        for parent in ast.walk(tree)
        if not isinstance(parent, ast.JoinedStr | ast.FormattedValue)
        for name, field in ast.iter_fields(parent)
        for child in (field if isinstance(field, list) else [field])
        if isinstance(child, ast.expr) and not isinstance(getattr(child, "ctx", None), ast.Store)
    ]


def mutant(tree, places, generator):
    parent, name, child = generator.choice(places)
    neighbours = [other for _, _, other in places if isinstance(other, ast.Name | ast.Call)]
    text = generator.choice(
        [ast.unparse(generator.choice(neighbours)), *generator.sample(STRANGERS, 3)]
    )
    replacement, field = ast.parse(text, mode="eval").body, getattr(parent, name)
    if isinstance(field, list):
        replacement = [replacement if each is child else each for each in field]
    setattr(parent, name, replacement)
    changed = ast.unparse(tree)
    setattr(parent, name, field)
    return changed


def faults_among_mutants(source, count):
    generator, faults = random.Random(0), {}
    source = "\n".join(line[4:] for line in source.splitlines())
    names = define(OUTSIDE)
    ir_of(source, **names)
    places = places_in(tree := ast.parse(source))
    for _ in range(count):
        body = mutant(tree, places, generator)
        try:
            function = ir_of(body, **names)
            optimise(function)
            verify(function)
        except tile.TileError as error:
            if isinstance(error, tile.TileInternalError) or not error.loc:
                faults[error.message] = str(error)
    return list(faults.values())


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:in a kernel `and`")
@pytest.mark.parametrize(
    "source",
    KERNELS,
    ids=["matmul", "indexed", "python", "tiles", "records", "containers", "numpy"],
)
def test_mutants(source):
    assert faults_among_mutants(source, 150) == []
