"""A lowered graph's text, run as a model."""

import numpy as np
import pytest
from support import native
from support.onnx_models import floats

import fuseline
from fuseline import trace as t
from fuseline.ops.composites.normalization import softmax


def test_a_lowered_graph_runs_from_its_text():
    def function(x):
        rows = t.strided_slice(t.maximum(x, 0), {1: (2, -1, 2)})
        joined = t.concat([t.reshape(t.swap_axes(rows, 0, 1), [-1]), t.cast(t.iota(x.shape[0]), x.dtype)], 0)
        return [softmax(joined + t.reduce(x @ t.constant(floats(3, 2)), "add"), axis=0)]

    graph = native.trace(function, [floats(4, 3)], [("n", None)])
    model = fuseline.load(str(graph).encode(), strict=True)
    for x in floats(5, 3), floats(1, 3):
        native.assert_close(model(x), native.interpret(graph, [x])[0])
    assert model.stats.compilations == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("slice[starts=[1], steps=[1], shape=[n]](%x)", "do not fit"),
        ("slice[starts=[0], steps=[-1], shape=[2]](%x)", "do not fit"),
        ("update[starts=[1], steps=[1]](%x, %x)", "do not fit"),
        ("reshape[shape=[7]](%x)", "do not fit"),
        ("window[axes=[0], counts=[3], sizes=[3], strides=[1], dilations=[1]](%x)", "do not fit"),
        ("broadcast[shape=[-1, n]](%x)", "cannot hold -1"),
        ('reduce[combine="add", axes=[1]](%x)', "axes"),
        ("iota[size=m]()", "'m' is not the size"),
        ("constant[value=<Tensor>]()", "elements"),
        ("add(%x)", "takes 2 operands"),
    ],
)
def test_a_primitive_that_tracing_would_not_make_is_refused(call, cause):
    text = f"graph(%x : Float(n)):\n  %y : Tensor = fsl::{call}\n  return (%y)\n"
    with pytest.raises(fuseline.FuselineError, match=cause):
        fuseline.load(text.encode())(np.ones(4, "f"))
