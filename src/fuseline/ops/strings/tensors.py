"""The ordinary operators, where a tensor holds strings."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.graph import Node
from fuseline.ir.onnx_dtypes import STRING, code_of, dtype_of
from fuseline.ir.types import BOOL, FLOATS, INT64, INTEGERS, UINT64, DType
from fuseline.ops.onnx.define import Ints
from fuseline.ops.strings.define import ML, holds_strings, of_numbers, on_strings, strings
from fuseline.prims.define import Array

Function: TypeAlias = Callable[..., Any]

# What C's strtoll and strtod read from the start of a string.
_INTEGER = re.compile(r"\s*[-+]?\d+", re.ASCII)
_FLOAT = re.compile(r"\s*[-+]?(inf|nan|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", re.ASCII | re.IGNORECASE)
_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def _parse(pattern: re.Pattern[str], text: str) -> str:
    if found := pattern.match(text):
        return found[0]
    raise OperandError(f"{text!r} is not a number")


def convert(x: Array, dtype: DType) -> Array:
    """To strings or from them, as onnxruntime's Cast does."""
    if x.dtype == dtype:
        return x
    if dtype == STRING and x.dtype in FLOATS:
        texts = map("{:.8g}".format, x.astype(float).ravel().tolist())
        return strings((_NOT_FINITE.get(text, text) for text in texts), x.shape)
    if dtype == STRING and (x.dtype in INTEGERS or x.dtype == BOOL):
        return strings(map("{:d}".format, x.ravel().tolist()), x.shape)
    if dtype not in FLOATS | INTEGERS | {BOOL}:
        raise UnsupportedError(f"cannot cast {x.dtype} to {dtype} where strings are involved")
    if holds_strings(x) and dtype in FLOATS:
        x = np.array([float(_parse(_FLOAT, text)) for text in x.flat]).reshape(x.shape)
    elif holds_strings(x):
        x = np.array([int(_parse(_INTEGER, text)) % 2**64 for text in x.flat], UINT64).reshape(x.shape)
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def _casts_to_strings(node: Node, *_: object) -> bool:
    return bool(node.attrs.get("to") == code_of(STRING))


@on_strings("Cast", _casts_to_strings, _casts_to_strings)
def cast(*, to: int, **_: Any) -> Function:
    dtype = dtype_of(to)
    return lambda x: convert(x, dtype)


def _is_string_constant(node: Node) -> bool:
    return holds_strings(node.attrs.get("value")) or bool(node.attrs.keys() & {"value_string", "value_strings"})


@on_strings("Constant", is_forced=_is_string_constant)
def constant(**attrs: Any) -> Function:
    (value,) = attrs.values()
    array = np.asarray(value, STRING)
    return lambda: array


def _ints(given: Array | None, attribute: Ints) -> tuple[int, ...]:
    return tuple(attribute if given is None else given.ravel().tolist())


def _join(*parts: Array, axis: int) -> Array:
    """As for numbers, an empty operand is skipped whatever its other sizes."""
    return np.concatenate([part for part in parts if part.size] or parts, axis)


on_strings("Identity")(lambda: lambda x: x)
on_strings("CastLike", lambda node, known: node.inputs[1] in known)(lambda **_: lambda x, like: convert(x, like.dtype))
on_strings("Equal", of_numbers)(lambda: lambda a, b: np.asarray(a == b))
on_strings("Shape", of_numbers)(lambda *, start=0, end=None: lambda x: np.array(x.shape[start:end], INT64))
on_strings("Size", of_numbers)(lambda: lambda x: np.array(x.size, INT64))
on_strings("Where")(lambda: np.where)
on_strings("Concat")(lambda *, axis: lambda *parts: _join(*parts, axis=axis))
on_strings("Transpose")(lambda *, perm=None: lambda x: x.transpose(perm))
on_strings("Squeeze")(lambda *, axes=(): lambda x, given=None: x.squeeze(_ints(given, axes) or None))
on_strings("Unsqueeze")(lambda *, axes=(): lambda x, given=None: np.expand_dims(x, _ints(given, axes)))
on_strings("Expand")(lambda: lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, _ints(shape, ()))))
on_strings("Tile")(lambda: lambda x, repeats: np.tile(x, repeats))
on_strings("Gather")(lambda *, axis=0: lambda x, indices: np.asarray(x.take(indices, axis), STRING))
on_strings("Compress")(lambda *, axis=None: lambda x, condition: np.compress(condition, x, axis))


@on_strings("Flatten")
def flatten(*, axis: int = 1) -> Function:
    return lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@on_strings("Reshape")
def reshape(*, allowzero: int = 0) -> Function:
    return lambda x, shape: x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())])


@on_strings("GatherElements")
def gather_elements(*, axis: int = 0) -> Function:
    def gather(x: Array, indices: Array) -> Array:
        key: list[Array] = list(np.indices(indices.shape, sparse=True))
        key[axis] = indices
        picked: Array = x[tuple(key)]
        return picked

    return gather


@on_strings("GatherND")
def gather_nd(*, batch_dims: int = 0) -> Function:
    def gather(x: Array, indices: Array) -> Array:
        batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))], STRING)

    return gather


@on_strings("Slice")
def slice_(**attrs: Ints) -> Function:
    def cut(x: Array, *given: Array | None) -> Array:
        pairs = itertools.zip_longest(["starts", "ends", "axes", "steps"], given)
        starts, ends, axes, steps = (_ints(operand, attrs.get(name, ())) for name, operand in pairs)
        key: list[Any] = [slice(None)] * x.ndim
        for axis, start, end, step in zip(
            axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
        ):
            key[axis] = slice(max(start, -x.shape[axis]), end, step)
        return x[(*key, ...)]

    return cut


@on_strings("Split")
def split(*, outputs: int, axis: int = 0, split: Ints = (), num_outputs: int | None = None) -> Function:
    def cut(x: Array, given: Array | None = None) -> tuple[Array, ...]:
        length, sizes = x.shape[axis], _ints(given, split)
        if sizes and (sum(sizes) != length or min(sizes) < 0):
            raise OperandError(f"cannot split an axis of size {length} into {sizes}")
        ends: Sequence[int] = list(itertools.accumulate(sizes or [-(-length // outputs)] * outputs))
        return tuple(np.split(x, ends[:-1], axis))

    return cut


@on_strings(f"{ML}ArrayFeatureExtractor")
def array_feature_extractor() -> Function:
    def extract(x: Array, places: Array) -> Array:
        if (places < 0).any():
            raise OperandError(f"index {places.min()} is out of range for an axis of size {x.shape[-1]}")
        return (x[None] if x.ndim == 1 else x).take(places.ravel(), -1)

    return extract
