"""How a `.fsl` file spells types, dtypes, sizes and ports in JSON."""

from __future__ import annotations

import math

import numpy as np

from fuseline.formats.fsl.container import Json
from fuseline.formats.source import Port
from fuseline.ir import dims, types
from fuseline.ir.dims import Application, Dim, Expr, Symbol
from fuseline.ir.types import DType

# A type is stored as one of these tags, and then its fields in order. The order is part of the format.
TYPE_CLASSES = {
    "tensor_type": types.TensorType,
    "named_type": types.NamedType,
    "list_type": types.ListType,
    "optional_type": types.OptionalType,
    "tuple_type": types.TupleType,
    "dict_type": types.DictType,
}


def encode_dtype(dtype: DType | None) -> Json:
    return None if dtype is None else dtype.str if dtype.kind in "SU" else dtype.name


def decode_dtype(name: Json) -> DType | None:
    return None if name is None else np.dtype(str(name))


def encode_dim(dim: Dim) -> Json:
    if not isinstance(dim, Expr):
        return int(dim)
    if isinstance(dim, Symbol):
        return ["symbol", dim.name, *(limit if math.isfinite(limit) else None for limit in dim.interval)]
    if isinstance(dim, Application):
        return [dim.function, encode_dim(dim.left), encode_dim(dim.right)]
    return ["sum", *([int(scale), *map(encode_dim, atoms)] for atoms, scale in dim.terms.items())]


def decode_dim(encoded: Json) -> Dim:
    match encoded:
        case int():
            return encoded
        case ["symbol", str(name), low, high]:
            return Symbol(name, -math.inf if low is None else int(low), math.inf if high is None else int(high))
        case ["sum", *terms]:
            return sum(dims.product(map(decode_dim, factors)) for factors in terms)
    function, left, right = encoded
    return dims.FUNCTIONS[function](decode_dim(left), decode_dim(right))


def encode_port(port: Port) -> Json:
    key = [] if port.key is None else [encode_dtype(port.key)]
    return [port.name, encode_dtype(port.dtype), port.shape, port.containers, encode_dtype(port.encoding), *key]


def decode_port(encoded: Json) -> Port:
    name, dtype, shape, containers, *dtypes = encoded
    if shape is not None:
        shape = tuple(size if size is None or isinstance(size, str) else int(size) for size in shape)
    return Port(str(name), decode_dtype(dtype), shape, tuple(map(str, containers)), *map(decode_dtype, dtypes))
