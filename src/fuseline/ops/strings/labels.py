"""Tables from strings, or to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline.errors import OperandError
from fuseline.ir.graph import Node, Value
from fuseline.ir.onnx_dtypes import STRING
from fuseline.ir.types import FLOAT32, INT64, DType
from fuseline.ops.onnx.define import Ints
from fuseline.ops.strings.define import ML, holds_strings, host_only, on_strings
from fuseline.prims.define import Array

_LISTS = {"strings": STRING, "int64s": INT64, "floats": FLOAT32}


class LabelMapping(NamedTuple):
    """Of equal keys, the first counts."""

    keys: Array
    values: Array
    default: Any
    matches_nan: bool


def read_mapping(
    *,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    opset: int = 4,
    **attrs: Any,
) -> LabelMapping:
    """A LabelEncoder's attributes, from opset 2 on."""

    def read(side: str) -> Array:
        given = [np.array(attrs[name], dtype) for kind, dtype in _LISTS.items() if (name := f"{side}_{kind}") in attrs]
        given += [attrs[name].ravel()] if (name := f"{side}_tensor") in attrs else []
        if not given:
            raise OperandError(f"it has no {side}")
        return max(given, key=len)

    keys, values = read("keys"), read("values")
    if len(keys) != len(values):
        raise OperandError(f"it has {len(keys)} keys, but {len(values)} values")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return LabelMapping(keys, values, default if default_tensor is None else default_tensor.item(), opset >= 4)


def _encoder(mapping: LabelMapping) -> Callable[[Array], Array]:
    keys, values, default, matches_nan = mapping
    find = dict(zip(keys[::-1].tolist(), values[::-1].tolist(), strict=True)).get
    of_nan = values[keys != keys][:1] if matches_nan and keys.dtype.kind == "f" else values[:0]

    def encode(x: Array) -> Array:
        if x.dtype != keys.dtype:
            raise OperandError(f"its keys are {_name(keys.dtype)}, but its input is {_name(x.dtype)}")
        result = np.fromiter(map(find, x.ravel().tolist(), itertools.repeat(default)), values.dtype, x.size)
        if len(of_nan):
            result[np.isnan(x).ravel()] = of_nan[0]
        return result.reshape(x.shape)

    return encode


def _name(dtype: DType) -> str:
    return "strings" if dtype == STRING else dtype.name


def _has_strings(node: Node, side: str) -> bool:
    return bool(node.attrs.get(f"{side}_strings")) or holds_strings(node.attrs.get(f"{side}_tensor"))


def _is_of_strings(node: Node) -> bool:
    return "classes_strings" in node.attrs or _has_strings(node, "keys") or _has_strings(node, "values")


def _is_from_numbers(node: Node, known: Container[Value]) -> bool:
    return node.inputs[0] not in known


def _gives_strings(node: Node, known: Container[Value]) -> bool:
    return _is_from_numbers(node, known) if "classes_strings" in node.attrs else _has_strings(node, "values")


@on_strings(f"{ML}LabelEncoder", _gives_strings, _is_of_strings)
def label_encoder(
    *, opset: int = 4, classes_strings: Sequence[str] | None = None, **attrs: Any
) -> Callable[..., Array]:
    if classes_strings is not None:
        return category_mapper(cats_strings=classes_strings, cats_int64s=range(len(classes_strings)), **attrs)
    return _encoder(read_mapping(opset=opset, **attrs))


@host_only(f"{ML}CategoryMapper", _is_from_numbers)
def category_mapper(
    *, cats_strings: Sequence[str], cats_int64s: Ints, default_string: str = "_Unused", default_int64: int = -1
) -> Callable[[Array], Array]:
    """It goes whichever way its input asks. Of equal keys, the last counts."""
    if len(cats_strings) != len(cats_int64s):
        raise OperandError(f"it has {len(cats_strings)} strings, but {len(cats_int64s)} integers")
    texts, numbers = np.array(cats_strings, STRING)[::-1], np.array(cats_int64s, INT64)[::-1]
    to_numbers = _encoder(LabelMapping(texts, numbers, default_int64, False))
    to_texts = _encoder(LabelMapping(numbers, texts, default_string, False))
    return lambda x: to_numbers(x) if holds_strings(x) else to_texts(x)
