"""Making quantised tensors, asking about them, and the operators that move their integers or only hold them."""

from __future__ import annotations

from functools import partial

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ir.quantized import QuantizedTensor
from fuseline.ir.types import FLOAT32, INT8, UINT8
from fuseline.ops.quantized.define import checked, from_floats, parameters, quantized, to_floats, to_steps
from fuseline.ops.script.define import aten, find, script
from fuseline.trace import Tensor, views
from fuseline.trace.views import Number, TorchTensor, map_tensors

_DTYPES = {12: INT8, 13: UINT8}  # By the numbers of torch.qint8 and torch.quint8.
_QUERIES = "aten::size aten::dim aten::numel aten::len aten::stride aten::is_contiguous prim::shape prim::device"
_MOVES = (
    "view reshape flatten unflatten squeeze unsqueeze permute transpose t contiguous clone detach expand repeat select "
    "slice narrow chunk split split_with_sizes unbind index_select flip channel_shuffle pixel_shuffle pixel_unshuffle "
    "movedim moveaxis swapaxes swapdims index "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d "
    "max_pool1d max_pool2d max_pool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)


@script("quantize_per_tensor", computes=True)
def quantize_per_tensor(x: TorchTensor, scale: Item, zero_point: Item, dtype: int) -> Item:
    if dtype not in _DTYPES or isinstance(x, list):
        raise UnsupportedError("only a single tensor can be quantised, and only to quint8 or qint8")
    if x.dtype != FLOAT32:
        raise OperandError(f"only float32 can be quantised, not {x.dtype}")
    scale, zero_point = (aten("item", n) if isinstance(n, TorchTensor) else n for n in (scale, zero_point))
    values = to_steps(x.content, *parameters(scale, zero_point, _DTYPES[dtype]))
    return QuantizedTensor(views.wrap(values), scale, zero_point, None)


@script("dequantize", computes=True)
@quantized("aten::dequantize")
def dequantize(x: Item) -> Item:
    if isinstance(x, list):
        return list(map(dequantize, x))
    return aten("to", x, 6) if isinstance(x, TorchTensor) else views.wrap(to_floats(x))


def _query(kind: str, x: Item, *args: Item) -> Item:
    overload = find(kind, [x.int_repr, *args])
    return overload.function(x.int_repr, *args) if overload else aten(kind.partition("::")[2], x.int_repr, *args)


def _move(name: str, x: Item, *args: Item, **kwargs: Item) -> Item:
    return map_tensors(aten(name, checked(x).int_repr, *args, **kwargs), lambda values: x._replace(int_repr=values))


def _shaped_as(name: str, x: Item, other: Item) -> Item:
    """Either operand may be the quantised one."""
    like = other.int_repr if type(other) is QuantizedTensor else other
    return _move(name, x, like) if type(x) is QuantizedTensor else aten(name, x, like)


def _select(name: str, x: Item, *args: Item, **kwargs: Item) -> Item:
    """A scale is positive, so the integers are in the order of the values. Any second result holds indices."""
    if any(isinstance(other, (Tensor, QuantizedTensor)) for other in args):
        raise UnsupportedError("it cannot compare a quantised tensor with another tensor. Leave this layer in float")
    found = aten(name, checked(x).int_repr, *args, **kwargs)
    return x._replace(int_repr=found) if isinstance(found, Tensor) else (x._replace(int_repr=found[0]), found[1])


for _kind in _QUERIES.split():
    quantized(_kind, computes=False)(partial(_query, _kind))
for _name in _MOVES.split():
    quantized(f"aten::{_name}")(partial(_move, _name))
for _name in "view_as", "reshape_as", "expand_as":
    quantized(f"aten::{_name}")(partial(_shaped_as, _name))
for _name in "max", "min", "topk":
    quantized(f"aten::{_name}")(partial(_select, _name))
quantized("max_pool2d")(partial(_move, "max_pool2d"))
quantized("aten::int_repr")(lambda x: aten("clone", x.int_repr))
quantized("aten::q_scale", computes=False)(lambda x: checked(x).scale)
quantized("aten::q_zero_point", computes=False)(lambda x: checked(x).zero_point)
quantized("prim::is_quantized", computes=False)(lambda x: True)
quantized("prim::is_nested", computes=False)(lambda x: False)
quantized("prim::dtype", computes=False)(lambda x: {INT8: 12, UINT8: 13}.get(x.int_repr.dtype, 14))


@quantized("aten::dropout aten::dropout_ aten::feature_dropout aten::feature_dropout_", computes=False)
def dropout(x: Item, p: float, train: bool) -> Item:
    if train and p:
        raise UnsupportedError("a quantised tensor cannot be dropped out. Call .eval() before saving the model")
    return x


@quantized("aten::pad")
def pad(x: Item, amounts: Item, mode: str = "constant", value: float | Number | None = None) -> Item:
    if mode != "constant":
        return _move("pad", x, amounts, mode)
    return from_floats(
        aten("pad", to_floats(checked(x)), amounts, mode, value), x.scale, x.zero_point, x.int_repr.dtype
    )


quantized("aten::constant_pad_nd")(lambda x, amounts, value=0: pad(x, amounts, "constant", value))


def _join(name: str, relu: bool, parts: Item, dim: int = 0, scale: Item = None, zero_point: Item = None) -> Item:
    first, y = checked(parts[0]), Tensor(aten(name, list(map(to_floats, parts)), dim).value)
    scale, zero_point = first.scale if scale is None else scale, first.zero_point if zero_point is None else zero_point
    return from_floats(t.maximum(y, 0) if relu else y, scale, zero_point, first.int_repr.dtype)


quantized("cat aten::cat aten::concat")(partial(_join, "cat", False))
quantized("cat_relu")(partial(_join, "cat", True))
quantized("aten::stack")(partial(_join, "stack", False))
