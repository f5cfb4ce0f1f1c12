"""Weights of a few bits each, packed into bytes, with a scale and a zero point for each block of neighbours."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, UINT8, TensorType
from fuseline.ops.composites.resize import repeat
from fuseline.trace import Tensor
from fuseline.trace.composite import register

LEAST_BLOCK = 16
LARGEST_STEP = 127  # Of an activation that is rounded to a byte.
LEAST_PEAK = 1e-36  # A block of smaller activations rounds to zeros, since its gain would overflow.


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each field of `bits` along the last axis, lowest field first."""
    if bits == 8:
        return packed
    fields = (packed[..., None] >> t.iota(8 // bits, UINT8) * bits) & (2**bits - 1)
    return t.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def per_element(parameter: Tensor, axis: int, block_size: int, size: Dim) -> Tensor:
    """Each block's `parameter` in float32, for all `size` elements along `axis`. The last block may be short."""
    return t.narrow(repeat(t.cast(parameter, FLOAT32), axis, block_size), axis, 0, size)


def block_matmul(x: Tensor, *weights: Tensor, bits: int, block_size: int, in_bytes: bool) -> Tensor:
    """float32 rows `x` times the transpose of `(unpack(packed) - zeros) * scales`.

    `weights` are those three, each with a row for every column of the result. Without `zeros`, the zero point is the
    middle of the range. `block_size` is a power of two from 16. With `in_bytes`, each block of `x` is first rounded to
    int8, with a scale of its own.
    """
    if all(part.is_constant for part in weights):
        return t.emit("block_matmul", x, *weights, bits=bits, block_size=block_size, in_bytes=in_bytes)
    return _block_matmul(x, *weights, bits=bits, block_size=block_size, in_bytes=in_bytes)


def _block_matmul(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    in_bytes: bool,
) -> Tensor:
    depth = x.shape[-1]
    steps = t.cast(t.narrow(unpack(packed, bits), 1, 0, depth), FLOAT32)
    steps -= 2 ** (bits - 1) if zeros is None else per_element(zeros, 1, block_size, depth)
    weight = steps * per_element(scales, 1, block_size, depth)
    return (_rounded(x, block_size) if in_bytes else x) @ t.swap_axes(weight, 0, 1)


def _rounded(x: Tensor, block_size: int) -> Tensor:
    *rows, depth = x.shape
    count = dims.ceil_divide(depth, block_size)
    padded = t.pad(x, [0] * x.rank, [*[0] * len(rows), count * block_size - depth])
    blocks = t.reshape(padded, (*rows, count, block_size))
    peak = t.reshape(t.reduce(abs(blocks), "max", [-1]), (*rows, count, 1))
    steps = t.round_even(blocks * t.where(peak > LEAST_PEAK, LARGEST_STEP / peak, 0))
    return t.narrow(t.reshape(steps * (peak / LARGEST_STEP), padded.shape), -1, 0, depth)


register(
    _block_matmul,
    "block_matmul",
    lambda node: [TensorType(FLOAT32, (*node.inputs[0].shape[:-1], node.inputs[1].shape[0]))],
)
