"""Maps, which only enter a model or leave it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.errors import OperandError
from fuseline.ir.onnx_dtypes import STRING
from fuseline.ir.types import FLOAT32, INT64, DType
from fuseline.ops.onnx.define import Ints, pick
from fuseline.ops.strings.define import ML, host_only, strings
from fuseline.ops.strings.tensors import convert
from fuseline.prims.define import Array

_MANY_ROWS = 8


class Map(dict[Any, Any]):
    """A model's input, with the dtype that is declared for its values."""

    def __init__(self, items: Mapping[Any, Any], dtype: DType) -> None:
        super().__init__(items)
        self.dtype = dtype


def _one_of(texts: Sequence[str], numbers: Ints, what: str) -> Sequence[Any]:
    if bool(texts) == bool(numbers):
        raise OperandError(f"its {what} must be either strings or integers")
    return texts or numbers


def _dictionaries(keys: Sequence[Any], rows: Array) -> list[dict[Any, float]]:
    """These can cost more than the model does. A literal is cheapest, and copying a dictionary beats growing one."""
    if len(keys) == 2:
        (first, second), values = keys, iter(rows.ravel().tolist())
        return [{first: value, second: next(values)} for value in values]
    if len(rows) < _MANY_ROWS:
        return list(map(dict, map(zip, itertools.repeat(keys), rows.tolist())))
    made = list(map(dict.copy, itertools.repeat(dict.fromkeys(keys, 0.0), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=True):
        for each, value in zip(made, column, strict=True):
            each[key] = value
    return made


@host_only(f"{ML}ZipMap")
def zip_map(*, classlabels_strings: Sequence[str] = (), classlabels_int64s: Ints = ()) -> Callable[[Array], Any]:
    """Keys are in sorted order, as on onnxruntime."""
    labels = _one_of(classlabels_strings, classlabels_int64s, "labels")
    order = sorted(range(len(labels)), key=labels.__getitem__)
    is_sorted, keys = order == sorted(order), sorted(labels)

    def zip_rows(x: Array) -> list[dict[Any, float]]:
        rows = x if x.ndim == 2 else x.reshape(len(x) if x.ndim > 2 else 1, -1)
        if rows.shape[1] != len(labels):
            raise OperandError(f"it has {len(labels)} labels, but was given {rows.shape[1]} scores in a row")
        return _dictionaries(keys, rows if is_sorted else rows[:, order])

    return zip_rows


@host_only(f"{ML}DictVectorizer", lambda node, known: node.inputs[0] in known)
def dict_vectorizer(*, string_vocabulary: Sequence[str] = (), int64_vocabulary: Ints = ()) -> Callable[[Map], Array]:
    vocabulary = _one_of(string_vocabulary, int64_vocabulary, "vocabulary")

    def vectorize(x: Map) -> Array:
        values = map(x.get, vocabulary, itertools.repeat("" if x.dtype == STRING else 0))
        return np.fromiter(values, x.dtype, len(vocabulary))[None]

    return vectorize


@host_only(f"{ML}CastMap", lambda node, known: node.attrs.get("cast_to") == "TO_STRING")
def cast_map(*, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Callable[[Map], Array]:
    dtype = pick("cast_to", cast_to, {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING})
    is_sparse = pick("map_form", map_form, {"DENSE": False, "SPARSE": True})

    def cast(x: Map) -> Array:
        keys = [key for key in sorted(x) if not is_sparse or key < max_map]
        values = np.array([x[key] for key in keys], x.dtype)
        # onnxruntime writes these numbers with six decimals, unlike Cast's.
        values = strings(map("{:f}".format, values.tolist())) if x.dtype != dtype == STRING else convert(values, dtype)
        if not is_sparse:
            return values[None]
        if keys and keys[0] < 0:
            raise OperandError(f"key {keys[0]} is negative, so it is no position")
        result = np.full((1, max_map), "0.f" if dtype == STRING else 0, dtype)
        result[0, keys] = values
        return result

    return cast
