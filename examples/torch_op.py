"""Forward and backward kernels as an autograd function, which `torch.compile` takes whole."""

import argparse

import torch

import tile

BLOCK = 1024


@tile.kernel
def swiglu_forward(gate, up, out):
    g, u = tile.load(gate, tile.bid(0), BLOCK), tile.load(up, tile.bid(0), BLOCK)
    tile.store(out, tile.bid(0), g * tile.sigmoid(g) * u)


@tile.kernel
def swiglu_backward(gate, up, d_out, d_gate, d_up):
    i = tile.bid(0)
    g, u, d = tile.load(gate, i, BLOCK), tile.load(up, i, BLOCK), tile.load(d_out, i, BLOCK)
    s = tile.sigmoid(g)
    tile.store(d_gate, i, d * u * s * (1 + g * (1 - s)))
    tile.store(d_up, i, d * g * s)


def launch_flat(kernel, *tensors):
    kernel[tile.cdiv(tensors[0].numel(), BLOCK)](*(each.reshape(-1) for each in tensors))


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up):
        context.save_for_backward(gate, up)
        out = gate.new_empty(gate.shape)
        launch_flat(swiglu_forward, gate, up, out)
        return out

    @staticmethod
    def backward(context, d_out):
        gate, up = context.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        launch_flat(swiglu_backward, gate, up, d_out, d_gate, d_up)
        return d_gate, d_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor", help="for torch.compile")
    backend = parser.parse_args().backend
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(30, 100, device=device, requires_grad=True) for _ in range(2)]

    def ours(gate, up):
        return SwiGlu.apply(gate, up).square()

    def with_gradients(function):
        result = function(*inputs)
        return result, *torch.autograd.grad(result.sum(), inputs)

    expected = with_gradients(lambda gate, up: (torch.nn.functional.silu(gate) * up).square())
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for name, function in {"eager": ours, "compiled": compiled}.items():
        torch.testing.assert_close(with_gradients(function), expected, rtol=1e-4, atol=1e-5)
        print(f"{name} on {device}: values and gradients match PyTorch's")


if __name__ == "__main__":
    main()
