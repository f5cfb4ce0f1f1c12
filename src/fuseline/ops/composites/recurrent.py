"""One direction of one recurrent layer.

`x` is (time, batch, features) and a state is (batch, hidden). Weights are (gates * hidden, features or hidden) and
biases (gates * hidden,), with the gates in cuDNN's and PyTorch's order. `lengths` is int64 (batch,): past its length
a sequence's outputs are zeros and its state stays. Each function gives the outputs, then the last states.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ops.composites.quantization import dequantize, quantize_dynamically
from fuseline.structs import frozen
from fuseline.trace import Tensor, composite

Activation: TypeAlias = Callable[[Tensor], Tensor]
Linear: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Cell: TypeAlias = Callable[[Tensor, list[Tensor]], list[Tensor]]


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ t.swap_axes(weight, 0, 1)


def quantized_linear(x: Tensor, weight: Tensor) -> Tensor:
    """For a dequantised `weight`. `x` is quantised over its own range, so that the product is one of bytes."""
    return _linear(dequantize(*quantize_dynamically(x)), weight)


@frozen
class LstmVariant:
    """The activations of the gates, candidate and output; peepholes for the input, forget and output gates; whether
    the forget gate is one minus the input gate; a matrix that projects each output; and how weights are applied."""

    activations: tuple[Activation, Activation, Activation] = (t.sigmoid, t.tanh, t.tanh)
    peepholes: Tensor | None = None
    coupled: bool = False
    projection: Tensor | None = None
    linear: Linear = _linear


def split_gates(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    size = x.shape[axis] // count
    t.require(dims.equal(size * count, x.shape[axis]), f"{{}} rows of weights are not {count} gates", x.shape[axis])
    return [t.narrow(x, axis, place * size, size) for place in range(count)]


def reorder_gates(x: Tensor, order: Sequence[int]) -> Tensor:
    """Weights or biases with their gates taken in this order."""
    gates = split_gates(x, len(order), 0)
    return t.concat([gates[place] for place in order], 0)


def _run(
    cell: Cell,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    linear: Linear = _linear,
) -> tuple[Tensor, ...]:
    if x.rank != 3:
        raise OperandError(f"a recurrent layer takes (time, batch, features), not shape {x.shape}")
    steps, batch = x.shape[:2]
    states = [t.assume_shape(state, [batch, state.shape[-1]]) for state in states]
    projected = linear(x, weight) + bias  # For every step at once.
    if lengths is not None:
        lengths = t.assume_shape(lengths, [batch])
        t.require_all((lengths >= 0) & (lengths <= steps), "a sequence's length is out of range")

    def step(iteration: Tensor, old: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        time = steps - 1 - iteration if reverse else iteration
        new = cell(t.gather(projected, [time]), old)
        new = [t.assume_shape(after, before.shape) for after, before in zip(new, old, strict=True)]
        if lengths is None:
            return None, new, new[:1]
        live = (time < lengths)[:, None]
        return None, [t.where(live, *pair) for pair in zip(new, old, strict=True)], [t.where(live, new[0], 0)]

    last, (outputs,) = t.loop(steps, None, states, step)
    return t.flip(outputs, 0) if reverse else outputs, *last


def general_rnn(
    x: Tensor,
    hidden: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    recurrent_bias: Tensor,
    lengths: Tensor | None = None,
    *,
    reverse: bool,
    activation: Activation,
) -> tuple[Tensor, ...]:
    def cell(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [activation(_linear(states[0], recurrence) + projected)]

    return _run(cell, x, weight, bias + recurrent_bias, [hidden], lengths, reverse)


def general_gru(
    x: Tensor,
    hidden: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    recurrent_bias: Tensor,
    lengths: Tensor | None = None,
    *,
    reverse: bool,
    linear_before_reset: bool,
    activations: Sequence[Activation] = (t.sigmoid, t.tanh),
) -> tuple[Tensor, ...]:
    gate, squash = activations
    size = recurrence.shape[1]

    def cell(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (state,), (reset, update, candidate) = states, split_gates(projected, 3)
        if linear_before_reset:
            fed = split_gates(_linear(state, recurrence) + recurrent_bias, 3)
            candidate = candidate + gate(reset + fed[0]) * fed[2]
        else:
            fed = split_gates(_linear(state, recurrence[: 2 * size]), 2)
            candidate = candidate + _linear(gate(reset + fed[0]) * state, recurrence[2 * size :])
        candidate = squash(candidate)
        return [candidate + gate(update + fed[1]) * (state - candidate)]

    return _run(cell, x, weight, bias if linear_before_reset else bias + recurrent_bias, [hidden], lengths, reverse)


def general_lstm(
    x: Tensor,
    hidden: Tensor,
    memory: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    recurrent_bias: Tensor,
    lengths: Tensor | None = None,
    *,
    reverse: bool,
    variant: LstmVariant,
) -> tuple[Tensor, ...]:
    gate, squash_candidate, squash_output = variant.activations
    peepholes = None if variant.peepholes is None else split_gates(variant.peepholes, 3)

    def cell(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, memory = states
        admit, forget, candidate, emit = split_gates(variant.linear(hidden, recurrence) + projected, 4)
        if peepholes:
            admit, forget = admit + peepholes[0] * memory, forget + peepholes[1] * memory
        admit = gate(admit)
        memory = (1 - admit if variant.coupled else gate(forget)) * memory + admit * squash_candidate(candidate)
        hidden = gate(emit + peepholes[2] * memory if peepholes else emit) * squash_output(memory)
        return [hidden if variant.projection is None else _linear(hidden, variant.projection), memory]

    return _run(cell, x, weight, bias + recurrent_bias, [hidden, memory], lengths, reverse, variant.linear)


@composite
def rnn(*operands: Tensor, reverse: bool, activation: str) -> tuple[Tensor, ...]:
    """The operands of `general_rnn`. `activation` is "tanh" or "relu"."""
    function = t.tanh if activation == "tanh" else lambda x: t.maximum(x, 0)
    return general_rnn(*operands, reverse=reverse, activation=function)


@composite
def gru(*operands: Tensor, reverse: bool, linear_before_reset: bool) -> tuple[Tensor, ...]:
    """The operands of `general_gru`. The gates are reset, update and candidate. PyTorch's is linear before reset."""
    return general_gru(*operands, reverse=reverse, linear_before_reset=linear_before_reset)


@composite
def lstm(*operands: Tensor, reverse: bool) -> tuple[Tensor, ...]:
    """The operands of `general_lstm`. The gates are input, forget, candidate and output."""
    return general_lstm(*operands, reverse=reverse, variant=LstmVariant())
