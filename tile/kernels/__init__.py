"""Ready kernels, written in the public language. Results are arrays of the caller's library."""

from tile.kernels.attending import attention
from tile.kernels.copying import transpose
from tile.kernels.multiplying import matmul
from tile.kernels.normalising import layer_norm, rms_norm, softmax
from tile.kernels.summing import sum

__all__ = ["attention", "layer_norm", "matmul", "rms_norm", "softmax", "sum", "transpose"]
