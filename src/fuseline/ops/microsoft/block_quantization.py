"""Products and embeddings whose weights are quantised in blocks, as onnxruntime's quantisers write them."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.onnx_dtypes import NARROW_FLOATS, bit_width
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, UINT8, DType
from fuseline.ops.composites.block_quantization import LEAST_BLOCK, block_matmul, per_element, unpack
from fuseline.ops.microsoft.define import microsoft
from fuseline.ops.onnx.casts import Narrow, decode
from fuseline.ops.onnx.halves import as_stored, rounded, unrounded
from fuseline.trace import Tensor

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_BYTE_ACCURACY = 4
# What bitsandbytes' codes stand for, as fractions of a block's largest magnitude: FP4's, and then NF4's.
_BNB4_VALUES = (
    [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise OperandError(f"bits is {bits}, but must be 2, 4 or 8")


def _check_block_size(block_size: int) -> None:
    if block_size < LEAST_BLOCK or block_size.bit_count() != 1:
        raise OperandError(f"block_size is {block_size}, but must be a power of two, and at least {LEAST_BLOCK}")


def _check_dtype(name: str, x: Tensor | Narrow, *dtypes: DType) -> None:
    if x.dtype not in dtypes:
        raise OperandError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}")


def _check_shape(name: str, x: Tensor | Narrow, shape: Shape) -> None:
    if len(x.shape) != len(shape):
        raise OperandError(f"{name} has rank {len(x.shape)}, but must have rank {len(shape)}")
    for axis, sizes in enumerate(zip(x.shape, shape, strict=True)):
        t.require(dims.equal(*sizes), f"axis {axis} of {name} has size {{}}, but must have size {{}}", *sizes)


def _matrix(name: str, x: Tensor, rows: int, *rest: Dim) -> Tensor:
    """`x` has the shape `(rows, *rest)`, or is flat, as in older files."""
    length = dims.product(rest)
    _check_shape(name, x, (rows * length,) if x.rank == 1 else (rows, length) if x.rank == 2 else (rows, *rest))
    return t.reshape(x, (rows, length))


@microsoft("MatMulNBits", g_idx=(), weight_prepacked=(0,))
@as_stored
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    _check_bits(bits)
    _check_block_size(block_size)
    _check_dtype("A", a, *_FLOATS)
    _check_dtype("B", b, UINT8)
    _check_dtype("scales", scales, *_FLOATS)
    _check_shape("A", a, (*a.shape[:-1], K))
    shape, blocks = (*a.shape[:-1], N), dims.ceil_divide(K, block_size)
    if (b.rank == 3 or not K) and t.decide(dims.equal(b.size, 0)):  # It stands for a projection that is left out.
        y = t.broadcast_to(t.constant(0.0), shape)
    else:
        weights = [_matrix("B", b, N, blocks, block_size * bits // 8), _matrix("scales", scales, N, blocks)]
        if zero_points is not None and zero_points.dtype == UINT8:
            packed = _matrix("zero_points", zero_points, N, dims.ceil_divide(blocks * bits, 8))
            weights.append(t.narrow(unpack(packed, bits), 1, 0, blocks))
        elif zero_points is not None:
            _check_dtype("zero_points", zero_points, UINT8, *_FLOATS)
            weights.append(_matrix("zero_points", zero_points, N, blocks))
        x, in_bytes = t.assume_shape(t.widen(unrounded(a)), (*a.shape[:-1], K)), accuracy_level == _BYTE_ACCURACY
        y = block_matmul(x[None] if a.rank == 1 else x, *weights, bits=bits, block_size=block_size, in_bytes=in_bytes)
    if bias is not None:
        _check_shape("bias", bias, (N,))
        y += t.cast(unrounded(bias), FLOAT32)
    return rounded(t.reshape(y, shape), a.dtype)


@microsoft("MatMulBnb4", quant_type=(0, 1))
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Blocks run through the flattened weight, and a byte's high half comes first."""
    _check_block_size(block_size)
    _check_dtype("B", b, UINT8)
    codes = t.reshape(t.flip(unpack(t.reshape(b, [dims.ceil_divide(N * K, 2), 1]), 4), 1), [2 * b.size])
    values = t.gather(t.constant(_BNB4_VALUES[quant_type], FLOAT32), [t.cast(codes[: N * K], INT32)])
    scales = per_element(t.reshape(absmax, [dims.ceil_divide(N * K, block_size)]), 0, block_size, N * K)
    weight = t.cast(t.reshape(values * scales, [N, K]), a.dtype)
    return a @ (t.swap_axes(weight, 0, 1) if transB else weight)


def _rows(table: Tensor | Narrow, ids: Tensor, axis: int, bits: int = 8) -> Tensor:
    """Only the rows that are picked are unpacked. `bits` is for a table of uint8."""
    if isinstance(table, Tensor):
        rows = t.gather(table, [ids], axis)
        return unpack(rows, bits) if table.dtype == UINT8 else rows
    codes = table.bits
    if bit_width(table.dtype) == 4 and codes.array is not None and axis < codes.rank - 1 and codes.shape[-1] % 2 == 0:
        pairs = t.constant(codes.array[..., ::2] & 15 | codes.array[..., 1::2] << 4)  # They were read as a byte each.
        return decode(Narrow(_rows(pairs, ids, axis, 4), table.dtype))
    return decode(Narrow(_rows(codes, ids, axis), table.dtype))


@microsoft("GatherBlockQuantized")
@as_stored
def gather_block_quantized(
    data: Tensor | Narrow,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | Narrow | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    _check_bits(bits)
    _check_dtype("indices", indices, INT32, INT64)
    shape, rank = list(data.shape), len(data.shape)
    axis, blocked = t.normalize_axis(gather_axis, rank), t.normalize_axis(quantize_axis, rank)
    is_packed, is_float = isinstance(data, Tensor), data.dtype in NARROW_FLOATS
    per_byte = 8 // bits if is_packed else 1
    if is_packed:
        _check_dtype("data", data, UINT8)
        if axis != 0 or blocked != rank - 1 or rank == 1:
            raise OperandError("uint8 data must be gathered along its first axis, and quantised along its last")
    shape[-1] *= per_byte
    if is_float and block_size == 0:
        block_size = max(t.specialize(shape[blocked]), 1)
    else:
        _check_block_size(block_size)
    blocks = (*shape[:blocked], dims.ceil_divide(shape[blocked], block_size), *shape[blocked + 1 :])
    _check_dtype("scales", scales, *_FLOATS)
    _check_shape("scales", t.broadcast_to(scales, blocks) if is_float else scales, blocks)

    ids = t.cast(indices, INT64)
    is_inside = (ids >= -shape[axis]) & (ids < shape[axis])  # Any other index gives zeros.
    ids = t.where(is_inside, t.where(ids < 0, ids + shape[axis], ids), 0)

    def picked(parameter: Tensor | Narrow) -> Tensor:
        if blocked == axis:
            return t.cast(_rows(parameter, ids / block_size, axis), FLOAT32)
        place = blocked if blocked < axis else blocked + ids.rank - 1
        return per_element(_rows(parameter, ids, axis, bits), place, block_size, shape[blocked])

    steps = t.cast(_rows(data, ids, axis, bits), FLOAT32)
    if zero_points is not None:
        _check_dtype("zero_points", zero_points, data.dtype)
        _check_shape("zero_points", zero_points, (*blocks[:-1], dims.ceil_divide(blocks[-1], per_byte)))
        steps -= picked(zero_points)
    elif is_packed:  # For uint4 the default is 0, unlike MatMulNBits'.
        steps -= 2 ** (bits - 1)
    y = steps * picked(t.broadcast_to(scales, blocks))
    return rounded(t.where(t.reshape(is_inside, (*ids.shape, *[1] * (rank - 1 - axis))), y, 0), scales.dtype)
