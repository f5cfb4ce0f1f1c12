"""Random tensors and dropout. The distributions are PyTorch's, but the numbers drawn are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOAT32, FLOATS, INT64, DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floating, Ignored, Scalar, Strided
from fuseline.ops.aten.define import Definition, aten
from fuseline.ops.aten.dtypes import convert, widened
from fuseline.ops.aten.factories import declare_family
from fuseline.ops.composites import arithmetic, random, selection
from fuseline.trace import Tensor

_DRAWS: dict[str, Any] = {"ordered": True, "layout": layouts.like_first, "differentiable": False}


def _real(dtype: DType) -> DType:
    if dtype not in FLOATS:
        raise UnsupportedError(f"drawing this distribution in {dtype} is not supported")
    return dtype


declare_family("rand", lambda shape, dtype: random.uniform(shape, _real(dtype)), ordered=True)
declare_family("randn", lambda shape, dtype: random.normal(shape, _real(dtype)), ordered=True)


@aten("randint", ordered=True)
def randint_below(
    high: Dim, size: list[Dim], dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return randint(0, high, size, dtype)


@aten("randint", ordered=True)
def randint(
    low: Dim, high: Dim, size: list[Dim], dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return t.cast(random.integers(size, low, high), dtype or INT64)


@aten("randint_like", **_DRAWS)
def randint_like_below(
    x: Tensor,
    high: Dim,
    *,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
    memory_format: Ignored = None,
) -> Tensor:
    return randint_like(x, 0, high, dtype)


@aten("randint_like", "random_", "random", **_DRAWS)
def randint_like(
    x: Tensor, low: Dim, high: Dim, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return randint(low, high, list(x.shape), dtype or x.dtype)


@aten("randperm", ordered=True)
def randperm(n: Dim, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored) -> Tensor:
    return t.cast(t.argsort(random.bits([n])), dtype or INT64)


@aten("uniform", "uniform_", "_no_grad_uniform_", **_DRAWS)
def uniform(x: Tensor, low: float = 0, to: float = 1, generator: None = None) -> Tensor:
    return random.uniform(x.shape, _real(x.dtype)) * (to - low) + low


@aten("normal_", "_no_grad_normal_", "normal_functional", **_DRAWS)
def normal_like(x: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Tensor:
    return random.normal(x.shape, _real(x.dtype)) * std + mean


@aten("normal", ordered=True)
def normal(mean: Floating, std: Floating | None = None, generator: None = None) -> Tensor:
    spread = t.constant(1, mean.dtype) if std is None else std
    return random.normal(t.broadcast_shapes(mean.shape, spread.shape), mean.dtype) * spread + mean


@aten("normal", ordered=True)
def normal_of_size(
    mean: float,
    std: float,
    size: list[Dim],
    generator: None = None,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    return random.normal(size, _real(dtype or FLOAT32)) * std + mean


@aten("log_normal", "log_normal_", **_DRAWS)
def log_normal(x: Tensor, mean: float = 1, std: float = 2, generator: None = None) -> Tensor:
    return t.exp(normal_like(x, mean, std))


@aten("exponential", "exponential_", **_DRAWS)
def exponential(x: Tensor, lambd: float = 1, generator: None = None) -> Tensor:
    return random.exponential(x.shape, _real(x.dtype)) / lambd


@aten("bernoulli", ordered=True, differentiable=False)
def bernoulli(x: Tensor, generator: None = None) -> Tensor:
    return bernoulli_like(x, x)


@aten("bernoulli", "bernoulli_", **_DRAWS)
def bernoulli_like(x: Tensor, p: Tensor | Scalar = 0.5, generator: None = None) -> Tensor:
    return t.cast(random.bernoulli(x.shape, convert(p, FLOAT32)), x.dtype)


@aten("multinomial", ordered=True)
def multinomial(x: Floating, num_samples: Dim, replacement: Scalar = False, generator: None = None) -> Tensor:
    if x.rank not in (1, 2):
        raise OperandError(f"probabilities must be a vector or a matrix, not of shape {x.shape}")
    t.require_all((x >= 0) & arithmetic.is_finite(x), "a probability is negative, infinite or NaN")
    t.require_all(t.reduce(x, "max", [-1]) > 0, "the probabilities of a row are all zero")
    (picked,) = t.cond(
        convert(replacement, BOOL) if num_samples != 1 else False,
        lambda: [random.categorical(x, num_samples)],
        lambda: [selection.topk(x / random.exponential(x.shape, x.dtype), num_samples)[1]],
    )
    return picked


def _drop(x: Tensor, p: float, shape: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    if not 0 <= p <= 1:
        raise OperandError(f"a dropout probability must be between 0 and 1, not {p}")
    kept = random.bernoulli(shape, 1 - p)
    return t.cast(t.widen(x) * t.cast(kept, widened(x.dtype)) * (1 / (1 - p) if p < 1 else 0), x.dtype), kept


def _dropping(name: str) -> Callable[[Definition], Definition]:
    """Outside training, the form that is not in place gives the very tensor that it was given."""
    declared: dict[str, Any] = {"layout": layouts.like_first, "ordered": True, "only_if": "train"}
    return lambda function: aten(name, view=True, **declared)(aten(f"{name}_", **declared)(function))


@_dropping("dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _drop(x, p, x.shape)[0] if train and p else x


@_dropping("feature_dropout")
def feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _drop(x, p, [*x.shape[:2], *[1] * (x.rank - 2)])[0] if train and p else x


@_dropping("alpha_dropout")
@_dropping("feature_alpha_dropout")
def alpha_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise UnsupportedError("alpha dropout is not supported in training mode")
    return x


@aten("native_dropout", layout=layouts.like_first, ordered=True)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return (x, t.full(x.shape, True, BOOL)) if train is False else _drop(x, p, x.shape)
