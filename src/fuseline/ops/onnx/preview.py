"""The operators of ONNX's preview domains: FlexAttention, and a step of each of three optimisers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS
from fuseline.ops.composites.attention import attention_scores, default_scale, grouped_attention, repeat_heads
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.onnx.control import Blocks
from fuseline.ops.onnx.define import onnx, pick, scalar
from fuseline.ops.onnx.halves import as_stored, rounded, unrounded
from fuseline.trace import Tensor

Results = tuple[Tensor, ...]


@onnx("ai.onnx.preview::FlexAttention")
@as_stored  # Its subgraphs work in `softmax_precision`, whatever the operands' dtype is.
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    blocks: Blocks = (),
    block_names: Sequence[str] = (),
    scale: float | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    if not query.rank == key.rank == value.rank == 4:
        raise OperandError(f"the operands must have rank 4, but have shapes {query.shape}, {key.shape}, {value.shape}")
    modifiers, dtype = dict(zip(block_names, blocks, strict=True)), query.dtype
    for name in modifiers.keys() - {"score_mod", "prob_mod"}:
        raise OperandError(f"the operator has no attribute '{name}'")
    precision = dtype_of(softmax_precision) if softmax_precision else FLOAT64 if dtype == FLOAT64 else FLOAT32
    if precision not in FLOATS:
        raise OperandError(f"softmax_precision must be a floating-point type, not {precision}")
    wide = FLOAT64 if precision == FLOAT64 else FLOAT32
    query, key, value = (t.cast(unrounded(x), wide) for x in (query, key, value))
    scale = default_scale(query) if scale is None else scale

    def modified(name: str, x: Tensor) -> Tensor:
        results = modifiers[name](rounded(x, precision)) if name in modifiers else [x]
        if len(results) != 1:
            raise OperandError(f"{name} must give one tensor, but gives {len(results)}")
        return t.assume_shape(t.cast(unrounded(results[0]), wide), x.shape)

    if modifiers:
        scores = modified("score_mod", attention_scores(query, repeat_heads(key, query.shape[1]), scale))
        y = modified("prob_mod", softmax(scores, axis=3)) @ repeat_heads(value, query.shape[1])
    else:
        y = grouped_attention(query, key, value, None, None, scale=scale, zero_masked_rows=False)
    return rounded(t.cast(y, FLOAT32), dtype) if dtype in FLOATS and dtype.itemsize == 2 else t.cast(y, dtype)


def _update_each(update: Callable[..., Results], operands: Sequence[Tensor], kinds: int) -> Results:
    """Operands come by kind: every weight, then every gradient, then each kind of state. So do the results."""
    count, extra = divmod(len(operands), kinds)
    if extra or not count:
        raise OperandError(f"it takes {kinds} tensors for each weight, but has {len(operands)} in all")
    updated = [update(*operands[first::count]) for first in range(count)]
    return tuple(x for kind in zip(*updated, strict=True) for x in kind)


@onnx("ai.onnx.preview.training::Adagrad")
def adagrad(
    rate: Tensor,
    step: Tensor,
    *operands: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Results:
    rate = scalar(rate) / (1 + t.cast(scalar(step), rate.dtype) * decay_factor)

    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> Results:
        gradient = x * norm_coefficient + gradient
        squares = squares + gradient * gradient
        return x - t.cast(rate, x.dtype) * gradient / (t.sqrt(squares) + epsilon), squares

    return _update_each(update, operands, 3)


@onnx("ai.onnx.preview.training::Momentum")
def momentum(
    rate: Tensor, step: Tensor, *operands: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Results:
    looks_ahead = pick("mode", mode, {"standard": False, "nesterov": True})

    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> Results:
        gradient = x * norm_coefficient + gradient
        velocity = velocity * alpha + t.where(scalar(step) > 0, gradient * beta, gradient)
        return x - t.cast(scalar(rate), x.dtype) * (gradient + velocity * alpha if looks_ahead else velocity), velocity

    return _update_each(update, operands, 3)


@onnx("ai.onnx.preview.training::Adam")
def adam(
    rate: Tensor,
    step: Tensor,
    *operands: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Results:
    steps = t.cast(scalar(step), FLOAT64)
    first, second = (1 - t.power(t.constant(decay, FLOAT64), steps) for decay in (alpha, beta))
    rate = t.cast(scalar(rate), FLOAT64) * t.where(steps > 0, t.sqrt(second) / first, 1)

    def update(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> Results:
        gradient = x * norm_coefficient + gradient
        mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
        x = x - t.cast(rate, x.dtype) * mean / (t.sqrt(squares) + epsilon)
        return x * (1 - norm_coefficient_post), mean, squares

    return _update_each(update, operands, 4)
