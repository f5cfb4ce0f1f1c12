"""What passes between tensors and the rest: an array's sizes and elements on the host."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, BOOLEAN, FLOAT32, FLOATS, INT, INT32, INT64, DType, ListType
from fuseline.ops.aten import dtypes
from fuseline.ops.script.define import TENSORS, aten, first_is, script
from fuseline.prims.define import Array
from fuseline.trace.numbers import dtype_of, to_tensor
from fuseline.trace.views import TorchTensor, wrap

_ARRAY = first_is(np.ndarray)
_LABELS = string.ascii_uppercase + string.ascii_lowercase
_DEFAULT_DTYPES = {"f": FLOAT32, "c": np.dtype(np.complex64)}


def only_element(x: Array) -> Item:
    if x.size != 1:
        raise OperandError(f"a tensor of shape {x.shape} cannot be converted to a number")
    return x.item()


script("size sym_size", _ARRAY)(lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim])
script("dim", _ARRAY)(np.ndim)
script("numel sym_numel", _ARRAY)(np.size)
script("len", _ARRAY)(len)
script("is_floating_point", _ARRAY)(lambda x: x.dtype in FLOATS)
script("item _local_scalar_dense ScalarImplicit", _ARRAY)(only_element)
script("Int IntImplicit", _ARRAY)(lambda x: int(only_element(x)))
script("Float FloatImplicit", _ARRAY)(lambda x: float(only_element(x)))
script("Bool is_nonzero", _ARRAY)(lambda x: bool(only_element(x)))
script("Complex ComplexImplicit", lambda args: any(isinstance(x, TENSORS) for x in args), host_only=True)(
    lambda *parts: complex(*(only_element(x) if isinstance(x, np.ndarray) else x for x in parts))
)
script("Size")(list)
script("can_cast")(
    lambda source, to: dtypes.category(dtypes.from_scalar_type(source)) <= dtypes.category(dtypes.from_scalar_type(to))
)
script("prim::itemsize")(lambda x: x.dtype.itemsize)
script("prim::nbytes")(lambda x: x.dtype.itemsize * dims.product(x.shape))
script("is_signed")(lambda x: x.dtype.kind not in "ub")
script("prim::shape")(lambda x: list(x.shape))
script("prim::dtype", first_is(*TENSORS))(lambda x: dtypes.to_scalar_type(x.dtype))


@script("broadcast_shapes _infer_size")
def broadcast_shapes(*shapes: Item) -> list[Dim]:
    if all(isinstance(size, int) for shape in shapes for size in shape):  # The host has no trace.
        return list(np.broadcast_shapes(*shapes))
    return list(t.broadcast_shapes(*map(tuple, shapes)))


@script("select", _ARRAY)
def select(x: Array, dim: int, index: int) -> Array:
    """A view computes nothing, so a script that reads a tensor's elements one by one makes no native call."""
    if not -x.ndim <= dim < x.ndim or not -x.shape[dim] <= index < x.shape[dim]:
        raise OperandError(f"index {index} is out of range for axis {dim} of a tensor of shape {x.shape}")
    position: Any = (index, ...) if dim == 0 else (*[slice(None)] * (dim % x.ndim), index, ...)
    view: Array = x[position]
    return view


def _is_host_data(args: Sequence[Item]) -> bool:
    return not t.is_tracing() and isinstance(args[0], (list, int, float, complex))


def _dtype_of_empty(node: Node) -> DType:
    """A list without members has only its declared type to go by."""
    declared = node.inputs[0].type
    while isinstance(declared, ListType):
        declared = declared.element
    return INT64 if declared == INT else BOOL if declared == BOOLEAN else FLOAT32


@script("tensor as_tensor", _is_host_data, takes_node=True)
def from_numbers(node: Node, data: Item, dtype: int | None = None, *_: Item, **__: Item) -> Array:
    """The host's numbers as an array. Native code would have to be compiled for each length of a list."""
    given = np.array(data)
    if dtype is not None:
        wanted = dtypes.from_scalar_type(dtype)
    else:
        wanted = _DEFAULT_DTYPES.get(given.dtype.kind, given.dtype) if given.size else _dtype_of_empty(node)
    return given if wanted == given.dtype else _converted(given, wanted)


@script("tensor as_tensor", lambda args: type(args[0]) is list and not args[0], takes_node=True, computes=True)
def from_no_numbers(node: Node, data: Item, dtype: int | None = None, *_: Item, **__: Item) -> Item:
    return aten("tensor", data, _dtype_of_empty(node) if dtype is None else dtype)


@np.errstate(all="ignore")
def _converted(x: Array, dtype: DType) -> Array:
    """As in PyTorch, a half-precision number is rounded to float32 first."""
    return (x.astype(FLOAT32) if dtype in FLOATS and dtype.itemsize < 4 else x).astype(dtype)


@script("prim::tolist _tensor_to_list")
def to_list(x: Item, *declared: Item) -> Item:
    if isinstance(x, np.ndarray):
        return x.tolist()
    sizes = None if x.dtype in FLOATS or x.rank != 1 or x.dtype == np.bool_ else t.known_dims(x.content)
    if sizes is None:
        raise UnsupportedError("a list of a tensor's elements is not known until run time")
    return list(sizes)


@script("prim::NumToTensor", lambda args: not isinstance(args[0], complex), computes=True)
def number_to_tensor(x: Item) -> TorchTensor:
    return wrap(to_tensor(x, dtype_of(x)))


@script("_list_to_tensor", computes=True)
def list_to_tensor(items: list[Item]) -> Item:
    return aten("tensor", items, INT32)


@script("einsum", first_is(*TENSORS), computes=True)
def einsum_of_sublists(*args: Item) -> Item:
    """Each operand is followed by its axes' numbers, and the result's may come last."""
    terms = ["".join(_LABELS[number] for number in term) for term in args if isinstance(term, list)]
    operands = [x for x in args if not isinstance(x, list)]
    return aten("einsum", "->".join([",".join(terms[: len(operands)]), *terms[len(operands) :]]), operands)
