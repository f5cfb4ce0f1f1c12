"""MatMulNBits and GatherBlockQuantized, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.onnx_models import check_against_onnxruntime, declare, floats, make_model, node

import fuseline
from fuseline.errors import FuselineError


def codes(*shape, below=256):
    return np.random.default_rng(shape).integers(0, below, shape, "uint8")


def single(kind, names, inputs, weights, **attrs):
    layer = node(kind, names, ["y"], "layer", domain="com.microsoft", **attrs)
    model = make_model([layer], inputs, ["y"], 21, **{key: x for key, x in weights.items() if x is not None})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.ir_version = 10
    return model


def product_weights(bits=4, block_size=32, zeros=None, dtype="float32", depth=200, columns=37):
    blocks = -(-depth // block_size)
    points = {"packed": codes(columns, -(-blocks * bits // 8)), "float": (floats(columns, blocks) + 7).astype(dtype)}
    return {
        "b": codes(columns, blocks, block_size * bits // 8),
        "scales": (floats(columns, blocks, seed=1) / 2**bits).astype(dtype),
        "zeros": points.get(zeros),
        "g_idx": None,
        "bias": floats(columns).astype(dtype),
    }


def product(weights, shape=(2, "n", 200), **attrs):
    names = ["x", *("" if x is None else key for key, x in weights.items())]
    x = declare("x", weights["scales"].dtype, shape)
    return single("MatMulNBits", names, [x], weights, **{"K": 200, "N": 37, "block_size": 32} | attrs)


@pytest.mark.parametrize(
    ("bits", "block_size", "zeros", "dtype", "level", "tolerance"),
    [
        (4, 32, None, "float32", 0, 1e-5),
        (4, 16, "packed", "float32", 1, 1e-5),
        (4, 256, "float", "float32", 0, 1e-5),
        (2, 32, None, "float32", 0, 1e-5),
        (2, 64, "packed", "float32", 0, 1e-5),
        (8, 32, None, "float32", 0, 1e-5),
        (8, 128, "packed", "float32", 0, 1e-5),
        (4, 32, "packed", "float16", 0, 2e-3),
        (4, 32, None, "float32", 4, 1e-5),
        (4, 128, "packed", "float32", 4, 1e-5),
        (8, 32, "packed", "float32", 4, 1e-5),
    ],
)
def test_products(bits, block_size, zeros, dtype, level, tolerance):
    model = product(
        product_weights(bits, block_size, zeros, dtype), bits=bits, block_size=block_size, accuracy_level=level
    )
    check_against_onnxruntime(model, *([floats(2, n, 200).astype(dtype)] for n in (5, 1)), tolerance=tolerance)


def test_a_vector_times_flat_scales_and_zero_points():
    weights = product_weights(zeros="packed")
    weights |= {key: weights[key].ravel() for key in ("scales", "zeros")}
    check_against_onnxruntime(product(weights, [200]), [floats(200)])


def test_a_saved_model_whose_every_size_is_a_symbol(tmp_path):
    model, x = product(product_weights(), ["n", "k"], accuracy_level=4), floats(9, 200)
    loaded = check_against_onnxruntime(model, [x], [x[:1]], tolerance=1e-5)
    loaded.save(tmp_path / "model.fsl")
    reloaded = fuseline.load(tmp_path / "model.fsl")
    np.testing.assert_array_equal(reloaded(x), loaded(x))
    assert reloaded.stats.compilations == 0


def test_weights_that_are_inputs():
    weights = product_weights(zeros="packed")
    arrays = {"x": floats(3, 200)} | {key: weights[key] for key in ("b", "scales", "zeros")}
    inputs = [declare(key, x.dtype, x.shape) for key, x in arrays.items()]
    model = single("MatMulNBits", list(arrays), inputs, {}, K=200, N=37, block_size=32)
    check_against_onnxruntime(model, list(arrays.values()))


def test_an_empty_weight_leaves_the_bias():
    weights = product_weights() | {"b": codes(0, 7, 16)}
    y = fuseline.load(product(weights).SerializeToString(), strict=True)(floats(2, 3, 200))
    np.testing.assert_array_equal(y, np.broadcast_to(weights["bias"], (2, 3, 37)), strict=True)


@pytest.mark.parametrize(
    ("weights", "attrs", "message"),
    [
        ({}, {"block_size": 24}, "block_size is 24"),
        ({}, {"block_size": 0}, "block_size is 0"),
        ({}, {"bits": 3}, "bits is 3"),
        ({"b": codes(0)}, {}, "axis 0 of B has size 0"),
        ({}, {"K": 199}, "axis 2 of A has size 200"),
        ({"b": codes(37, 7, 15)}, {}, "axis 2 of B has size 15"),
        ({"scales": floats(7, 37)}, {}, "axis 0 of scales has size 7"),
        ({"zeros": codes(37, 7)}, {}, "axis 1 of zero_points has size 7"),
        ({"bias": floats(1)}, {}, "axis 0 of bias has size 1"),
    ],
)
def test_a_malformed_product_is_named(weights, attrs, message):
    with pytest.raises(FuselineError, match=message) as caught:
        fuseline.load(product(product_weights() | weights, **attrs).SerializeToString())(floats(2, 3, 200))
    assert "layer" in str(caught.value)


def test_group_indices_are_refused():
    model = product(product_weights() | {"g_idx": np.zeros(200, "int32")})
    with pytest.raises(FuselineError, match="g_idx"):
        fuseline.load(model.SerializeToString(), strict=True)(floats(2, 3, 200))


def check_embedding(weights, **attrs):
    names = ["data", "ids", "scales", *["zeros"] * (weights["zeros"] is not None)]
    model = single("GatherBlockQuantized", names, [declare("ids", "int64", [2, "n"])], weights, block_size=16, **attrs)
    check_against_onnxruntime(model, [np.int64([[0, 17, -1], [-20, 400, -400]])], tolerance=1e-6)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_embeddings_packed_in_bytes(bits, has_zeros):
    zeros = codes(20, -(-3 * bits // 8)) if has_zeros else None
    check_embedding({"data": codes(20, 40 * bits // 8), "scales": floats(20, 3), "zeros": zeros}, bits=bits)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "shape", "gather_axis", "quantize_axis"),
    [
        ("uint4", "float32", (20, 40), 0, 1),
        ("int4", "float16", (20, 33), 0, -1),
        ("int4", "float32", (20, 6), 0, 0),
        ("uint4", "float32", (18, 20, 4), 1, 0),
        ("int4", "float32", (18, 20), -1, 0),
    ],
)
def test_embeddings_of_four_bit_types(dtype, scale_dtype, shape, gather_axis, quantize_axis, has_zeros):
    blocks, dtype = list(shape), getattr(ml_dtypes, dtype)
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    weights = {
        "data": codes(*shape, below=16).view(dtype),
        "scales": floats(*blocks).astype(scale_dtype),
        "zeros": codes(*blocks, below=16).view(dtype) if has_zeros else None,
    }
    check_embedding(weights, gather_axis=gather_axis, quantize_axis=quantize_axis)


def test_an_embedding_of_float8_with_one_scale():
    weights = {"data": floats(20, 40).astype(ml_dtypes.float8_e4m3fn), "scales": floats(1, 3), "zeros": None}
    check_embedding(weights)


@pytest.mark.parametrize(("dtype", "bits", "message"), [("int64", 3, "bits is 3"), ("float32", 4, "indices is float")])
def test_a_malformed_embedding_is_named(dtype, bits, message):
    weights, ids = {"data": codes(5, 16), "scales": floats(5, 2)}, [declare("ids", dtype, [2])]
    model = single("GatherBlockQuantized", ["data", "ids", "scales"], ids, weights, bits=bits, block_size=16)
    with pytest.raises(FuselineError, match=f"'layer': {message}"):
        fuseline.load(model.SerializeToString())(np.ones(2, dtype))


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "block_size", "transposed", "scale_dtype", "is_packed"),
    [
        ("int4", False, 32, False, "float32", True),
        ("int4", True, 16, True, "float32", True),
        ("uint4", True, 64, False, "float16", True),
        ("uint4", False, 48, False, "float32", True),
        ("int8", True, 128, False, "float32", True),
        ("uint8", True, 32, True, "float32", True),
        ("int4", False, 24, False, "float32", False),
    ],
)
def test_blocked_dequantize_linear_stays_packed(
    dtype, has_zeros, block_size, transposed, scale_dtype, is_packed, monkeypatch, capsys
):
    monkeypatch.setenv("FUSELINE_LOG", "ir")
    blocks, below, dtype = -(-201 // block_size), 2 ** int(dtype[-1]), getattr(ml_dtypes, dtype, dtype)
    weights = {"w": codes(201, 37, below=below).view(dtype), "scales": (floats(blocks, 37) / below).astype(scale_dtype)}
    if has_zeros:
        weights["zeros"] = codes(blocks, 37, below=below).view(dtype)
    layers = [
        node("DequantizeLinear", list(weights), ["real"], axis=int(transposed), block_size=block_size),
        node("Gemm", ["x", "real"], ["y"], transB=int(transposed)),
    ]
    weights = {name: x.T.copy() if transposed else x for name, x in weights.items()}
    model = make_model(layers, [declare("x", scale_dtype, ["n", 201])], ["y"], 21, **weights)
    x, fast = floats(9, 201).astype(scale_dtype), fuseline.load(model.SerializeToString(), strict=True)
    [expected] = ReferenceEvaluator(model).run(None, {"x": x})
    for rows in 9, 1, 0:
        np.testing.assert_allclose(fast(x[:rows]), expected[:rows], atol=1e-4 if x.itemsize == 4 else 0.03, strict=True)
    assert ("fsl::block_matmul" in capsys.readouterr().err.rpartition("fuseline: ir:")[2]) == is_packed
