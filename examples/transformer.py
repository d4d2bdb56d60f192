"""Train a transformer block on the ready kernels, then decode with it, beside plain PyTorch.

The text is a walk through the vocabulary, in which each token has one successor.
"""

import argparse
import time
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tile import kernels

PAGE = 16  # tokens in a page of the cache


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    batch: int
    length: int

    @property
    def head(self):
        return self.width // self.heads


LARGE, TINY = Sizes(2048, 16, 4, 5632, 32000, 4, 2048), Sizes(32, 2, 1, 64, 64, 2, 32)


class Plain:
    """The ready kernels' functions in PyTorch."""

    matmul, rms_norm = staticmethod(torch.matmul), staticmethod(F.rms_norm)
    topk = staticmethod(torch.topk)

    @staticmethod
    def rope(q, k, cos, sin):
        halves = (x.chunk(2, -1) for x in (q, k))
        return [
            torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(a.dtype) for a, b in halves
        ]

    @staticmethod
    def attention(q, k, v, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    @staticmethod
    def paged_attention(q, k_cache, v_cache, length, pages):
        k, v = (cache[pages].flatten(1, 2)[:, :length] for cache in (k_cache, v_cache))
        return Plain.attention(*(x.transpose(1, 2) for x in (q, k, v)), False).transpose(1, 2)

    @staticmethod
    def swiglu(both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up

    @staticmethod
    def cross_entropy(logits, targets):
        return F.cross_entropy(logits.float(), targets)


class Transformer(torch.nn.Module):
    """`ops` is `tile.kernels` or `Plain`."""

    def __init__(self, ops, sizes):
        super().__init__()
        self.ops, self.sizes, width = ops, sizes, sizes.width

        def matrix(rows, columns):
            return torch.nn.Parameter(torch.randn(rows, columns) * rows**-0.5)

        self.embedding = torch.nn.Parameter(torch.randn(sizes.vocabulary, width))
        self.qkv = matrix(width, width + 2 * sizes.kv_heads * sizes.head)
        self.mix, self.head = matrix(width, width), matrix(width, sizes.vocabulary)
        self.up, self.down = matrix(width, 2 * sizes.hidden), matrix(sizes.hidden, width)
        self.gains = torch.nn.ParameterList(torch.ones(width) for _ in range(3))
        speeds = 1e4 ** -(torch.arange(0, sizes.head, 2) / sizes.head)
        angles = torch.arange(sizes.length)[:, None] * speeds
        self.cos, self.sin = torch.nn.Buffer(angles.cos()), torch.nn.Buffer(angles.sin())

    def logits(self, tokens, start, attend):
        """`attend` takes `q`, `k` and `v` as (batch, heads, length, head size)."""
        ops, sizes, (batch, length) = self.ops, self.sizes, tokens.shape

        def normed_product(x, gain, weights):
            return ops.matmul(ops.rms_norm(x, (sizes.width,), self.gains[gain], 1e-5), weights)

        x = F.embedding(tokens.flatten(), self.embedding)
        heads = normed_product(x, 0, self.qkv).view(batch, length, -1, sizes.head)
        parts = heads.split((sizes.heads, sizes.kv_heads, sizes.kv_heads), 2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        q, k = ops.rope(q, k, self.cos[start : start + length], self.sin[start : start + length])
        x = x + ops.matmul(attend(q, k, v).transpose(1, 2).reshape(x.shape), self.mix)
        x = x + ops.matmul(ops.swiglu(normed_product(x, 1, self.up)), self.down)
        return normed_product(x, 2, self.head)

    def forward(self, tokens, targets):
        logits = self.logits(tokens, 0, lambda q, k, v: self.ops.attention(q, k, v, causal=True))
        return self.ops.cross_entropy(logits, targets.flatten())

    @torch.no_grad()
    def decode(self, first, count):
        """The `count` tokens that follow each of `first`, one at a time through a paged cache."""
        sizes, tokens = self.sizes, [first[:, None]]
        pages = torch.randperm(len(first) * -(-count // PAGE), device=first.device)
        caches = self.qkv.new_zeros(2, len(pages), PAGE, sizes.kv_heads, sizes.head)
        pages = pages.view(len(first), -1)

        def attend(q, k, v):
            done = len(tokens) - 1
            caches[:, pages[:, done // PAGE], done % PAGE] = torch.stack((k, v))[:, :, :, 0]
            return self.ops.paged_attention(q.transpose(1, 2), *caches, done + 1, pages).transpose(
                1, 2
            )

        for position in range(count):
            tokens.append(self.ops.topk(self.logits(tokens[-1], position, attend), 1).indices)
        return torch.cat(tokens[1:], 1)


def new_model(ops, sizes, device):
    """Every model starts from the same weights."""
    torch.manual_seed(0)
    with torch.device(device):
        return Transformer(ops, sizes).to(torch.float32 if device == "cpu" else torch.bfloat16)


def walks(sizes, device):
    """A batch of tokens and their successors."""
    steps = torch.arange(sizes.batch)[:, None] * 17 + torch.arange(sizes.length + 1)
    text = (steps * 7 % sizes.vocabulary).to(device)
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def timed(function, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start, result = time.perf_counter(), function()
    wait()
    return result, time.perf_counter() - start


def train(model, batch, steps, device):
    """The loss at each step, and the seconds of a step."""
    rate = 0.5 / model.sizes.width
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def step():
        optimiser.zero_grad()
        (loss := model(*batch)).backward()
        optimiser.step()
        return loss.detach()

    first = [step(), step()]  # which compile
    rest, seconds = timed(lambda: [step() for _ in range(steps - 2)], device)
    return torch.stack(first + rest), seconds / len(rest)


def main(arguments=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="at least 3")
    steps = max(parser.parse_args(arguments).steps, 3)
    sizes = LARGE if device == "cuda" else TINY
    batch, losses = walks(sizes, device), {}
    models = {"tile": new_model(kernels, sizes, device), "PyTorch": new_model(Plain, sizes, device)}
    if device == "cuda":
        models["torch.compile"] = new_model(Plain, sizes, device)
        models["torch.compile"].compile(fullgraph=True)

    print(f"width {sizes.width}, {batch[0].numel()} tokens a step, on {device}")
    for name, model in models.items():
        losses[name], seconds = train(model, batch, steps, device)
        first, last = losses[name][[0, -1]].tolist()
        print(f"{name:14} loss {first:.4f} to {last:.4f}, {1e3 * seconds:.2f} ms a step")
    tolerance = 3e-2 if device == "cuda" else 1e-3
    torch.testing.assert_close(losses["tile"], losses["PyTorch"], rtol=tolerance, atol=tolerance)
    print("the losses match at every step")

    count = min(sizes.length, 64)
    for name in ("tile", "PyTorch"):
        decode = partial(models[name].decode, batch[0][:, 0], count)
        decode()  # which compiles
        tokens, seconds = timed(decode, device)
        right = (tokens == batch[1][:, :count]).float().mean()
        print(f"{name:14} decodes {right:.0%} right, {1e3 * seconds / count:.2f} ms a token")


if __name__ == "__main__":
    main()
