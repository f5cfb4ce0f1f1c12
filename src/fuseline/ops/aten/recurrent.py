"""Recurrent layers, their cells, and packed sequences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Scalar, Tensors
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.aten.linear import linear
from fuseline.ops.aten.random import dropout as drop
from fuseline.ops.composites import recurrent
from fuseline.ops.composites.recurrent import split_gates
from fuseline.trace import Tensor, strides, views

RunLayer = Callable[..., tuple[Tensor, ...]]


def _lstm(*operands: Tensor | None, reverse: bool, projection: Tensor | None = None) -> tuple[Tensor, ...]:
    given = [x for x in operands if x is not None]
    if projection is None:
        return recurrent.lstm(*given, reverse=reverse)
    return recurrent.general_lstm(*given, reverse=reverse, variant=recurrent.LstmVariant(projection=projection))


def _stack_layers(
    layer: RunLayer,
    x: Tensor,
    states: Sequence[Tensor],
    params: Tensors,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    directions: int,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    count, plain = len(params) // max(num_layers * directions, 1), 4 if has_biases else 2
    if count * num_layers * directions != len(params) or not plain <= count <= plain + (layer is _lstm):
        raise OperandError(f"{len(params)} weights do not fit {num_layers} layers in {directions} directions")
    states = [t.assume_shape(state, [num_layers * directions, *state.shape[1:]]) for state in states]
    finals = []
    for depth in range(num_layers):
        outputs = []
        for place in range(depth * directions, (depth + 1) * directions):
            weights = params[place * count : (place + 1) * count]
            biases = weights[2:4] if has_biases else [t.full(weights[0].shape[:1], 0, x.dtype)] * 2
            options = {"projection": weights[-1]} if count > plain else {}
            initial = [state[place] for state in states]
            y, *last = layer(x, *initial, *weights[:2], *biases, lengths, reverse=bool(place % directions), **options)
            outputs.append(y)
            finals.append(last)
        x = drop(t.concat(outputs, 2), dropout, depth < num_layers - 1)
    return x, *(t.stack(column) for column in zip(*finals, strict=True))


def _occupied(batch_sizes: Tensor) -> Tensor:
    """Whether each sequence of a packed batch is still going at each step, as (time, batch)."""
    return t.iota(t.bind_size(t.maximum(batch_sizes[0], 0), "batch")) < batch_sizes[:, None]


def _unpack(data: Tensor, occupied: Tensor, fill: t.Operand = 0) -> Tensor:
    rows = t.scan(t.cast(t.reshape(occupied, [occupied.size]), INT64), "add", 0) - 1
    padded = t.gather(data, [t.reshape(rows, occupied.shape)])
    return t.where(t.reshape(occupied, [*occupied.shape, *[1] * (data.rank - 1)]), padded, fill)


def _pack(padded: Tensor, occupied: Tensor) -> Tensor:
    return t.gather(t.reshape(padded, [occupied.size, *padded.shape[2:]]), [t.true_positions(occupied)])


def layer_overloads(layer: RunLayer) -> tuple[RunLayer, RunLayer]:
    """A stack of such layers over a padded batch, and over a packed one."""

    def padded(
        x: Tensor,
        hx: Tensor | Tensors,
        params: Tensors,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        x, states = t.swap_axes(x, 0, int(batch_first)), hx if isinstance(hx, list) else [hx]
        y, *last = _stack_layers(layer, x, states, params, has_biases, num_layers, dropout * train, 1 + bidirectional)
        y = t.swap_axes(y, 0, int(batch_first))
        return views.wrap(y, strides.dense(y.shape, (1, 0, 2)) if batch_first else None), *last

    def packed(
        data: Tensor,
        batch_sizes: Tensor,
        hx: Tensor | Tensors,
        params: Tensors,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> tuple[Tensor, ...]:
        states = hx if isinstance(hx, list) else [hx]
        occupied = t.iota(states[0].shape[1]) < batch_sizes[:, None]
        lengths = t.reduce(t.cast(occupied, INT64), "add", [0])
        options = has_biases, num_layers, dropout * train, 1 + bidirectional, lengths
        y, *last = _stack_layers(layer, _unpack(data, occupied), states, params, *options)
        return t.assume_shape(_pack(y, occupied), [data.shape[0], y.shape[2]]), *last

    return padded, packed


def _declare_layer(name: str, layer: RunLayer) -> None:
    padded, packed = layer_overloads(layer)
    aten(name, layout=layouts.own)(padded)
    aten(name)(packed)


_declare_layer("lstm", _lstm)
_declare_layer("gru", functools.partial(recurrent.gru, linear_before_reset=True))
_declare_layer("rnn_tanh", functools.partial(recurrent.rnn, activation="tanh"))
_declare_layer("rnn_relu", functools.partial(recurrent.rnn, activation="relu"))


@aten("_pack_padded_sequence")
def pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = t.swap_axes(x, 0, int(batch_first))
    lengths = t.assume_shape(t.cast(lengths, INT64), [x.shape[1]])
    t.require_all((lengths > 0) & (lengths <= x.shape[0]), "a sequence's length is out of range")
    t.require_all(lengths[:-1] >= lengths[1:], "lengths must be in decreasing order, or enforce_sorted must be False")
    occupied = t.iota(x.shape[0])[:, None] < lengths
    batch_sizes = t.reduce(t.cast(occupied, INT64), "add", [1])
    return _pack(x, occupied), t.narrow(batch_sizes, 0, 0, t.bind_size(lengths[0], "steps"))


@aten("_pad_packed_sequence", layout=layouts.unspecified)
def pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Scalar, total_length: Dim
) -> tuple[Tensor, Tensor]:
    extra = dims.less(0, total_length) * (total_length - batch_sizes.shape[0])
    t.require(dims.at_most(0, extra), "a total length of {} is less than the longest sequence's", total_length)
    occupied = t.pad(_occupied(batch_sizes), [0, 0], [extra, 0])
    padded = _unpack(data, occupied, convert(padding_value, data.dtype))
    return t.swap_axes(padded, 0, int(batch_first)), t.reduce(t.cast(occupied, INT64), "add", [0])


@aten("pad_sequence")
def pad_sequence(
    sequences: Tensors, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if not sequences:
        raise OperandError("there are no sequences to pad")
    longest = functools.reduce(dims.maximum, (x.shape[0] for x in sequences))
    rows = []
    for x in sequences:
        none, missing = [0] * x.rank, [longest - x.shape[0], *[0] * (x.rank - 1)]
        before = none if padding_side == "right" else missing
        rows.append(t.pad(x, before, missing if before is none else none, convert(padding_value, x.dtype)))
    return t.stack(rows, 0 if batch_first else 1)


@aten("lstm_cell")
def lstm_cell(
    x: Tensor, hx: Tensors, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    fed = linear(hx[0], w_hh, b_hh)
    admit, forget, candidate, emit = split_gates(t.assume_shape(linear(x, w_ih, b_ih), fed.shape) + fed, 4)
    memory = t.sigmoid(forget) * t.assume_shape(hx[1], admit.shape) + t.sigmoid(admit) * t.tanh(candidate)
    return t.sigmoid(emit) * t.tanh(memory), memory


@aten("gru_cell", layout=layouts.like_second)
def gru_cell(
    x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    (reset, update, candidate), fed = split_gates(linear(x, w_ih, b_ih), 3), split_gates(linear(hx, w_hh, b_hh), 3)
    candidate = t.tanh(candidate + t.sigmoid(reset + fed[0]) * fed[2])
    return candidate + t.sigmoid(update + fed[1]) * (hx - candidate)


def _declare_cell(name: str, activation: Callable[[Tensor], Tensor]) -> None:
    @aten(name)
    def cell(
        x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Tensor:
        return activation(linear(x, w_ih, b_ih) + linear(hx, w_hh, b_hh))


_declare_cell("rnn_tanh_cell", t.tanh)
_declare_cell("rnn_relu_cell", lambda x: t.maximum(x, 0))
