"""DequantizePacked, against ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import native
from support.onnx_models import assert_same, declare, floats, make_model, node

import fuseline
from fuseline import trace as t
from fuseline.errors import FuselineError
from fuseline.ops.composites.gguf import FORMATS

SHAPE = [5, 512]


def unpacking(name, source="x", result="y", shape=SHAPE, **attrs):
    return node("DequantizePacked", [source], [result], "weight", format=f"gguf:{name}", shape=shape, **attrs)


def reference(model, **arrays):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, arrays)


def random_blocks(name, count):
    return np.random.default_rng(count).integers(0, 256, (count, FORMATS[name].size), "uint8")


def moderate_payload(name):
    """Random blocks, of those whose scales came out neither huge nor NaN."""
    layout, blocks = FORMATS[name], random_blocks(name, 400)
    model = make_model([unpacking(name, shape=[400, layout.elements])], ["x"], ["y"], 29)
    [values] = reference(model, x=blocks.ravel())
    return blocks[np.abs(values).max(1) < 1e4][: np.prod(SHAPE) // layout.elements].ravel()


@pytest.mark.parametrize("name", FORMATS)
def test_any_bytes_decode_exactly(name):
    x = random_blocks(name, np.prod(SHAPE) // FORMATS[name].elements).ravel()
    model = make_model([unpacking(name)], [declare("x", "uint8", ["n"])], ["y"], 29)
    actual = fuseline.load(model.SerializeToString(), strict=True)(x)
    np.testing.assert_array_equal(actual, *reference(model, x=x), strict=True)


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_nl", "tq1_0", "nvfp4"])
def test_a_constant_serves_products_and_gathers(name):
    nodes = [
        unpacking(name, "payload", "w"),
        node("Transpose", ["w"], ["columns"]),
        node("MatMul", ["x", "columns"], ["y"]),
        node("Gather", ["w", "ids"], ["rows"]),
        node("MatMul", ["y", "w"], ["back"]),
    ]
    arrays = {"x": floats(2, 3, 512), "ids": np.int64([[4, -2, 0]])}
    inputs = [declare(key, x.dtype, x.shape) for key, x in arrays.items()]
    model = make_model(nodes, inputs, ["y", "rows", "back"], 29, payload=moderate_payload(name))
    actual = fuseline.load(model.SerializeToString(), strict=True)(*arrays.values())
    assert_same(actual, reference(model, **arrays), 1e-5)


def test_no_unpacked_copy_is_kept():
    payload = moderate_payload("q4_0").reshape(5, -1)

    def function(x, ids):
        weight = t.emit("dequantize_gguf", t.constant(payload), format="q4_0")
        return [x @ t.swap_axes(weight, 0, 1), t.gather(weight, [ids])]

    graph = native.trace(function, [floats(2, 3, 512), np.int64([1, 3])])
    native.optimize(graph)
    sizes = [each.attrs["value"].nbytes for each in graph.walk() if each.kind == "fsl::constant"]
    assert max(sizes) == payload.nbytes
    assert any(
        each.kind == "fsl::block_matmul" for group in graph.nodes if group.subgraph for each in group.subgraph.nodes
    )


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (unpacking("q4_0", shape=[2, 32]), "x has 18 bytes"),
        (unpacking("q4_0", shape=[2, 16]), "multiple of 32"),
        (unpacking("q4_0", shape=[32], output_dtype=6), "output_dtype is int32"),
        (unpacking("iq2_xs", shape=[256]), "'gguf:iq2_xs' is not supported"),
    ],
)
def test_what_cannot_be_decoded_is_named(layer, message):
    model = make_model([layer], [declare("x", "uint8", [18])], ["y"], 29)
    with pytest.raises(FuselineError, match=message) as caught:
        fuseline.load(model.SerializeToString(), strict=True)(np.zeros(18, "uint8"))
    assert "weight" in str(caught.value)
