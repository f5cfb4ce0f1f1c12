"""Dynamically quantised recurrent layers. The input has one scale for all steps, and the state a new one at each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ir.quantized import PackedCell
from fuseline.ops.aten.recurrent import layer_overloads
from fuseline.ops.composites.recurrent import split_gates
from fuseline.ops.quantized.define import quantized
from fuseline.ops.quantized.layers import dynamic_linear
from fuseline.ops.script.define import script
from fuseline.trace import Tensor, views
from fuseline.trace.views import map_tensors

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]  # From both products and the states, the next states.


def _lstm(projected: Tensor, fed: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    admit, forget, candidate, emit = split_gates(fed + projected, 4)
    memory = t.sigmoid(forget) * states[1] + t.sigmoid(admit) * t.tanh(candidate)
    return [t.sigmoid(emit) * t.tanh(memory), memory]


def _gru(projected: Tensor, fed: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    (reset, update, candidate), back = split_gates(projected, 3), split_gates(fed, 3)
    candidate = t.tanh(candidate + t.sigmoid(reset + back[0]) * back[2])
    return [candidate + t.sigmoid(update + back[1]) * (states[0] - candidate)]


def _layer(cell: Cell, x: Tensor, *operands: Item, reverse: bool) -> tuple[Tensor, ...]:
    *initial, weights, _, _, _, lengths = operands
    steps, batch, _ = x.shape
    projected = dynamic_linear(x, weights.input, weights.reduce_range)

    def step(iteration: Tensor, old: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        time = steps - 1 - iteration if reverse else iteration

        def if_live(value: Tensor, otherwise: t.Operand) -> Tensor:
            return value if lengths is None else t.where((time < lengths)[:, None], value, otherwise)

        fed = dynamic_linear(if_live(old[0], 0), weights.hidden, weights.reduce_range)  # Only live rows set the scale.
        new = cell(t.gather(projected, [time]), fed, old)
        new = [t.assume_shape(after, before.shape) for after, before in zip(new, old, strict=True)]
        return None, list(map(if_live, new, old)), [if_live(new[0], 0)]

    last, (outputs,) = t.loop(steps, None, [t.assume_shape(state, [batch, state.shape[-1]]) for state in initial], step)
    return t.flip(outputs, 0) if reverse else outputs, *last


def _layers(cell: Cell, *args: Item, dtype: int | None = None, use_dynamic: bool = True) -> Item:
    padded, packed = layer_overloads(partial(_layer, cell))
    place, run = (2, padded) if isinstance(args[3], bool) else (3, packed)
    if any(type(weights) is not PackedCell for weights in args[place]):
        raise UnsupportedError("its weights are in an outdated form. Quantise the model again with a recent PyTorch")
    weights = [part for whole in args[place] for part in (whole, None, None, None)]  # A float layer has four tensors.
    return map_tensors(run(*args[:place], weights, True, *args[place + 2 :]), views.as_torch)


script("quantized_lstm quantized::aten::quantized_lstm", computes=True)(partial(_layers, _lstm))
script("quantized_gru quantized::aten::quantized_gru", computes=True)(partial(_layers, _gru))

_product = partial(dynamic_linear, reduce_range=True)  # A single cell always reduces the range.


@quantized("quantized_lstm_cell_dynamic")
def lstm_cell(x: Tensor, hx: list[Tensor], w_ih: Item, w_hh: Item, *biases: Item) -> tuple[Tensor, ...]:
    return tuple(map(views.wrap, _lstm(_product(x, w_ih), _product(hx[0], w_hh), hx)))


@quantized("quantized_gru_cell_dynamic")
def gru_cell(x: Tensor, hx: Tensor, w_ih: Item, w_hh: Item, *biases: Item) -> Tensor:
    return views.wrap(_gru(_product(x, w_ih), _product(hx, w_hh), [hx])[0])
