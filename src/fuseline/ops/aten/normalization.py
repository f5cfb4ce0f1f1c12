"""Layer, group, instance and batch normalisation."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import UINT8, DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floating, Ignored, Sizes
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import float_limits, require_float
from fuseline.ops.aten.reductions import norm_over, variance_and_mean
from fuseline.ops.composites import normalization
from fuseline.trace import Tensor, views

Three = tuple[Tensor, Tensor, Tensor]


def _first_normalized(x: Tensor, normalized_shape: Sizes) -> tuple[Tensor, int]:
    require_float(x)
    axis = x.rank - len(normalized_shape)
    return t.assume_shape(x, [*x.shape[: max(axis, 0)], *normalized_shape]), axis


def _statistic_dtype(x: Tensor, *parameters: Tensor | None) -> DType:
    return next((parameter.dtype for parameter in parameters if parameter is not None), x.dtype)


@aten("layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: Ignored = True,
) -> Tensor:
    x, axis = _first_normalized(x, normalized_shape)
    if weight is None and bias is not None:
        weight = t.full(normalized_shape, 1, bias.dtype)
    weight, bias = (None if p is None else t.assume_shape(p, normalized_shape) for p in (weight, bias))
    return normalization.layer_norm(x, weight, bias, axis=axis, epsilon=eps)


@aten("native_layer_norm")
def native_layer_norm(
    x: Tensor, normalized_shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Three:
    variance, mean = variance_and_mean(t.widen(x), range(x.rank - len(normalized_shape), x.rank), 0, True)
    dtype = _statistic_dtype(x, weight, bias)
    mean = t.full(mean.shape, 0, dtype) if 0 in normalized_shape else t.cast(mean, dtype)
    return layer_norm(x, normalized_shape, weight, bias, eps), mean, t.cast(1 / t.sqrt(variance + eps), dtype)


@aten("_fused_rms_norm", layout=layouts.like_first)
def fused_rms_norm(
    x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    x, axis = _first_normalized(x, normalized_shape)
    wide = t.widen(x)
    eps = float(float_limits(wide.dtype).eps) if eps is None else eps
    scale = 1 / t.sqrt(t.mean(wide * wide, range(axis, x.rank), keepdims=True) + eps)
    y = wide * scale
    return t.cast(y if weight is None else y * t.cast(weight, y.dtype), x.dtype), scale


@aten("rms_norm", layout=layouts.like_first)
def rms_norm(x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return fused_rms_norm(x, normalized_shape, weight, eps)[0]


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    vector = t.assume_shape(t.cast(parameter, x.dtype), [x.shape[1]])
    return t.reshape(vector, [x.shape[1], *[1] * (x.rank - 2)])


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


def _require_channels(x: Tensor) -> None:
    require_float(x)
    if x.rank < 2:
        raise OperandError(f"expected (batch, channels, ...), but got shape {x.shape}")


def _group_norm(x: Tensor, groups: Dim, weight: Tensor | None, bias: Tensor | None, eps: float) -> Three:
    _require_channels(x)
    t.require(dims.equal(x.shape[1] % groups, 0), "{} groups do not divide {} channels", groups, x.shape[1])
    grouped = t.reshape(t.widen(x), [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    y = t.reshape(normalization.layer_norm(grouped, axis=2, epsilon=eps), x.shape)
    variance, mean = variance_and_mean(grouped, range(2, grouped.rank), 0, False)
    return t.cast(_affine(y, weight, bias), x.dtype), mean, variance


@aten("group_norm", layout=layouts.image)
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: Ignored = True,
) -> Tensor:
    return _group_norm(x, num_groups, weight, bias, eps)[0]


@aten("native_group_norm", layout=layouts.image)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> Three:
    y, mean, variance = _group_norm(x, group, weight, bias, eps)
    dtype = _statistic_dtype(x, weight, bias)
    return y, t.cast(mean, dtype), t.cast(1 / t.sqrt(variance + eps), dtype)


def _track(running: Tensor | None, observed: Tensor, momentum: float) -> None:
    if running is not None:
        blended = t.cast(running, observed.dtype) * (1 - momentum) + observed * momentum
        views.as_torch(running).write(t.cast(blended, running.dtype))


def _stored_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, eps: float
) -> Tensor:
    """`x * scale + shift`, whose factors fold into a convolution before it."""
    if mean is None or variance is None:
        raise OperandError("normalising in evaluation mode needs a running mean and variance")
    wide = t.widen(x)
    scale = 1 / t.sqrt(t.cast(variance, wide.dtype) + eps)
    scale = scale if weight is None else scale * t.cast(weight, wide.dtype)
    shift = -t.cast(mean, wide.dtype) * scale
    return t.cast(_affine(wide, scale, shift if bias is None else shift + t.cast(bias, wide.dtype)), x.dtype)


@aten("native_batch_norm", "_native_batch_norm_legit", layout=layouts.image, writes=(3, 4), only_if="training")
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Three:
    _require_channels(x)
    dtype = _statistic_dtype(x, weight, bias, running_mean)
    if not training:
        nothing = t.full([0], 0, dtype)
        return _stored_statistics(x, weight, bias, running_mean, running_var, eps), nothing, nothing
    wide, axes = t.widen(x), [0, *range(2, x.rank)]
    variance, mean = variance_and_mean(wide, axes, 0, False)
    scale, count = 1 / t.sqrt(variance + eps), dims.product(x.shape[axis] for axis in axes)
    y = _affine(_affine(wide - _per_channel(mean, wide), scale, None), weight, bias)
    _track(running_mean, mean, momentum)
    _track(running_var, variance * count / (count - 1), momentum)
    return t.cast(y, x.dtype), t.cast(mean, dtype), t.cast(scale, dtype)


@aten("_native_batch_norm_legit", layout=layouts.image)
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Three:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@aten("_native_batch_norm_legit_no_training", layout=layouts.image)
def batch_norm_no_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> Three:
    return native_batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)


@aten("_native_batch_norm_legit_functional", layout=layouts.image)
def batch_norm_functional(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    mean, variance = views.copy(running_mean), views.copy(running_var)
    return *native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), mean, variance


@aten("_batch_norm_with_update", layout=layouts.image, writes=(3, 4))
def batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    return *native_batch_norm(x, weight, bias, running_mean, running_var, True, momentum, eps), t.full([0], 0, UINT8)


@aten("batch_norm", layout=layouts.image, writes=(3, 4), only_if="training")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: Ignored,
) -> Tensor:
    if x.size == 0 or (training and t.holds(dims.equal(x.size, 0))):  # An empty batch leaves the statistics alone.
        return Tensor(x.value)
    return native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@aten("instance_norm", writes=(3, 4), only_if="use_input_stats")
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: Ignored,
) -> Tensor:
    _require_channels(x)
    if not use_input_stats:
        return _stored_statistics(x, weight, bias, running_mean, running_var, eps)
    y, mean, variance = _group_norm(x, x.shape[1], weight, bias, eps)
    count = dims.product(x.shape[2:])
    _track(running_mean, t.mean(mean, [0]), momentum)
    _track(running_var, t.mean(variance, [0]) * count / (count - 1), momentum)
    return y


@aten("norm_except_dim")
def norm_except_dim(v: Floating, pow: float = 2, dim: int = 0) -> Tensor:
    """A `dim` of -1 means no axis, not the last."""
    return norm_over(v, pow, [axis for axis in range(v.rank) if dim == -1 or axis != v.axis(dim)], keepdim=dim != -1)


@aten("_weight_norm_interface")
def weight_norm_interface(v: Floating, g: Floating, dim: int = 0) -> tuple[Tensor, Tensor]:
    norms = norm_except_dim(v, 2, dim)
    return v * (g / norms), norms


@aten("_weight_norm")
def weight_norm(v: Floating, g: Floating, dim: int = 0) -> Tensor:
    return weight_norm_interface(v, g, dim)[0]
