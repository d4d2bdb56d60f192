"""Ready kernels, written in the public language. Results are arrays of the caller's library."""

from tile.kernels.attending import attention, varlen_attention
from tile.kernels.copying import transpose
from tile.kernels.decoding import paged_attention
from tile.kernels.gating import swiglu
from tile.kernels.grouping import grouped_matmul
from tile.kernels.losses import cross_entropy
from tile.kernels.multiplying import matmul
from tile.kernels.normalising import layer_norm, rms_norm, softmax
from tile.kernels.rotating import rope
from tile.kernels.scaling import scaled_matmul
from tile.kernels.selecting import topk
from tile.kernels.summing import sum
from tile.kernels.unpacking import int4_matmul

__all__ = [
    "attention",
    "cross_entropy",
    "grouped_matmul",
    "int4_matmul",
    "layer_norm",
    "matmul",
    "paged_attention",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "softmax",
    "sum",
    "swiglu",
    "topk",
    "transpose",
    "varlen_attention",
]
