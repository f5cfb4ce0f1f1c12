"""What onnxruntime's quantiser writes, as one-node models, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import declare, make_model, node, session
from support.seeded import RNG, normal

import fuseline

signed_or_not = pytest.mark.parametrize("dtype", ["uint8", "int8"])
per_tensor_or_channel = pytest.mark.parametrize("per_channel", [False, True])
f32 = np.float32


def draw(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def weight(dtype, *shape):
    """Small enough that onnxruntime's pairs of products do not saturate on AVX2."""
    return (RNG.integers(-60, 60, shape) + 128 * (dtype == "uint8")).astype(dtype)


def zero(dtype, offset):
    return np.array(offset + 128 * (dtype == "uint8")).astype(dtype)


def scales(*shape):
    return RNG.uniform(0.002, 0.005, shape).astype(f32)


def build(kind, inputs, fed=(0,), outputs=1, domain="com.microsoft", **attrs):
    """The inputs that are not `fed` are constants, or are left out if they are None."""
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    results, feed = (
        [f"y{place}" for place in range(outputs)],
        {names[place]: np.asarray(inputs[place]) for place in fed},
    )
    constants = {name: x for name, x in zip(names, inputs, strict=True) if name and name not in feed}
    ports = [declare(name, x.dtype, ["n", *x.shape[1:]] if name == "x0" else x.shape) for name, x in feed.items()]
    model = make_model([node(kind, names, results, "culprit", domain=domain, **attrs)], ports, results, 21, **constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feed


def check(kind, inputs, tolerance=1e-4, omitted=(), **options):
    """Bytes may be a step apart at a tie. Only onnxruntime, which needs them, gets the `omitted` zero points."""
    model, feed = build(kind, inputs, **options)
    ours, _ = build(kind, [None if place in omitted else x for place, x in enumerate(inputs)], **options)
    results = fuseline.load(ours.SerializeToString(), threads=1, strict=True)(**feed)
    results = results if isinstance(results, tuple) else [results]
    for got, wanted in zip(results, session(model).run(None, feed), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        elif got.itemsize > 2:
            np.testing.assert_array_equal(got, wanted)
        else:
            assert len(np.unique(wanted)) > 4
            assert abs(got.astype(int) - wanted).max() <= 1 and (got != wanted).mean() < 0.03


@pytest.fixture
def only_bytes_multiply(monkeypatch, capsys):
    """Gives a check of the last graph that was compiled. `floats` counts the products that may stay in float32."""
    monkeypatch.setenv("FUSELINE_LOG", "ir")

    def verify(floats=0):
        graph = capsys.readouterr().err.rpartition("fuseline: ir:")[2]
        assert "fsl::byte_matmul" in graph or "fsl::byte_conv" in graph
        assert graph.count("fsl::matmul") + graph.count("fsl::conv") <= floats

    return verify


@signed_or_not
@pytest.mark.parametrize("kind", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(kind, dtype):
    a, b, nought = draw(dtype, 3, 5, 19), draw(dtype, 5, 1), np.zeros((), dtype)
    check(
        kind, [a, f32(0.021), zero(dtype, 3), b, f32(0.0137), zero(dtype, -9), f32(0.031), zero(dtype, 5)], fed=(0, 3)
    )
    check(kind, [a, f32(0.021), nought, b, f32(0.0137), nought, f32(0.061), nought], omitted=(2, 5, 7))


@signed_or_not
@pytest.mark.parametrize(("kind", "attrs"), [("Sigmoid", {}), ("LeakyRelu", {}), ("LeakyRelu", {"alpha": 0.3})])
def test_activations(kind, attrs, dtype):
    x, nought = np.arange(256).astype(dtype), np.zeros((), dtype)
    check(f"QLinear{kind}", [x, f32(0.031), zero(dtype, 7), f32(0.0093), zero(dtype, -100)], **attrs)
    check(f"QLinear{kind}", [x, f32(0.031), nought, f32(0.0093), nought], omitted=(2, 4), fed=(0, 1), **attrs)


@signed_or_not
@pytest.mark.parametrize("attrs", [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}, {"opset": 11}])
def test_softmax(attrs, dtype):
    check("QLinearSoftmax", [draw(dtype, 6, 4, 5), f32(0.02), zero(dtype, 3), f32(1 / 256), zero(dtype, -128)], **attrs)


@signed_or_not
def test_where_and_concat(dtype):
    same, other = (f32(0.02), zero(dtype, 3)), (f32(0.0137), zero(dtype, -20))
    x, y = draw(dtype, 4, 9), draw(dtype, 4, 9)
    check("QLinearWhere", [normal(4, 9) > 0, x, *same, y[:1], *other, *same], fed=(0, 1, 4))
    check("QLinearConcat", [*same, x, *same, y, *other, x[:, :2], *other], fed=(2, 5), axis=-1)


@signed_or_not
@pytest.mark.parametrize("channels_last", [0, 1])
def test_pools(dtype, channels_last):
    inputs = [draw(dtype, 3, 8, 8, 10), f32(0.0213), zero(dtype, 9), f32(0.0117), zero(dtype, -4)]
    check("QLinearGlobalAveragePool", inputs, channels_last=channels_last)
    for attrs in (
        {"pads": [1, 0, 1, 2]},
        {"pads": [1, 0, 1, 2], "count_include_pad": 1},
        {"ceil_mode": 1},
        {"ceil_mode": 1, "count_include_pad": 1},
        {"auto_pad": "SAME_LOWER"},
    ):
        check("QLinearAveragePool", inputs, kernel_shape=[3, 3], strides=[2, 2], channels_last=channels_last, **attrs)


@per_tensor_or_channel
@pytest.mark.parametrize(("left", "right"), [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_gemm(left, right, per_channel, only_bytes_multiply):
    shape = (21,) if per_channel else ()
    a, b, c = draw(left, 7, 40), weight(right, 40, 21), RNG.integers(-9000, 9000, 21, np.int32)
    of_a, of_b = (f32(0.02), zero(left, 5)), (scales(*shape), zero(right, RNG.integers(-4, 4, shape)))
    check("QGemm", [a, *of_a, b.T, *of_b, c, f32(0.04), zero(left, -7)], transB=1, alpha=0.7)
    only_bytes_multiply()
    check("QGemm", [a.T.copy(), *of_a, b, *of_b], transA=1)
    only_bytes_multiply()


def test_gemm_of_two_inputs():
    a, b = ([draw("uint8", *shape), f32(0.02), np.uint8(100)] for shape in ((7, 40), (40, 21)))
    check("QGemm", [*a, *b, RNG.integers(-9000, 9000, (7, 1), np.int32)], fed=(0, 1, 2, 3, 4, 5, 6))


@signed_or_not
@per_tensor_or_channel
def test_convolution(dtype, per_channel, only_bytes_multiply):
    x = draw(dtype, 2, 6, 9, 9), f32(0.02), zero(dtype, 5)
    factors = weight("int8", 8, 6, 3, 3), scales(8) if per_channel else scales(), np.int8(0)
    bias = RNG.integers(-9000, 9000, 8, np.int32)
    check("QLinearConv", [*x, *factors, f32(0.05), zero(dtype, 1), bias], domain="", pads=[1] * 4)
    only_bytes_multiply()


@signed_or_not
@per_tensor_or_channel
def test_attention(dtype, per_channel, only_bytes_multiply):
    shape = (96,) if per_channel else ()
    inputs = [draw("uint8", 2, 5, 32), weight(dtype, 32, 96), normal(96), f32(0.01), scales(*shape)]
    zeros = np.uint8(120), zero(dtype, RNG.integers(-4, 4, shape))
    check("QAttention", [*inputs, np.int32([5, 3]), *zeros], fed=(0, 5), num_heads=4, scale=0.2)
    only_bytes_multiply(floats=2)
    past = normal(2, 2, 4, 3, 8)
    check("QAttention", [*inputs, None, *zeros, past], fed=(0, 3, 6, 8), outputs=2, num_heads=4, unidirectional=1)
    only_bytes_multiply(floats=2)


def test_attention_without_zero_points():
    check(
        "QAttention", [draw("uint8", 2, 5, 32), weight("int8", 32, 96), normal(96), f32(0.005), scales()], num_heads=2
    )


@signed_or_not
@pytest.mark.parametrize("has_segments", [False, True])
def test_embedding(dtype, has_segments):
    ids, segment_ids = RNG.integers(0, 30, (2, 5), np.int32), RNG.integers(0, 2, (2, 5), np.int32)
    tables = [draw(dtype, *shape) for shape in ((30, 24), (9, 24), (2, 24), (24,), (24,))]
    steps, zeros = list(scales(5)), [zero(dtype, offset) for offset in range(5)]
    mask = np.int32([[1] * 5, [1, 1, 1, 0, 0]])
    if not has_segments:
        segment_ids = tables[2] = steps[2] = zeros[2] = mask = None
    check("QEmbedLayerNormalization", [ids, segment_ids, *tables, mask, *steps, *zeros], outputs=2, epsilon=1e-5)


@signed_or_not
@per_tensor_or_channel
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_lstm(dtype, per_channel, direction, only_bytes_multiply):
    count = 1 + (direction == "bidirectional")
    shape = (count, 32) if per_channel else (count,)
    weights = weight(dtype, count, 12, 32), weight(dtype, count, 8, 32)
    zeros = np.full(shape, zero(dtype, 0 if per_channel else 3))
    optional = [None] * 5
    if count == 1:
        optional = [normal(1, 64), np.int32([4]), normal(1, 1, 8), normal(1, 1, 8), normal(1, 24)]
    inputs = [normal(4, count, 12), *weights, *optional, scales(*shape), zeros, scales(*shape), zeros]
    check("DynamicQuantizeLSTM", inputs, tolerance=5e-4, outputs=3, hidden_size=8, direction=direction)
    only_bytes_multiply()


def test_lstm_does_not_saturate():
    """The oracle gets the same weights as uint8, which it multiplies exactly."""
    x, weights, steps = normal(5, 1, 8), [draw("int8", 1, size, 64) for size in (8, 16)], scales(1)

    def lstm(dtype):
        inputs = [
            x,
            *(zero(dtype, w.astype(int)) for w in weights),
            *[None] * 5,
            *[steps, zero(dtype, np.int64([0]))] * 2,
        ]
        return build("DynamicQuantizeLSTM", inputs, hidden_size=16)[0]

    ours = fuseline.load(lstm("int8").SerializeToString(), strict=True)(x)
    np.testing.assert_allclose(ours, session(lstm("uint8")).run(None, {"x0": x})[0], atol=5e-4)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_conversions(dtype):
    for parameters, attrs in ([f32(0.03), draw(dtype) // 2], {}), ([scales(7) * 9, draw(dtype, 7) // 2], {"axis": -1}):
        check("QuantizeLinear", [normal(3, 5, 7), *parameters], **attrs)
        check("DequantizeLinear", [draw(dtype, 3, 5, 7), *parameters], **attrs)
    check("DequantizeLinear", [draw(dtype, 3, 5, 7), scales(5)])


@pytest.mark.parametrize(("block_size", "blocks"), [(4, 3), (10, 1), (2**40, 1)])
def test_blocks(block_size, blocks):
    x, steps, zeros = draw("int8", 3, 10), scales(3, blocks), draw("int8", 3, blocks)
    model, feed = build("DequantizeLinear", [x, steps, zeros], domain="", block_size=block_size)
    block = np.arange(10) // block_size
    expected = (x.astype(f32) - zeros[:, block]) * steps[:, block]
    np.testing.assert_array_equal(fuseline.load(model.SerializeToString(), strict=True)(**feed), expected)


def assert_refused(message, kind, inputs, **options):
    model, feed = build(kind, inputs, **options)
    with pytest.raises(fuseline.FuselineError, match=message) as caught:
        fuseline.load(model.SerializeToString(), strict=True)(**feed)
    assert "culprit" in str(caught.value)


@pytest.mark.parametrize(("kind", "dtype"), [("QuantizeLinear", "float32"), ("DequantizeLinear", "int8")])
@pytest.mark.parametrize(
    ("scale_shape", "zero_shape", "attrs", "message"),
    [
        ((4,), (4,), {}, r"scale has shape \(4,?\), but must have \(1,?\) for axis 1"),
        ((4,), (4,), {"axis": 2}, "scale has shape"),
        ((2, 4), (2, 4), {"axis": 2}, "scale has shape"),
        ((8,), (8,), {"axis": 3}, "axis 3"),
        ((8,), (), {"axis": 2}, "zero point has shape"),
        ((), (8,), {"axis": 2}, "zero point has shape"),
        ((2, 1, 2), (2, 2, 1), {"axis": 2, "block_size": 4}, "zero point has shape"),
        ((2, 1, 2), (2, 1, 2), {"axis": 2, "block_size": -4}, "block_size is -4"),
        ((2, 1, 2), (2, 1, 2), {"axis": 2, "block_size": 3}, "blocks of 3"),
        ((2, 1, 2), (2, 1, 2), {"axis": 2, "block_size": 8}, "blocks of 8"),
        ((1, 1, 2), (1, 1, 2), {"axis": 2, "block_size": 4}, "blocks of 4"),
        ((), (), {"axis": 2, "block_size": 4}, "blocks of 4"),
    ],
)
def test_malformed_parameters_are_refused(kind, dtype, scale_shape, zero_shape, attrs, message):
    inputs = [np.ones((2, 1, 8), dtype), scales(*scale_shape), np.zeros(zero_shape, "int8")]
    assert_refused(message, kind, inputs, domain="", **attrs)


def test_wrong_types_are_refused():
    x, real = draw("int8", 2, 3), normal(2, 3)
    assert_refused("zero point is uint8", "DequantizeLinear", [x, f32(1), np.uint8(0)], domain="")
    assert_refused("scale is int32", "DequantizeLinear", [x, np.int32(1)], domain="")
    assert_refused("float32 is not a quantised", "DequantizeLinear", [real, f32(1)], domain="")
    assert_refused("float32 is not a quantised", "QuantizeLinear", [real, f32(1), f32(0)], domain="")
    assert_refused("zero point is uint8", "QuantizeLinear", [real, f32(1), np.uint8(0)], domain="", output_dtype=3)


def test_malformed_operands_are_refused():
    x, column, one = draw("int8", 2, 3), draw("int8", 3, 1), (f32(1), np.int8(0))
    assert_refused("scale must be one number", "QLinearSigmoid", [x, scales(3), np.int8(0), *one])
    assert_refused("its scale and its zero point", "QLinearConcat", [*one, x, f32(1)], fed=(2,), axis=0)
    assert_refused("scale of B has shape", "QGemm", [x, *one, column, scales(4), np.int8(0)])
    assert_refused("cannot broadcast", "QLinearMatMul", [x, *one, column, scales(4), np.int8(0), *one], domain="")


@pytest.mark.parametrize(
    ("kind", "place", "operand", "message"),
    [
        ("MatMulInteger", 0, normal(4, 4), "float32 is not a quantised type"),
        ("MatMulInteger", 3, f32(1.5), "zero point is float32"),
        ("MatMulInteger", 2, draw("int8", 1, 4), "zero point of A .* each row"),
        ("MatMulInteger", 3, draw("int8", 4, 1), "zero point of B .* each column"),
        ("QLinearMatMul", 4, scales(4, 1), "scale of B .* each column"),
        ("QLinearMatMul", 1, np.int32(1), "scale is int32"),
        ("QLinearMatMul", 7, f32(0), "float32 is not a quantised type"),
        ("QLinearConv", 2, np.uint8(200), "zero point is uint8"),
        ("QLinearConv", 3, normal(4, 4, 1), "float32 is not a quantised type"),
        ("QLinearConv", 4, np.int32(1), "scale is int32"),
        ("QLinearConv", 7, f32(0), "float32 is not a quantised type"),
    ],
)
def test_malformed_integer_products_are_refused(kind, place, operand, message):
    x, one = draw("int8", 4, 4, *[1] * (kind == "QLinearConv")), (f32(1), np.int8(0))
    inputs = [x, x, np.int8(0), np.int8(0)] if kind == "MatMulInteger" else [x, *one, x, *one, *one]
    inputs[place] = operand
    assert_refused(message, kind, inputs, domain="")


def test_integer_scales_are_refused():
    x, one, whole = draw("int8", 3, 3), (f32(1), np.int8(0)), (np.int32(1), np.int8(0))
    assert_refused("scale is uint8", "QuantizeLinear", [normal(3), np.uint8(1)], domain="")
    assert_refused("scale is int32", "QLinearAdd", [x, *whole, x, *one, *one])
    assert_refused("scale is int32", "QLinearSigmoid", [x, *one, *whole])
    assert_refused("scale is int32", "QGemm", [x, *one, x, *whole])


@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_float16_scales_leave_products_in_bytes(kind, only_bytes_multiply):
    pixels = (3, 3) if kind == "Conv" else ()
    x, step = draw("int8", 2, 8, *pixels), np.float16(0.013)
    layers = [node("DequantizeLinear", [name, "step"], [f"real_{name}"]) for name in "xw"]
    layers.append(node(kind, ["real_x", "real_w"], ["y"]))
    model = make_model(
        layers, [declare("x", "int8", x.shape)], ["y"], 21, w=(w := weight("int8", 8, 8, *pixels)), step=step
    )
    got = fuseline.load(model.SerializeToString(), strict=True)(x)
    only_bytes_multiply()
    sums = np.einsum("ncij,ocij->no", x, w, dtype=int)[..., None, None] if pixels else x.astype(int) @ w
    np.testing.assert_allclose(got, (sums * float(step) ** 2).astype("float16"), rtol=1e-3, strict=True)
