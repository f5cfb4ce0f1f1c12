"""Nested tensors, as far as `nn.TransformerEncoder` uses them to skip padding."""

from __future__ import annotations

from typing import NamedTuple

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, INT64
from fuseline.ops.aten import dtypes
from fuseline.ops.script.define import aten, first_is, script
from fuseline.trace import Tensor
from fuseline.trace.views import Number, TorchTensor, wrap

_LAYER_OPTIONS = 17  # The arguments of a fused layer between its input and its mask.
_KEY_PADDING = 1  # The `mask_type` of a mask that is (batch, keys).


class Sequences(NamedTuple):
    """A padded (batch, time, features) tensor, and which of its (batch, time) places are real.

    It is a tuple, so it crosses between partitions whole, and an operator that wants a plain tensor refuses it.
    """

    padded: Item
    present: Item


_NESTED = first_is(Sequences)


def _leading(x: Tensor, mask: Tensor) -> Tensor:
    """As many places in each row as `mask` has, from the left."""
    if x.rank != 3 or mask.rank != 2 or mask.dtype != BOOL:
        raise OperandError(f"a {mask.dtype} mask of shape {mask.shape} cannot mark the sequences of shape {x.shape}")
    lengths = t.reduce(t.cast(t.assume_shape(mask, x.shape[:2]), INT64), "add", [1])
    return t.iota(x.shape[1]) < lengths[:, None]


@script("_nested_tensor_from_mask_left_aligned", computes=True)
def is_left_aligned(x: Tensor, mask: Tensor) -> Number:
    misplaced = t.reduce(t.cast(_leading(x, mask) ^ mask, INT64), "add", [0, 1])
    return Number(t.equal(misplaced, 0).value)


@script("_nested_tensor_from_mask", computes=True)
def from_mask(x: Tensor, mask: Tensor, mask_check: bool = True) -> Sequences:
    present = _leading(x, mask)
    if mask_check:
        t.require_all(~(present ^ mask), "the padding mask must be left-aligned, without gaps")
    return Sequences(wrap(t.where(present[:, :, None], x, 0)), wrap(present))


@script("_transformer_encoder_layer_fwd", _NESTED, computes=True)
def encoder_layer(x: Sequences, *options: Item) -> Sequences:
    y = aten("_transformer_encoder_layer_fwd", x.padded, *options[:_LAYER_OPTIONS], ~x.present, _KEY_PADDING)
    return Sequences(y, x.present)


@script("to_padded_tensor", _NESTED, computes=True)
def to_padded(x: Sequences, padding: Item, output_size: Item = None) -> TorchTensor:
    y = t.where(x.present[:, :, None], x.padded, dtypes.convert(padding, x.padded.dtype))
    if output_size is not None:
        return wrap(t.assume_shape(y, output_size))
    longest = t.reduce(t.reduce(t.cast(x.present, INT64), "add", [1]), "max", [0])
    return wrap(t.narrow(y, 1, 0, t.bind_size(longest, "longest")))


script("prim::is_nested")(lambda x: isinstance(x, Sequences))
script("prim::dtype", _NESTED)(lambda x: dtypes.to_scalar_type(x.padded.dtype))
script("dim", _NESTED)(lambda x: len(x.padded.shape))
