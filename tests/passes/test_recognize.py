import io
import math

import numpy as np
import pytest
from support.rewriting import count_kinds, normal, rewritten

from fuseline import formats
from fuseline import trace as t
from fuseline.lower.lowering import lower
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.normalization import softmax
from fuseline.passes.recognize import recognize_composites
from fuseline.passes.simplify import simplify

GAIN = math.sqrt(2 / math.pi)
LOWEST = float(np.finfo(np.float32).min)


def recognized(function, *arrays, symbols=None):
    return rewritten([simplify, recognize_composites], function, *arrays, symbols=symbols, tolerance=1e-5)


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


@cases(
    {
        "divided": lambda x: x * (t.erf(x / math.sqrt(2)) + 1) * 0.5,
        "halved first": lambda x: (0.5 * x) * (1 + t.erf(x * 0.70711)),
        "distributed": lambda x: x / 2 + x / 2 * t.erf(x * math.sqrt(0.5)),
        "as a distribution": lambda x: x * (t.erf(x / math.sqrt(2)) * 0.5 + 0.5),
        "tanh with a power": lambda x: 0.5 * x * (1 + t.tanh(GAIN * (x + 0.044715 * t.power(x, 3)))),
        "tanh, factored": lambda x: 0.5 * x * (1 + t.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    }
)
def test_gelu(function):
    assert count_kinds(recognized(lambda x: function(x * 2 + 1), normal(40))) == {"mul": 1, "add": 1, "gelu": 1}


@cases(
    {
        "another width": lambda x: x * (t.erf(x / 1.42) + 1) * 0.5,
        "another factor": lambda x: -x * (t.erf(x / math.sqrt(2)) + 1) * 0.5,
        "no cube": lambda x: 0.5 * x * (1 + t.tanh(GAIN * x)),
        "a quotient": lambda x: 0.5 * x / (2 + t.erf(x / math.sqrt(2))),
    }
)
def test_not_gelu(function):
    assert not count_kinds(recognized(function, normal(40)))["gelu"]


def mean(x, axes=(-1,)):
    return t.mean(x, axes, keepdims=True)


def normalized(x, axes=(-1,), variance_axes=None):
    return (x - mean(x, axes)) / t.sqrt(mean(t.power(x - mean(x, axes), 2), variance_axes or axes) + 1e-2)


@cases(
    {
        "plain": normalized,
        "affine": lambda x: t.constant(normal(4)) * normalized(x) + t.constant(normal(4, seed=1)),
        "two axes": lambda x: normalized(x, (1, 2)) * t.constant(normal(4, 4)),
        "reciprocal root": lambda x: (d := x - mean(x)) * t.power(mean(d * d) + 1e-2, -0.5),
        "squeezed": lambda x: (d := x - t.mean(x, [-1])[..., None]) / t.sqrt(1e-2 + t.mean(d * d, [-1])[..., None]),
    }
)
def test_layer_norm(function):
    assert count_kinds(recognized(function, normal(3, 4, 4), symbols={3: "n"})) == {"layer_norm": 1}


@cases(
    {
        "a middle axis": lambda x: normalized(x, (1,)),
        "different axes": lambda x: normalized(x, (2,), (1,)),
        "unbiased": lambda x: (d := x - mean(x)) / t.sqrt(t.reduce(d * d, "add", [-1], keepdims=True) / 3 + 1e-2),
        "uncentred variance": lambda x: (x - mean(x)) / t.sqrt(mean(x * x) + 1e-2),
        "another's mean": lambda x: (d := x - mean(-x)) / t.sqrt(mean(d * d) + 1e-2),
    }
)
def test_not_layer_norm(function):
    assert not count_kinds(recognized(function, normal(3, 4, 4)))["layer_norm"]


def test_a_scale_for_each_row_stays_outside_layer_norm():
    graph = recognized(lambda x: normalized(x) * t.constant(normal(4, 1)), normal(3, 4, 4))
    assert count_kinds(graph) == {"layer_norm": 1, "mul": 1}


Q, K, V = (normal(2, 3, 5, 4, seed=seed) for seed in range(3))
KEEP = np.tri(5, k=-1, dtype=bool)  # The first row is all masked.


def flipped(key):
    return t.swap_axes(key, -1, -2)


def flipped_in_three_axes(key):
    return t.reshape(flipped(t.reshape(key, [6, *key.shape[2:]])), [2, 3, 4, key.shape[2]])


def attend(scores, v):
    return softmax(scores, axis=3) @ v


@cases(
    {
        "no scale": lambda q, k, keep: q @ flipped(k),
        "divided scores": lambda q, k, keep: q @ flipped(k) / 2,
        "scaled query": lambda q, k, keep: (0.5 * q) @ flipped(k),
        "scaled before the transpose": lambda q, k, keep: q @ flipped(k / 3),
        "both scaled": lambda q, k, keep: (q * 0.7) @ (flipped_in_three_axes(k) * 0.7),
        "added mask": lambda q, k, keep: t.where(keep, 0.0, -1e4) + q @ flipped(k) * 0.5,
        "scaled mask": lambda q, k, keep: (q @ flipped(k) + t.cast(keep, q.dtype)) / 2 + 1,
        "selected": lambda q, k, keep: t.where(keep, q @ flipped(k) / 2, LOWEST),
        "filled": lambda q, k, keep: t.where(keep, -math.inf, q @ flipped(k)) / 2,
        "filled with -1e9": lambda q, k, keep: t.where(~keep, -1e9, q @ flipped(k) * 40),
    }
)
def test_attention(function):
    graph = recognized(lambda q, k, v, keep: attend(function(q, k, keep), v), Q, K, V, KEEP, symbols={5: "n"})
    node = graph.outputs[0].node
    assert node.kind == "fsl::attention" and node.inputs[1] is graph.inputs[1]
    assert not count_kinds(graph).keys() & {"matmul", "softmax", "transpose", "reshape"}


@cases(
    {
        "another axis": lambda q, k, v, keep: softmax(q @ flipped(k), axis=2) @ v,
        "weights are a result": lambda q, k, v, keep: (w := softmax(q @ flipped(k), axis=3), w @ v),
        "scores are a result": lambda q, k, v, keep: (s := q @ flipped(k), attend(s, v)),
        "a mild fill": lambda q, k, v, keep: attend(t.where(keep, q @ flipped(k), -5), v),
        "a reciprocal": lambda q, k, v, keep: attend(2 / (q @ flipped(k)), v),
        "NaN becomes 1": lambda q, k, v, keep: t.where(t.is_nan(w := softmax(q @ flipped(k), axis=3)), 1, w) @ v,
    }
)
def test_not_attention(function):
    assert not any(node.kind == "fsl::attention" for node in recognized(function, Q, K, V, KEEP).nodes)


def attend_safely(q, k, v, keep):
    weights = softmax(q @ flipped(k) + t.where(keep, 0.0, -math.inf), axis=3)
    return t.where(t.is_nan(weights), 0, weights) @ v


def with_nan(x):
    x = x.copy()
    x[0, 1, 2, 3] = np.nan
    return x


@pytest.mark.parametrize("x", [Q, with_nan(Q)], ids=["finite", "nan"])
def test_zeroed_nans_mean_masked_rows_in_self_attention(x):
    def function(x, keep):
        return attend_safely(*(1 + x @ t.constant(normal(4, 4, seed=seed)) for seed in range(3)), keep)

    assert recognized(function, x, KEEP).outputs[0].node.attrs["zero_masked_rows"]


@pytest.mark.parametrize("spoiled", range(3))
def test_zeroed_nans_are_kept_where_an_operand_could_cause_them(spoiled):
    arrays = [with_nan(x) if place == spoiled else x for place, x in enumerate((Q, K, V))]
    assert count_kinds(recognized(attend_safely, *arrays, KEEP))["attention"] == 1


@pytest.mark.parametrize(("bias", "operands"), [(np.zeros((5, 5), "f"), 3), (np.eye(5, dtype="f"), 4)])
def test_a_bias_of_zeros_is_dropped(bias, operands):
    graph = recognized(lambda *qkv: attention(*qkv, t.constant(bias), scale=1.0, zero_masked_rows=False), Q, K, V)
    assert len(graph.outputs[0].node.inputs) == operands


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), pytest.param(True, 18, marks=pytest.mark.slow)])
def test_an_encoder_layer_as_torch_exports_it(dynamo, opset):
    import torch

    class Layer(torch.nn.TransformerEncoderLayer):
        def forward(self, x, mask):
            return super().forward(x, mask)

    layer = Layer(8, 2, 16, activation="gelu", batch_first=True).eval()
    arrays, file = (normal(3, 5, 8), np.triu(np.ones((5, 5), bool), 1)), io.BytesIO()
    program = torch.onnx.export(
        layer, tuple(map(torch.tensor, arrays)), None if dynamo else file, dynamo=dynamo, opset_version=opset
    )
    source = formats.read(program.model_proto.SerializeToString() if dynamo else file.getvalue())
    kinds = count_kinds(recognized(lambda *inputs: lower(source.graph, inputs), *arrays))
    assert (kinds["attention"], kinds["gelu"], kinds["layer_norm"]) == (1, 1, 2)
