"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import INT64
from fuseline.ops.composites import arithmetic, recurrent
from fuseline.ops.composites.recurrent import Activation
from fuseline.ops.onnx import elementwise
from fuseline.ops.onnx.define import onnx, pick
from fuseline.trace import Tensor


def _affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return t.tanh(x * beta) * alpha


# Each activation, with the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "sigmoid": (t.sigmoid, ()),
    "tanh": (t.tanh, ()),
    "relu": (lambda x: t.maximum(x, 0), ()),
    "softsign": (arithmetic.softsign, ()),
    "softplus": (arithmetic.softplus, ()),
    "elu": (elementwise.elu, ("alpha",)),
    "leakyrelu": (elementwise.leaky_relu, ("alpha",)),
    "thresholdedrelu": (elementwise.thresholded_relu, ("alpha",)),
    "hardsigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}
LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Layer:
    """What the three operators share: their layout, directions, biases, first states and activations."""

    def __init__(
        self,
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        biases: Tensor | None,
        lengths: Tensor | None,
        usual: Sequence[str],
        *,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        self.x, self.batch_first = t.swap_axes(x, 0, 1) if layout else x, bool(layout)
        self.weights, self.recurrence, self.clip = weights, recurrence, clip
        self.lengths = None if lengths is None else t.cast(lengths, INT64)
        self.directions = pick("direction", direction, _DIRECTIONS)
        count, self.width = len(self.directions), recurrence.shape[1]
        self.biases = t.full([count, 2 * self.width], 0, x.dtype) if biases is None else biases
        self.names = [name.lower() for name in activations] or list(usual) * count
        if len(self.names) < len(usual) * count:
            raise OperandError(f"there are {len(self.names)} activations, but {len(usual) * count} are needed")
        self.is_usual = clip is None and self.names[: len(usual) * count] == list(usual) * count
        parameters = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
        functions = [self._activation(name, parameters) for name in self.names]
        self.activations = [functions[place * len(usual) :][: len(usual)] for place in range(count)]

    @staticmethod
    def _activation(name: str, parameters: dict[str, list[float]]) -> Activation:
        function, takes = pick("an activation", name, _ACTIVATIONS)
        given = {key: parameters[key].pop(0) for key in takes if parameters[key]}
        return lambda x: function(x, **given)

    def clipped(self, activation: Activation) -> Activation:
        clip = self.clip
        return activation if clip is None else lambda x: activation(t.clamp(x, -clip, clip))

    def state(self, given: Tensor | None, place: int) -> Tensor:
        if given is None:
            return t.full([self.x.shape[1], self.recurrence.shape[2]], 0, self.x.dtype)
        return given[:, place] if self.batch_first else given[place]

    def parameters(self, place: int, order: Sequence[int]) -> list[Tensor]:
        """One direction's weights and biases, with their gates put in this order."""
        parts = self.weights[place], self.recurrence[place], self.biases[place, : self.width]
        return [recurrent.reorder_gates(part, order) for part in (*parts, self.biases[place, self.width :])]

    def join(self, results: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
        sequences, *states = zip(*results, strict=True)
        if self.lengths is not None:  # onnxruntime gives zeros for the last states of an empty sequence.
            states = [tuple(t.where(self.lengths[:, None] > 0, x, 0) for x in state) for state in states]
        y = t.stack(sequences, 1)
        if self.batch_first:
            return t.move_axis(y, 2, 0), *(t.stack(state, 1) for state in states)
        return y, *(t.stack(state) for state in states)


@onnx("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    layer, results = Layer(x, weights, recurrence, biases, lengths, ["tanh"], **attrs), []
    for place, reverse in enumerate(layer.directions):
        operands: list[Any] = [layer.x, layer.state(hidden, place), *layer.parameters(place, [0]), layer.lengths]
        if layer.clip is None and layer.names[place] in ("tanh", "relu"):
            results.append(recurrent.rnn(*operands, reverse=reverse, activation=layer.names[place]))
        else:
            activation = layer.clipped(layer.activations[place][0])
            results.append(recurrent.general_rnn(*operands, reverse=reverse, activation=activation))
    return layer.join(results)


@onnx("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    layer, results = Layer(x, weights, recurrence, biases, lengths, ["sigmoid", "tanh"], **attrs), []
    for place, reverse in enumerate(layer.directions):
        operands: list[Any] = [layer.x, layer.state(hidden, place), *layer.parameters(place, [1, 0, 2]), layer.lengths]
        options: dict[str, Any] = {"reverse": reverse, "linear_before_reset": bool(linear_before_reset)}
        if layer.is_usual:
            results.append(recurrent.gru(*operands, **options))
        else:
            activations = list(map(layer.clipped, layer.activations[place]))
            results.append(recurrent.general_gru(*operands, **options, activations=activations))
    return layer.join(results)


@onnx("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(x, weights, recurrence, biases, lengths, LSTM_ACTIVATIONS, **attrs)
    return run_lstm(layer, hidden, cell, peepholes, input_forget)


def run_lstm(
    layer: Layer,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    input_forget: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`options` are further fields of `LstmVariant`."""
    results = []
    for place, reverse in enumerate(layer.directions):
        states = layer.state(hidden, place), layer.state(cell, place)
        operands: list[Any] = [layer.x, *states, *layer.parameters(place, [0, 2, 3, 1]), layer.lengths]
        if layer.is_usual and peepholes is None and not input_forget and not options:
            results.append(recurrent.lstm(*operands, reverse=reverse))
            continue
        gate, candidate, output = layer.activations[place]
        variant = recurrent.LstmVariant(
            (layer.clipped(gate), layer.clipped(candidate), output),
            None if peepholes is None else recurrent.reorder_gates(peepholes[place], [0, 2, 1]),
            bool(input_forget),
            **options,
        )
        results.append(recurrent.general_lstm(*operands, reverse=reverse, variant=variant))
    return layer.join(results)
