"""Matrix products, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT64, FLOATS
from fuseline.ops.composites import einsum, normalization, selection
from fuseline.ops.onnx.define import Ints, along, onnx
from fuseline.ops.onnx.dtypes import dtype_of
from fuseline.ops.onnx.movement import flatten
from fuseline.trace import Tensor

onnx("MatMul")(lambda a, b: a @ b)
onnx("Einsum")(lambda *operands, equation: einsum.einsum(equation, operands))


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else t.cast(t.cast(x, FLOAT64) * factor, x.dtype)


@onnx("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise OperandError(f"the second operand must be a matrix, but has shape {b.shape}")
    a = t.swap_axes(a, -1, -2) if transA and a.rank > 1 else a
    y = _scaled(a @ (t.swap_axes(b, 0, 1) if transB else b), alpha)
    return y if c is None or beta == 0 else t.assume_shape(y + _scaled(c, beta), y.shape)


@onnx("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    size = x.shape[-1]
    rows, square = t.iota(size)[:, None], t.widen(t.assume_shape(x, [*x.shape[:-2], size, size]))

    def eliminate(step: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        matrix, product = carried
        best = t.arg_extreme(t.where(rows >= step, abs(t.gather(matrix, [step[None]], -1)), -1), "max", -2, True)
        swap = t.where(t.equal(rows, step), best, t.where(t.equal(rows, best), step, rows))
        matrix = selection.take_along(matrix, t.broadcast_to(swap, matrix.shape), -2)
        row, column = t.gather(matrix, [step[None]], -2), t.gather(matrix, [step[None]], -1)
        pivot = t.gather(row, [step[None]], -1)
        factors = t.where((rows > step) & ~t.equal(pivot, 0), column / pivot, 0)
        return None, [matrix - factors * row, product * t.where(t.equal(best, step), pivot, -pivot)], []

    (_, product), _ = t.loop(size, None, [square, t.full([*x.shape[:-2], 1, 1], 1, square.dtype)], eliminate)
    return t.cast(t.squeeze(product, -1, -2), x.dtype)


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    return t.cast(t.equal(t.positions(x.shape, axis), t.arg_extreme(x, "max", axis, keepdims=True)), x.dtype)


def _define_softmax(name: str, function: Callable[..., Tensor]) -> None:
    @onnx(name)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        if x.axis(axis) == x.rank - 1:
            return function(x, axis=x.rank - 1)
        return t.reshape(function(flatten(x, axis=axis), axis=1), x.shape)

    @onnx(name, since=13)
    def over_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis=x.axis(axis))


_define_softmax("Softmax", normalization.softmax)
_define_softmax("LogSoftmax", normalization.log_softmax)
_define_softmax("Hardmax", _hardmax)


def _moments(x: Tensor, axes: Ints) -> tuple[Tensor, Tensor]:
    mean = t.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, t.mean(centred * centred, axes, keepdims=True)


@onnx("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    y = normalization.layer_norm(x, scale, bias, axis=x.axis(axis), epsilon=epsilon)
    if outputs == 1:
        return (y,)
    mean, variance = _moments(t.widen(x), range(x.axis(axis), x.rank))
    return y, t.cast(mean, dtype_of(stash_type)), t.cast(1 / t.sqrt(variance + epsilon), dtype_of(stash_type))


@onnx("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = t.widen(x)
    power = t.mean(wide * wide, range(x.axis(axis), x.rank), keepdims=True)
    return t.cast(wide * (1 / t.sqrt(power + epsilon)), scale.dtype) * scale


@onnx("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("training statistics are supported from opset 14, with training_mode set")
    wide, running = t.widen(x), []
    if training_mode:
        current = [t.reshape(moment, mean.shape) for moment in _moments(wide, [0, *range(2, x.rank)])]
        for old, new in zip((mean, variance), current, strict=True):
            running.append(old * momentum + t.cast(new, old.dtype) * (1 - momentum))
        mean, variance = current
    scale, bias, mean, variance = (t.cast(value, wide.dtype) for value in (scale, bias, mean, variance))
    gain = scale / t.sqrt(variance + epsilon)
    shift = bias - mean * gain
    if spatial and x.rank > 1:
        gain, shift = along(gain, 1, x.rank), along(shift, 1, x.rank)
    return t.cast(wide * gain + shift, x.dtype), *running


@onnx("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return normalization.layer_norm(x, axis=2, epsilon=epsilon) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@onnx("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    grouped = t.reshape(x, [x.shape[0], num_groups, x.shape[1] // num_groups, dims.product(x.shape[2:])])
    y = t.reshape(normalization.layer_norm(grouped, axis=2, epsilon=epsilon), x.shape)

    def per_channel(value: Tensor) -> Tensor:
        """Opset 18 has a scale and bias for each group, and later ones for each channel."""
        spread = t.broadcast_to(t.reshape(value, [num_groups, value.size // num_groups]), grouped.shape[1:3])
        return along(t.reshape(spread, x.shape[1:2]), 1, x.rank)

    return y * per_channel(scale) + per_channel(bias)


@onnx("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = _moments(t.widen(x), axes)
    return t.cast((t.widen(x) - mean) / (t.sqrt(variance) + epsilon), x.dtype)


@onnx("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise OperandError(f"p is {p}, but must be 1 or 2")
    wide = t.widen(x)
    total = t.reduce(abs(wide) if p == 1 else wide * wide, "add", [axis], keepdims=True)
    return t.cast(t.where(t.equal(total, 0), 0, wide / (total if p == 1 else t.sqrt(total))), x.dtype)


@onnx("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide, rest = t.widen(x), [0] * (x.rank - 2)
    squares = t.pad(wide * wide, [0, (size - 1) // 2, *rest], [0, size // 2, *rest])
    total = t.reduce(t.windows(squares, [1], [size], [1], [1]), "add", [-1])
    return t.cast(wide / t.power(total * (alpha / size) + bias, beta), x.dtype)
