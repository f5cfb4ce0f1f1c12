"""Operators that prepare numeric features."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT32, FLOATS, INT64
from fuseline.ops.composites.selection import not_negative
from fuseline.ops.ml.define import Floats, Transform, as_rows, ml, precision_of, table
from fuseline.ops.onnx.define import Ints, pick
from fuseline.prims.define import Array
from fuseline.trace import Tensor


def _per_feature(values: Array, x: Tensor) -> Tensor:
    """One value for all the features, or one for each. They lie along the last axis."""
    if len(values) == 1:
        return t.constant(values[0], x.dtype)
    given = x.shape[-1] if x.rank else 1
    t.require(dims.equal(given, len(values)), "it takes {} features, but was given {}", len(values), given)
    return t.constant(values, x.dtype)


@ml("Scaler")
def scaler(*, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Transform:
    offsets, scales = table("offset", offset, -1), table("scale", scale, -1)

    def rescale(x: Tensor) -> Tensor:
        x = t.cast(x, precision_of(x))
        return t.cast((x - _per_feature(offsets, x)) * _per_feature(scales, x), FLOAT32)

    return rescale


@ml("Imputer")
def imputer(
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Transform:
    if bool(len(imputed_value_floats)) == bool(len(imputed_value_int64s)):
        raise OperandError("it needs either imputed_value_floats or imputed_value_int64s")

    def impute(x: Tensor) -> Tensor:
        is_float = x.dtype in FLOATS
        values = np.asarray(imputed_value_floats if is_float else imputed_value_int64s)
        if not values.size:
            raise OperandError(f"it has no imputed values for an input of {x.dtype}")
        replaced = replaced_value_float if is_float else replaced_value_int64
        if x.rank and not t.decide(dims.equal(x.shape[-1], len(values))):  # onnxruntime then uses the first for all.
            values = values[:1]
        return t.where(t.is_nan(x) if math.isnan(replaced) else t.equal(x, replaced), _per_feature(values, x), x)

    return impute


@ml("Binarizer")
def binarizer(*, threshold: float = 0.0) -> Transform:
    def binarize(x: Tensor) -> Tensor:
        values = t.cast(x, precision_of(x))
        t.require_all(~t.is_nan(values), "its input holds NaN. Impute missing values first")
        return t.cast(values > threshold, x.dtype)

    return binarize


@ml("Normalizer")
def normalizer(*, norm: str = "MAX") -> Transform:
    norms: dict[str, Transform] = {
        # As on onnxruntime, this is the largest value and not the largest magnitude, and it skips NaN.
        "MAX": lambda x: t.reduce(t.where(t.is_nan(x), -math.inf, x), "max", [1], keepdims=True),
        "L1": lambda x: t.reduce(abs(x), "add", [1], keepdims=True),
        "L2": lambda x: t.sqrt(t.reduce(x * x, "add", [1], keepdims=True)),
    }
    measure = pick("norm", norm, norms)

    def normalize(x: Tensor) -> Tensor:
        size = measure(rows := as_rows(x))
        return t.reshape(rows / t.where(t.equal(size, 0), 1, size), x.shape)

    return normalize


@ml("ArrayFeatureExtractor")
def array_feature_extractor() -> Callable[[Tensor, Tensor], Tensor]:
    def extract(x: Tensor, places: Tensor) -> Tensor:
        places = not_negative(t.cast(t.reshape(places, [places.size]), INT64))
        return t.gather(x[None] if x.rank == 1 else x, [places], -1)

    return extract


@ml("FeatureVectorizer")
def feature_vectorizer(*, inputdimensions: Ints) -> Callable[..., Tensor]:
    if min(inputdimensions, default=-1) < 0:
        raise OperandError(f"inputdimensions is {tuple(inputdimensions)}, but must be sizes")

    def fitted(x: Tensor, width: int) -> Tensor:
        """Cut off, or padded with zeros."""
        rows = as_rows(t.reshape(x, [x.shape[0], dims.product(x.shape[1:])]) if x.rank > 2 else x)
        kept = min(t.specialize(rows.shape[1]), width)
        return t.concat([rows[:, :kept], t.full([rows.shape[0], width - kept], 0, FLOAT32)], 1)

    def join(*parts: Tensor) -> Tensor:
        if len(parts) != len(inputdimensions):
            raise OperandError(f"it has {len(parts)} inputs, but {len(inputdimensions)} inputdimensions")
        return t.concat(list(map(fitted, parts, inputdimensions)), 1)

    return join
