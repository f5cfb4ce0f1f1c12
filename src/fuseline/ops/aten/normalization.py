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
from fuseline.ops.aten.dtypes import float_limits, require_float, widened
from fuseline.ops.aten.reductions import norm_over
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
    mean, inverse = normalization.layer_statistics(*_first_normalized(x, normalized_shape), eps)
    dtype = _statistic_dtype(x, weight, bias)
    mean = t.full(mean.shape, 0, dtype) if 0 in normalized_shape else t.cast(mean, dtype)
    return layer_norm(x, normalized_shape, weight, bias, eps), mean, t.cast(inverse, dtype)


@aten("_fused_rms_norm", layout=layouts.like_first)
def fused_rms_norm(
    x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    x, axis = _first_normalized(x, normalized_shape)
    eps = float(float_limits(widened(x.dtype)).eps) if eps is None else eps
    return t.cast(normalization.rms_norm(x, weight, axis, eps), x.dtype), normalization.inverse_rms(x, axis, eps)


@aten("rms_norm", layout=layouts.image)
def rms_norm(x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return fused_rms_norm(x, normalized_shape, weight, eps)[0]


@aten("group_norm", layout=layouts.image)
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: Ignored = True,
) -> Tensor:
    require_float(x)
    return normalization.group_norm(x, num_groups, weight, bias, eps)


@aten("native_group_norm", layout=layouts.image)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> Three:
    y, dtype = group_norm(x, group, weight, bias, eps), _statistic_dtype(x, weight, bias)
    mean, inverse = normalization.layer_statistics(normalization.split_groups(t.widen(x), group), 2, eps)
    return y, t.cast(t.reshape(mean, mean.shape[:2]), dtype), t.cast(t.reshape(inverse, mean.shape[:2]), dtype)


def _track(running: Tensor | None, observed: Tensor, momentum: float) -> None:
    if running is not None:
        views.as_torch(running).write(normalization.running_average(running, observed, momentum))


def _stored_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise OperandError("normalising in evaluation mode needs a running mean and variance")
    return normalization.batch_norm(x, weight, bias, mean, variance, eps)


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
    require_float(x)
    dtype = _statistic_dtype(x, weight, bias, running_mean)
    if not training:
        nothing = t.full([0], 0, dtype)
        return _stored_statistics(x, weight, bias, running_mean, running_var, eps), nothing, nothing
    y, mean, variance = normalization.batch_norm_in_training(x, weight, bias, eps)
    count = x.shape[0] * dims.product(x.shape[2:])
    _track(running_mean, mean, momentum)
    _track(running_var, variance * count / (count - 1), momentum)
    return y, t.cast(mean, dtype), t.cast(1 / t.sqrt(variance + eps), dtype)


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
    require_float(x)
    if not use_input_stats:
        return _stored_statistics(x, weight, bias, running_mean, running_var, eps)
    y, count = normalization.group_norm(x, x.shape[x.axis(1)], weight, bias, eps), dims.product(x.shape[2:])
    mean, variance = (t.mean(t.reshape(each, x.shape[:2]), [0]) for each in normalization.moments(x, range(2, x.rank)))
    _track(running_mean, mean, momentum)
    _track(running_var, variance * count / (count - 1), momentum)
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
