"""Random operators. The standard does not fix their streams, so a seed gives Fuseline's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline import random_streams
from fuseline import trace as t
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.onnx_dtypes import code_of, dtype_of
from fuseline.ir.registry import Effects
from fuseline.ir.types import BOOL
from fuseline.ops.composites import normalization, random
from fuseline.ops.onnx.define import onnx, scalar
from fuseline.trace import Tensor

_DRAWS = Effects(ordered=True)


def _stream(seed: float | None, node: Node) -> str:
    """Nodes that share a seed have a stream each, and so draw the same numbers, as in onnxruntime."""
    return "" if seed is None else random_streams.seeded(seed, node.outputs[0].name)


@onnx("RandomUniform", effects=_DRAWS)
def uniform(
    *, node: Node, shape: Sequence[Dim], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return random.uniform(shape, dtype_of(dtype), _stream(seed, node)) * (high - low) + low


@onnx("RandomNormal", effects=_DRAWS)
def normal(
    *,
    node: Node,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random.normal(shape, dtype_of(dtype), _stream(seed, node)) * scale + mean


@onnx("RandomUniformLike", effects=_DRAWS)
def uniform_like(x: Tensor, *, node: Node, dtype: int = 0, **attrs: Any) -> Tensor:
    return uniform(node=node, shape=x.shape, dtype=dtype or code_of(x.dtype), **attrs)


@onnx("RandomNormalLike", effects=_DRAWS)
def normal_like(x: Tensor, *, node: Node, dtype: int = 0, **attrs: Any) -> Tensor:
    return normal(node=node, shape=x.shape, dtype=dtype or code_of(x.dtype), **attrs)


@onnx("Bernoulli", effects=_DRAWS)
def bernoulli(x: Tensor, *, node: Node, dtype: int = 0, seed: float | None = None) -> Tensor:
    return t.cast(random.bernoulli(x.shape, x, _stream(seed, node)), dtype_of(dtype) if dtype else x.dtype)


@onnx("Multinomial", effects=_DRAWS)
def multinomial(
    logits: Tensor, *, node: Node, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    weights = normalization.softmax(t.widen(logits), axis=1)
    return t.cast(random.categorical(weights, sample_size, _stream(seed, node)), dtype_of(dtype))


@onnx("Dropout")
def dropout(
    x: Tensor,
    given: Tensor | None = None,
    training: Tensor | None = None,
    *,
    node: Node,
    opset: int = 12,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or not t.to_ints(training)[0]:
        return x, t.full(x.shape, True, BOOL if opset >= 10 else x.dtype)
    keep = 1 - (t.constant(ratio) if given is None else t.widen(scalar(given)))
    mask = random.bernoulli(x.shape, keep, _stream(seed, node))
    return t.where(mask, x * t.cast(1 / keep, x.dtype), 0), mask
