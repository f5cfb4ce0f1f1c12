"""Matrix products, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import FLOAT64, FLOATS
from fuseline.ops.composites import einsum, elimination, normalization
from fuseline.ops.onnx.define import Ints, onnx
from fuseline.ops.onnx.movement import flatten
from fuseline.trace import Tensor

onnx("MatMul")(lambda a, b: a @ b)
onnx("Det")(elimination.determinant)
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
    y = t.assume_shape(normalization.layer_norm(x, scale, bias, axis=x.axis(axis), epsilon=epsilon), x.shape)
    if outputs == 1:
        return (y,)
    return y, *(t.cast(each, dtype_of(stash_type)) for each in normalization.layer_statistics(x, x.axis(axis), epsilon))


@onnx("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return t.cast(t.assume_shape(normalization.rms_norm(x, scale, x.axis(axis), epsilon), x.shape), scale.dtype)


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
    shape = x.shape
    if not spatial or x.rank == 1:  # Every element of a sample is a channel.
        x = t.reshape(x, [x.shape[0], dims.product(x.shape[1:])])
    if not training_mode:
        return (t.reshape(normalization.batch_norm(x, scale, bias, mean, variance, epsilon), shape),)
    y, *current = normalization.batch_norm_in_training(x, scale, bias, epsilon)
    pairs = ((t.assume_shape(old, new.shape), new) for old, new in zip((mean, variance), current, strict=True))
    return t.reshape(y, shape), *(normalization.running_average(old, new, 1 - momentum) for old, new in pairs)


@onnx("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return normalization.channel_affine(normalization.layer_norm(x, axis=2, epsilon=epsilon), scale, bias)


@onnx("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    def per_channel(value: Tensor) -> Tensor:
        """Opset 18 has a scale and bias for each group, and later ones for each channel."""
        by_group = t.reshape(value, [num_groups, value.size // num_groups])
        return t.broadcast_to(by_group, [num_groups, x.shape[1] // num_groups])

    return normalization.group_norm(x, num_groups, per_channel(scale), per_channel(bias), epsilon)


@onnx("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = normalization.moments(x, axes)
    return (x - t.cast(mean, x.dtype)) / t.cast(t.sqrt(variance) + epsilon, x.dtype)


@onnx("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise OperandError(f"p is {p}, but must be 1 or 2")
    total = t.reduce(abs(x) if p == 1 else x * x, "add", [axis], keepdims=True)
    return t.where(t.equal(total, 0), 0, x / (total if p == 1 else t.sqrt(total)))


@onnx("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    rest = [0] * (x.rank - 2)
    squares = t.pad(x * x, [0, (size - 1) // 2, *rest], [0, size // 2, *rest])
    total = t.reduce(t.windows(squares, [1], [size], [1], [1]), "add", [-1])
    return x / t.power(total * (alpha / size) + bias, beta)
