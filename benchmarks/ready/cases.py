"""Each case is a function that gives operands and contenders."""

import itertools
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from examples import transformer
from tile import kernels


@dataclass
class Case:
    make: object  # a set of operands. The floats among them get gradients, if the case `trains`
    contenders: dict  # by name, ours first. The second's results are taken for right
    trains: bool = True
    goal: float = 1.0
    patience: int = 1  # times the seconds, for a call that is long or runs at the power limit


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=False)


def beside_both(make, ours, plain, **options):
    return Case(make, {"tile": ours, "PyTorch": plain, "compiled": compiled(plain)}, **options)


def heads_of(batch, heads, kv_heads, length, size):
    return lambda: [
        normal(batch, length, n, size).transpose(1, 2) for n in (heads, kv_heads, kv_heads)
    ]


def library_attention(**options):
    """`torch.compile` makes the same calls."""

    def default(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
        )

    def cudnn(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return default(q, k, v)

    return {"PyTorch": default, "cuDNN": cudnn}


def attention(batch, heads, kv_heads, length, size, causal=True):
    peers = library_attention(is_causal=causal)
    if size > 256:
        del peers["cuDNN"]
    ours = partial(kernels.attention, causal=causal)
    return Case(heads_of(batch, heads, kv_heads, length, size), {"tile": ours} | peers)


def attention_with_bias(length=2048):
    bias = normal(1, 16, length, length)
    ours = partial(kernels.attention, bias=bias)
    return Case(
        heads_of(4, 16, 16, length, 128), {"tile": ours} | library_attention(attn_mask=bias)
    )


def attention_in_window(softcap=None, length=4096, window=1024):
    def is_seen(batch, head, query, key):
        return (key <= query) & (query - key < window)

    def capped(score, *place):
        return softcap * torch.tanh(score / softcap)

    mask = create_block_mask(is_seen, None, None, length, length, device="cuda")
    flex = partial(compiled(flex_attention), score_mod=softcap and capped, block_mask=mask)
    ours = partial(kernels.attention, causal=True, window=window, softcap=softcap)
    return Case(heads_of(4, 16, 16, length, 128), {"tile": ours, "compiled": flex})


def varlen_attention(lengths, heads=16, size=128):
    starts, longest = integers([0, *itertools.accumulate(lengths)]), max(lengths)

    def flash(q, k, v):
        options = starts, starts, longest, longest, 0.0, True, False
        return torch.ops.aten._flash_attention_forward(q, k, v, *options)[0]

    def ours(q, k, v):
        return kernels.varlen_attention(q, k, v, starts, starts, causal=True)

    def make():
        return [normal(sum(lengths), heads, size) for _ in "qkv"]

    return Case(make, {"tile": ours, "PyTorch": flash})


def paged_attention(batch, length, page=16, heads=32, kv_heads=8, size=128):
    """PyTorch has no pages, so it is given the same cache in one piece."""
    table = torch.randperm(batch * length // page, device="cuda").view(batch, -1).int()
    lengths = integers([length] * batch)

    def make():
        caches = [normal(table.numel(), page, kv_heads, size) for _ in "kv"]
        whole = [cache[table].flatten(1, 2).transpose(1, 2) for cache in caches]
        return normal(batch, 1, heads, size), *caches, *whole

    def on_whole(attend, q, k_pages, v_pages, k, v):
        return attend(q.transpose(1, 2), k, v).transpose(1, 2)

    def ours(q, k, v, *whole):
        return kernels.paged_attention(q, k, v, lengths, table)

    peers = {name: partial(on_whole, attend) for name, attend in library_attention().items()}
    return Case(make, {"tile": ours} | peers, trains=False)


def grouped_matmul(experts, tokens, n, k):
    chosen = torch.randint(experts, (tokens // 8,), device="cuda")
    ends = (chosen.bincount(minlength=experts).cumsum(0) * 8).int()  # PyTorch needs multiples of 8
    contenders = {
        "tile": lambda x, w: kernels.grouped_matmul(x, w.mT, ends),
        "PyTorch": lambda x, w: torch._grouped_mm(x, w.mT, ends),
    }
    return Case(lambda: (normal(tokens, k), normal(experts, n, k)), contenders)


def scaled_matmul(m, n, k, kind):
    def make():
        a, b = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        scales = partial(normal, dtype=torch.float32)
        if kind == "blocks":
            return a, b.T, scales(k // 128, m).T, scales(n // 128, k // 128).T
        return a, b.T, *((scales(m, 1), scales(1, n)) if kind == "rows" else (scales(), scales()))

    library = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    return Case(
        make, {"tile": kernels.scaled_matmul, "PyTorch": library}, trains=False, patience=10
    )


def int4_matmul(m, n, k):
    def make():
        packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        scales = normal(n, k // 128)
        theirs = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
        return (
            normal(m, k),
            packed,
            scales,
            theirs,
            torch.stack([scales.T, 0 * scales.T], -1).contiguous(),
        )

    def unpacking(a, packed, scales, *theirs):
        codes = torch.stack((packed & 15, packed >> 4), -1).view(n, -1, 128).to(a.dtype)
        return a @ ((codes - 8) * scales[..., None]).view(n, k).T

    contenders = {
        "tile": lambda a, packed, scales, *theirs: kernels.int4_matmul(a, packed, scales),
        "PyTorch": lambda a, packed, _, w, scales: torch._weight_int4pack_mm(a, w, 128, scales),
        "compiled": compiled(unpacking),
    }
    return Case(make, contenders, trains=False)


def cross_entropy(rows, classes):
    def make():
        return normal(rows, classes) * 3, torch.randint(classes, (rows,), device="cuda")

    return beside_both(make, kernels.cross_entropy, transformer.Plain.cross_entropy)


def rope(batch=4, length=4096, size=128):
    tables = [normal(length, size // 2) for _ in range(2)]
    return beside_both(
        lambda: heads_of(batch, 32, 8, length, size)()[:2],
        lambda q, k: kernels.rope(q, k, *tables),
        lambda q, k: transformer.Plain.rope(q, k, *tables),
    )


def swiglu(rows=8192, width=5632):
    return beside_both(
        lambda: (normal(rows, width), normal(rows, width)),
        kernels.swiglu,
        lambda a, b: F.silu(a) * b,
    )


def topk(rows, width, k, trains):
    return beside_both(
        lambda: [normal(rows, width, dtype=torch.float32)],
        lambda x: kernels.topk(x, k).values,
        lambda x: torch.topk(x, k).values,
        trains=trains,
    )


def norm(name, rows, width):
    def calling(module):
        return lambda x, *rest: getattr(module, name)(x, (width,), *rest, eps=1e-5)

    vectors = 2 if name == "layer_norm" else 1
    return beside_both(
        lambda: [normal(rows, width), *(normal(width) for _ in range(vectors))],
        calling(kernels),
        calling(F),
    )


def softmax(rows=16384, width=4096):
    return beside_both(lambda: [normal(rows, width)], kernels.softmax, lambda x: x.softmax(-1))


def training_step(sizes=transformer.LARGE):
    """The example's loss and gradients."""
    batch = transformer.walks(sizes, "cuda")
    ours, plain = (
        transformer.new_model(ops, sizes, "cuda") for ops in (kernels, transformer.Plain)
    )
    weights = dict(ours.named_parameters())

    def loss_of(model):
        return lambda *x: torch.func.functional_call(
            model, dict(zip(weights, x, strict=True)), batch
        )

    return beside_both(
        lambda: list(weights.values()), loss_of(ours), loss_of(plain), goal=1.05, patience=40
    )


# Those that take longest to compile come first.
CASES = {
    "training_step": training_step,
    "attention-window": attention_in_window,
    "attention-window-cap": partial(attention_in_window, 30.0),
    "cross_entropy-128256": partial(cross_entropy, 2048, 128256),
    "cross_entropy-50257": partial(cross_entropy, 4096, 50257),
    "rope": rope,
    "swiglu": swiglu,
    "softmax": softmax,
    "rms_norm-2048": partial(norm, "rms_norm", 16384, 2048),
    "rms_norm-8192": partial(norm, "rms_norm", 8192, 8192),
    "layer_norm-4096": partial(norm, "layer_norm", 16384, 4096),
    "topk-8_of_256": partial(topk, 16384, 256, 8, True),
    "topk-50_of_128256": partial(topk, 64, 128256, 50, False),
    "int4_matmul-1": partial(int4_matmul, 1, 4096, 14336),
    "int4_matmul-64": partial(int4_matmul, 64, 8192, 8192),
    "int4_matmul-4096": partial(int4_matmul, 4096, 8192, 8192),
    "attention-d64": partial(attention, 8, 16, 16, 2048, 64),
    "attention-d96-full": partial(attention, 4, 16, 16, 2048, 96, False),
    "attention-d128": partial(attention, 4, 16, 16, 4096, 128),
    "attention-d128-grouped": partial(attention, 1, 32, 8, 2048, 128),
    "attention-d256": partial(attention, 2, 16, 16, 2048, 256),
    "attention-d512": partial(attention, 2, 8, 8, 2048, 512),
    "attention-bias": attention_with_bias,
    "varlen_attention-long": partial(
        varlen_attention, (3571, 1210, 4003, 517, 2048, 1777, 2900, 358)
    ),
    "varlen_attention-short": partial(
        varlen_attention, [20 + i * 37 % 300 for i in range(100)], size=64
    ),
    "paged_attention-64x4096": partial(paged_attention, 64, 4096),
    "paged_attention-8x2048": partial(paged_attention, 8, 2048),
    "paged_attention-1x32768": partial(paged_attention, 1, 32768, 256),
    "grouped_matmul-8x1024": partial(grouped_matmul, 8, 8192, 4096, 4096),
    "grouped_matmul-64x256": partial(grouped_matmul, 64, 16384, 1408, 2048),
    "grouped_matmul-64x8": partial(grouped_matmul, 64, 512, 1408, 2048),
    "scaled_matmul-whole": partial(scaled_matmul, 4096, 4096, 7168, "whole"),
    "scaled_matmul-rows": partial(scaled_matmul, 4096, 4096, 7168, "rows"),
    "scaled_matmul-blocks": partial(scaled_matmul, 4096, 4096, 7168, "blocks"),
}
