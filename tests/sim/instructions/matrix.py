"""A warp's matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`.

All fragments are made of one piece: a register of the 32 lanes holds 8 rows, four lanes to a
row, and each lane holds neighbouring elements. The pieces of A and of the accumulator go down
(rows 0-7, then 8-15) before they go across; B is held as its transpose.
"""

import re

import numpy as np

from ..decoder import DTYPES, instruction
from ..errors import UnsupportedError, UsageError
from ..floats import FORMATS
from .warp import collective

_MMA_DEPTHS = {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8), "f64": (4, 8, 16)}
_MMA_DEPTHS |= dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), (16, 32))


def shape_of(d):
    for modifier in d.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            d.take(modifier)
            return tuple(map(int, match.groups()))
    raise UnsupportedError("expected a shape")


def register_type(kind):
    return "b64" if kind == "f64" else "b32"


def check_fragment(d, operand, kind, elements):
    """Check that a warp's `elements` values of type `kind` fill the operand's registers."""
    expected = elements * DTYPES[kind].itemsize // (32 * DTYPES[register_type(kind)].itemsize)
    if len(d.elements(operand)) != expected:
        raise UsageError(f"a fragment has {len(d.elements(operand))} registers, not {expected}")


def values_of(bits, kind):
    """Packed elements as float64, which holds every sum of 8-bit products too."""
    if kind in FORMATS:
        return FORMATS[kind].decode(bits.view(FORMATS[kind].bits))
    return bits.view(DTYPES[kind]).astype(np.float64)


def operand_matrix(registers, kind, rows):
    """[register, thread] to [warp, row, k]."""
    warps = registers.shape[1] // 32
    values = values_of(registers, kind).reshape(len(registers) * 8 // rows, rows // 8, warps, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def accumulate(registers, product, kind, saturates):
    """Add `product` [warp, row, column] to accumulator registers, or to zero given None."""
    warps, rows, columns = product.shape
    pieces = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    if kind == "f16":  # a lane's two neighbours share a register
        total = pieces.transpose(3, 1, 0, 2, 4, 5).reshape(-1, warps * 64)
    else:
        total = pieces.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * 32)
    if registers is not None:
        total = total + values_of(registers, kind)
    if kind != "s32":
        return FORMATS[kind].encode(total).view(DTYPES[register_type(kind)])
    total = np.clip(total, -(2**31), 2**31 - 1) if saturates else total
    return total.astype(np.int64).astype(np.uint32)


@instruction("mma.sync.aligned")
def multiply(d):
    m, n, k = shape_of(d)
    d.expect("row")
    d.expect("col")
    saturates = d.take("satfinite")
    d.take("rn")
    kind, a_kind, b_kind, c_kind = (d.type() for _ in range(4))
    small = (m, k) == (8, 4 if a_kind == "f64" else 16) and a_kind in ("f64", "s8", "u8")
    if n != 8 or kind != c_kind or not (small or (m == 16 and k in _MMA_DEPTHS.get(a_kind, ()))):
        raise UnsupportedError("the simulator does not know this shape for these types")
    kinds = (kind, a_kind, b_kind, kind)
    for operand, element, count in zip(
        d.operands, kinds, (m * n, m * k, k * n, m * n), strict=True
    ):
        check_fragment(d, operand, element, count)
    readers = [d.sources(operand, register_type(kind)) for operand in d.operands[1:]]
    write = d.targets(d.operands[0], register_type(kind))

    def run(block, lanes):
        a, b, c = (read(block.registers).take(lanes.index, axis=1) for read in readers)
        product = operand_matrix(a, a_kind, m) @ operand_matrix(b, b_kind, n).transpose(0, 2, 1)
        write(block.registers, lanes, accumulate(c, product, kind, saturates))

    return collective(run)


def _matrix_move(d, address_operand):
    """The number of 8x8 matrices, whether they are transposed, and a reader of rows' addresses."""
    d.expect("m8n8")
    d.expect("b16")
    count, transposed, space = int(d.expect("x1", "x2", "x4")[1]), d.take("trans"), d.space()
    address = d.address(address_operand, space)

    def rows(block, lanes):
        threads = lanes.index.reshape(-1, 32)[:, : 8 * count].ravel()
        return threads, address(block.registers, threads)

    return count, transposed, space, rows


@instruction("ldmatrix.sync.aligned")
def load_matrices(d):
    count, transposed, space, rows = _matrix_move(d, d.operands[1])
    write = d.targets(d.operands[0], "b32")
    axes = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)

    def run(block, lanes):
        threads, addresses = rows(block, lanes)
        data = block.spaces.load(
            space, addresses, 16, threads, block.clocks.any_lane + (threads >> 5)
        )
        matrices = data.view(np.uint16).reshape(-1, count, 8, 8).transpose(axes)
        write(block.registers, lanes, matrices.ravel().view(np.uint32).reshape(count, -1))

    return collective(run)


@instruction("stmatrix.sync.aligned")
def store_matrices(d):
    d.needs_hopper()
    count, transposed, space, rows = _matrix_move(d, d.operands[0])
    read = d.sources(d.operands[1], "b32")
    axes = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)

    def run(block, lanes):
        threads, addresses = rows(block, lanes)
        matrices = read(block.registers).take(lanes.index, axis=1).view(np.uint16)
        data = matrices.reshape(count, -1, 8, 8).transpose(axes).ravel().view(np.uint8)
        block.spaces.store(space, addresses, data.reshape(-1, 16), threads)

    return collective(run)


@instruction("movmatrix.sync.aligned")
def transpose_matrix(d):
    for modifier in ("m8n8", "trans", "b16"):
        d.expect(modifier)

    def transpose(a):
        return a.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(np.uint32)

    return collective(d.compute(transpose, "b32", "b32"))
