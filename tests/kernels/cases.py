"""Calls of the ready kernels, each with the same function in plain PyTorch."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tile import kernels


@dataclass
class Case:
    ours: object
    exact: object  # which is given float64
    shapes: list  # of the arguments, which all get gradients
    dtype: str = "float16"
    has_gradients: bool = True

    def inputs(self, device="cpu", dtype=None):
        random, dtype = torch.Generator().manual_seed(0), getattr(torch, dtype or self.dtype)
        tensors = (torch.randn(shape, generator=random).to(device, dtype) for shape in self.shapes)
        return [x.requires_grad_(self.has_gradients) for x in tensors]

    def check(self, inputs, ours=None, dtype=None):
        """The results and the gradients are as close to float64's as `dtype` allows."""
        wide = [x.detach().double().requires_grad_() for x in inputs]
        found, expected = _items((ours or self.ours)(*inputs)), _items(self.exact(*wide))
        if self.has_gradients:
            pulls = [torch.randn_like(x) for x in found]
            found += torch.autograd.grad(found, inputs, pulls)
            expected += torch.autograd.grad(expected, wide, [x.double() for x in pulls])
        tolerance = torch.finfo(dtype or inputs[0].dtype).eps * (
            2 if found[0].itemsize == 2 else 16
        )
        for number, (x, exact) in enumerate(zip(found, expected, strict=True)):
            assert x.shape == exact.shape
            error = torch.where(x == exact, 0, x - exact).norm()
            assert error <= tolerance * exact.nan_to_num(neginf=0).norm(), f"output {number}"


def _items(result):
    results = result if isinstance(result, tuple) else (result,)
    return tuple(x for x in results if x is not None and x.is_floating_point())


def integers(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def exact_attention(
    q, k, v, bias=None, causal=False, window=(-1, -1), softcap=None, scale=None, return_lse=False
):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if bias is not None:
        scores = scores + (bias if bias.is_floating_point() else bias.log())
    rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[2:])
    ahead = columns - rows[:, None] - (len(columns) - len(rows)) * (causal == "bottom_right")
    left, right = (window - 1, window - 1) if isinstance(window, int) else window
    hidden = (ahead > 0) & (causal is True) | (ahead > right) & (right >= 0)
    hidden = hidden | (-ahead > left) & (left >= 0) | (scores == -math.inf)
    is_empty = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden, -math.inf).masked_fill(is_empty, 0)
    out = scores.softmax(-1) @ v * ~is_empty
    top = scores.detach().amax(-1, keepdim=True) if len(columns) else 0  # or its gradient rounds
    lse = (top + (scores - top).logsumexp(-1, True)).masked_fill(is_empty, -math.inf)[..., 0]
    return (out, lse) if return_lse else out


def from_end(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, **options):
    window = window_size[0], 0 if causal else window_size[1]
    return exact_attention(q, k, v, None, "bottom_right", window, scale=softmax_scale, **options)


def attention(q, v, bias=None, dtype="float16", **options):
    exact = dict(options)
    if options.get("causal") == "bottom_right":
        exact["window"] = options.get("window", (-1,))[0], 0

    def ours(q, k, v, bias=None):
        return kernels.attention(q, k, v, bias=bias, **options)

    shapes = [q, (*v[:3], q[3]), v, *([] if bias is None else [bias])]
    return Case(ours, partial(exact_attention, **exact), shapes, dtype)


def masked(function, q, k, v):
    is_seen = torch.arange(q.shape[2] * k.shape[2], device=q.device).view(q.shape[2], -1) % 7 > 2
    return function(
        q, k, v, bias=is_seen & (torch.arange(q.shape[2], device=q.device) != 3)[:, None]
    )


def interleaved(function, qkv):
    return function(*qkv.permute(2, 0, 3, 1, 4), causal=True)


def packed(q_starts, k_starts, heads, size, spare=0, dtype="float16", **options):
    def ours(q, k, v):
        starts = integers(q_starts, q), integers(k_starts, q)
        return kernels.varlen_attention(q, k, v, *starts, return_lse=True, **options)

    def exact(q, k, v):
        out, lse = torch.zeros_like(q), q.new_full(q.shape[1::-1], -math.inf)
        for (a, b), (c, d) in zip(*map(itertools.pairwise, (q_starts, k_starts)), strict=True):
            own = (x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
            rows, sums = from_end(*own, return_lse=True, **options)
            out[a:b], lse[:, a:b] = rows[0].transpose(0, 1), sums[0]
        return out, lse

    cache = k_starts[-1] + spare, heads[1], size
    return Case(ours, exact, [(q_starts[-1] + spare, heads[0], size), cache, cache], dtype)


def paged(lengths, page, tokens, heads, size, dtype="float16", **options):
    """The pages lie backwards, and the unused slots hold NaN."""
    batch, pages = len(lengths), -(-max(lengths) // page) if page else 1
    room = pages * (page or max(lengths))

    def ours(q, k, v):
        used = integers(lengths, q)
        is_spare = (torch.arange(room, device=q.device) >= used[:, None])[..., None, None]
        k, v = (x.masked_fill(is_spare, math.nan) for x in (k, v))
        table = (
            torch.arange(batch * pages, device=q.device).flip(0).view(batch, -1) if page else None
        )
        if page:
            k, v = (x.view(-1, page, *x.shape[2:]).flip(0) for x in (k, v))
        return kernels.paged_attention(q, k, v, used, table, return_lse=True, **options)

    def exact(q, k, v):
        q, k, v = (x.transpose(1, 2)[:, None] for x in (q, k, v))
        parts = [
            from_end(q[i], k[i, ..., :n, :], v[i, ..., :n, :], return_lse=True, **options)
            for i, n in enumerate(lengths)
        ]
        out, lse = map(torch.cat, zip(*parts, strict=True))
        return out.transpose(1, 2), lse

    cache = batch, room, heads[1], size
    return Case(ours, exact, [(batch, tokens, heads[0], size), cache, cache], dtype, False)


def grouped(a, b, ends, transposes=False, dtype="float16"):
    def ours(x, y):
        return kernels.grouped_matmul(x, y.mT if transposes else y, integers(ends, x))

    def exact(x, y):
        y, spans = y.mT if transposes else y, list(itertools.pairwise([0, *ends]))
        if x.ndim == y.ndim:
            return torch.stack([x[:, i:j] @ y[i:j] for i, j in spans])
        rows, matrices = (x, y) if x.ndim == 2 else (y.T, x.mT)
        out = torch.cat([rows[i:j] @ each for (i, j), each in zip(spans, matrices, strict=True)])
        out = F.pad(out, (0, 0, 0, len(rows) - ends[-1]))
        return out if x.ndim == 2 else out.T

    return Case(ours, exact, [a, b], dtype)


def int4(rows, n, k, groups, has_zeros=False, dtype="float16"):
    random = torch.Generator().manual_seed(1)
    codes = torch.randint(16, (n, k), generator=random, dtype=torch.uint8)
    scales = torch.rand(n, groups, generator=random).bfloat16()
    zeros = torch.randint(16, (n, groups), generator=random) if has_zeros else None

    def ours(a):
        weights = codes[:, ::2] | codes[:, 1::2] << 4, scales, *([zeros] if has_zeros else [])
        return kernels.int4_matmul(a, *(x.to(a.device) for x in weights))

    def exact(a):
        centred = codes.double().view(n, groups, -1) - (zeros[..., None] if has_zeros else 8)
        return a @ (centred * scales[..., None]).view(n, k).T.to(a.device)

    return Case(ours, exact, [(*rows, k)], dtype)


def spread(scale, shape):
    scale = scale.view((1, 1, *scale.shape)[-2:])
    for axis, extent in enumerate(shape):
        if scale.shape[axis] not in (1, extent):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, extent)
    return scale


def scaled(m, n, k, scale_a, scale_b, kinds=("float8_e4m3fn",) * 2):
    def operands(a, b):
        return (
            x.mul(4).round().clamp(-7, 7).to(getattr(torch, kind))
            for x, kind in zip((a, b.T), kinds, strict=True)
        )

    def ours(a, b, left, right, bias):
        return kernels.scaled_matmul(*operands(a, b), left.float(), right.float(), bias)

    def exact(a, b, left, right, bias):
        a, b = (x.double() for x in operands(a, b))
        return (a * spread(left, a.shape)) @ (b * spread(right, b.shape)) + bias

    return Case(ours, exact, [(m, k), (n, k), scale_a, scale_b, (n,)], "bfloat16", False)


def loss(shape, weighted=False, transposes=False, dtype="float32", **options):
    def call(function, x):
        x = x.mT if transposes else x
        axis = min(x.ndim - 1, 1)
        rows, classes = x.select(axis, 0), x.shape[axis]
        target = (torch.arange(rows.numel(), device=x.device) * 37 + 1).view(rows.shape) % classes
        target = target.where(target % 5 != 3, options.get("ignore_index", -100))
        weight = (
            torch.arange(classes, device=x.device).remainder(4).add(1).to(x.dtype)
            if weighted
            else None
        )
        return function(x * 4, target, weight, **options)

    return Case(
        partial(call, kernels.cross_entropy), partial(call, F.cross_entropy), [shape], dtype
    )


def exact_rope(q, k, cos, sin, positions=None, unsqueeze_dim=1, rotary_dim=None, interleaved=False):
    size = rotary_dim or q.shape[3]

    def table(x):
        x = x if positions is None else x[positions]
        if x.shape[-1] != size:
            x = x.repeat_interleave(2, -1) if interleaved else torch.cat((x, x), -1)
        return x.expand(len(q), -1, -1).unsqueeze(unsqueeze_dim)

    def turned(x):
        x, rest = x[..., :size], x[..., size:]
        if interleaved:
            others = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            others = torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1)
        return torch.cat((x * table(cos) + others * table(sin), rest), -1)

    return turned(q), None if k is None else turned(k)


def rope(shapes, table, positions=None, axis=1, dtype="float16", **options):
    def call(function, q, k=None):
        cos, sin = torch.arange(2 * math.prod(table), device=q.device).view(2, *table) % 17 / 16
        at = None if positions is None else integers(positions, q)
        return function(q, k, cos, sin, at, axis, **options)

    return Case(partial(call, kernels.rope), partial(call, exact_rope), shapes, dtype)


def exact_swiglu(a, b=None):
    a, b = a.chunk(2, -1) if b is None else (a, b)
    return F.silu(a) * b


def same(name, shapes, *options, dtype="float32", **keywords):
    def call(function, x, *more):
        return function(x, *options, *more, **keywords)

    exact = getattr(F if hasattr(F, name) else torch, name)
    return Case(partial(call, getattr(kernels, name)), partial(call, exact), shapes, dtype)


CASES = {
    "attention": attention((2, 4, 70, 64), (2, 2, 150, 64)),
    "attention causal": attention((1, 2, 200, 128), (1, 2, 140, 128), causal=True, return_lse=True),
    "attention bottom right": attention((1, 2, 150, 80), (1, 1, 90, 48), causal="bottom_right"),
    "attention window": attention((1, 1, 300, 32), (1, 1, 300, 32), causal=True, window=40),
    "attention both sides": attention(
        (1, 1, 150, 24), (1, 1, 280, 40), window=(70, 9), dtype="float32"
    ),
    "attention cap": attention(
        (1, 2, 40, 96), (1, 1, 50, 96), softcap=2.0, scale=0.2, dtype="bfloat16"
    ),
    "attention bias": attention((2, 2, 70, 64), (2, 1, 136, 64), (2, 70, 136), softcap=9.0),
    "attention bias of keys": attention((2, 2, 20, 8), (2, 2, 37, 8), (2, 1, 1, 37), "float64"),
    "attention bias vector": attention((1, 2, 3, 8), (1, 2, 37, 8), (37,), "float32", causal=True),
    "attention mask": Case(
        partial(masked, kernels.attention), partial(masked, exact_attention), [(1, 1, 24, 16)] * 3
    ),
    "attention interleaved": Case(
        partial(interleaved, kernels.attention),
        partial(interleaved, exact_attention),
        [(2, 40, 3, 2, 64)],
    ),
    "attention d192": attention((1, 1, 70, 192), (1, 1, 70, 128), causal=True),
    "attention d256": attention((1, 1, 70, 256), (1, 1, 70, 256)),
    "attention d512": attention((1, 1, 40, 512), (1, 1, 40, 500), causal=True),
    "attention few queries": attention(
        (1, 6, 3, 64), (1, 2, 1100, 64), causal="bottom_right", window=(1050, 0), return_lse=True
    ),
    "attention no keys": attention((1, 1, 20, 8), (1, 1, 0, 8)),
    "attention no queries": attention((1, 1, 0, 8), (1, 1, 5, 8)),
    "varlen": packed([0, 70, 70, 91, 230], [0, 70, 70, 91, 230], (2, 1), 128, causal=True),
    "varlen unlike": packed(
        [2, 9, 40, 45], [1, 150, 160, 160], (2, 2), 40, 3, window_size=(20, 3), softcap=3.0
    ),
    "varlen float64": packed([0, 5, 40], [0, 7, 44], (1, 1), 8, dtype="float64", softmax_scale=0.1),
    "paged": paged([100, 0, 37], 16, 1, (8, 2), 128),
    "paged split": paged([1100], 256, 2, (7, 1), 64, causal=True, dtype="bfloat16"),
    "paged odd": paged(
        [50, 2], 5, 3, (3, 3), 24, causal=True, window_size=(20, 0), dtype="float32"
    ),
    "paged prefill": paged([200], 48, 70, (4, 2), 64, causal=True, softcap=4.0),
    "paged without table": paged([90, 31], None, 1, (2, 2), 80, softmax_scale=0.3),
    "grouped": grouped((300, 72), (3, 136, 72), [150, 150, 291], transposes=True),
    "grouped few": grouped((9, 33), (4, 33, 21), [1, 4, 4, 9], dtype="float32"),
    "grouped columns": grouped((2, 24, 16), (16, 70), [11, 65]),
    "grouped depth": grouped((20, 100), (100, 24), [0, 67, 99], dtype="float64"),
    "int4": int4((3,), 70, 512, 4),
    "int4 split": int4((), 16, 4096, 1, has_zeros=True, dtype="bfloat16"),
    "int4 odd groups": int4((3, 50), 24, 192, 2, has_zeros=True),
    "int4 float32": int4((2, 1), 5, 12, 2, dtype="float32"),
    "scaled whole": scaled(20, 24, 48, (), (1,)),
    "scaled rows": scaled(20, 24, 200, (20, 1), (1, 24), ("int8",) * 2),
    "scaled blocks": scaled(70, 200, 304, (70, 3), (3, 2)),
    "scaled strips": scaled(130, 24, 144, (2, 2), (2, 24), ("int8",) * 2),
    "scaled mixed": scaled(20, 24, 144, (20, 1), (), ("float8_e5m2", "float8_e4m3fn")),
    "cross_entropy": loss((37, 100)),
    "cross_entropy long": loss((3, 17001), dtype="bfloat16", reduction="sum"),
    "cross_entropy smooth": loss(
        (2, 9, 11), True, True, "float64", label_smoothing=0.1, ignore_index=3
    ),
    "cross_entropy images": loss((2, 5, 3, 7), reduction="none", label_smoothing=0.2),
    "cross_entropy vector": loss((7,), True),
    "rope": rope([(2, 4, 9, 64), (2, 2, 9, 64)], (1, 9, 64)),
    "rope pairs": rope(
        [(2, 5, 3, 20), (2, 5, 1, 20)], (2, 5, 6), None, 2, rotary_dim=12, interleaved=True
    ),
    "rope positions": rope(
        [(2, 3, 2, 10)], (7, 10), [[6, 0], [2, 3]], dtype="float64", interleaved=True
    ),
    "swiglu": Case(kernels.swiglu, exact_swiglu, [(3, 5, 300)] * 2),
    "swiglu halves": Case(kernels.swiglu, exact_swiglu, [(7, 42)], "float64"),
    "swiglu scalar": Case(kernels.swiglu, exact_swiglu, [()] * 2, "float32"),
    "topk": same("topk", [(5, 70)], 4),
    "topk long": same("topk", [(2, 4500)], 300),
    "topk columns": same("topk", [(2, 9, 3)], 9, 1, False),
    "rms_norm": same("rms_norm", [(300, 1100), (1100,)], (1100,), dtype="bfloat16", eps=1e-5),
    "layer_norm": same("layer_norm", [(5, 3, 30), (3, 30), (3, 30)], (3, 30), eps=0.0),
    "softmax": same("softmax", [(2, 17000)], 1),
}
