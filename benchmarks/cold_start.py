"""Times that only a new process can show. It prints a JSON object of seconds.

python -m benchmarks.cold_start compile tile|triton KERNEL...
python -m benchmarks.cold_start first_launch
python -m benchmarks.cold_start import

A compile is from source to cubin for sm_90, and needs no GPU. It leaves out importing the library,
but not what that loads later: our first kernel pays for loading LLVM.
"""

import json
import sys
import time

import numpy as np


def timed(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def tile_compiler():
    import tile.runtime.compiling.ptxas
    from benchmarks import attention_kernels, gemm_kernels, memory_kernels

    vector, matrix = np.empty(1 << 20, np.float32), np.empty((3, 4096, 4096), np.float16)
    heads = np.empty((4, 2, 2, 1024, 128), np.float16)
    kernels = {
        "attention": lambda: attention_kernels.attention.compile(*heads, 128, CAUSAL=True),
        "add": lambda: memory_kernels.add.compile(vector, vector, vector.copy(), False, True),
        "gemm": lambda: gemm_kernels.matmul.compile(*matrix),
    }
    return lambda name: tile.runtime.compiling.ptxas.assemble(kernels[name]().ptx)


def triton_compiler():
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks import triton_kernels

    kernels = {
        "attention": (
            triton_kernels.attention,
            ["*fp16"] * 4 + ["i32"],
            {"D": 128, "TILE": 128},
            8,
        ),
        "add": (triton_kernels.add, ["*fp32"] * 3 + ["i32"], {"TILE": 1024}, 4),
        "gemm": (
            triton_kernels.matmul,
            ["*fp16"] * 3 + ["i32"] * 3,
            {"TM": 128, "TN": 256, "TK": 64},
            8,
        ),
    }

    def compile_kernel(name):
        function, types, constants, warps = kernels[name]
        signature = dict(
            zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True)
        )
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
        source = triton.compiler.ASTSource(function, signature, constants, aligned)
        triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})

    return compile_kernel


def first_launch():
    import tile
    from benchmarks.gemm_kernels import matmul

    arrays = [tile.to_device(np.ones((1024, 1024), np.float16)) for _ in range(3)]
    seconds = timed(matmul[8, 4], *arrays)
    assert (arrays[2].to_numpy() == 1024).all()
    return {"seconds": seconds, "loaded LLVM": "llvmlite.binding" in sys.modules}


def main(task, *arguments):
    if task == "import":
        return {"seconds": timed(__import__, "tile")}
    if task == "first_launch":
        return first_launch()
    library, *names = arguments
    compile_kernel = {"tile": tile_compiler, "triton": triton_compiler}[library]()
    return {name: timed(compile_kernel, name) for name in names}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
