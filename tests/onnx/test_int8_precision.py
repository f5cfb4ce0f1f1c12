"""`precision="int8"` on float models, against onnxruntime's float results."""

import pickle

import numpy as np
import pytest
from support.onnx_models import declare, floats, make_model, node, run_oracle, session

import fuseline
from fuseline.runtime.store.cache import finish_writing


def model_of(nodes, shape, dtype=np.float32, **weights):
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    return make_model(nodes, [declare("x", dtype, shape)], ["y"], **weights).SerializeToString()


def perceptron(dtype=np.float32):
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("MatMul", ["r", "b"], ["y"])]
    return model_of(nodes, ["n", 128], dtype, a=floats(128, 200) / 11, b=floats(200, 96) / 14)


def convolution(weight, channels, pixels=(9, 11), **attributes):
    nodes = [node("Conv", ["x", "w"], ["y"], **attributes)]
    return model_of(nodes, ["n", channels, *pixels], w=floats(*weight)), floats(3, channels, *pixels)


def error(model, x, result=None):
    """Of the worst sample, against onnxruntime."""
    result = fuseline.load(model, strict=True, precision="int8")(x) if result is None else result
    [expected] = run_oracle(session(model), [x])
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    pairs = zip(result.astype(np.float64), expected.astype(np.float64), strict=True)
    return max(np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs)


IN_BYTES = {
    "products": (perceptron(), floats(3, 128)),
    "3x3": convolution((64, 32, 3, 3), 32, pads=[1] * 4),
    "grouped": convolution((128, 32, 3, 3), 64, group=2, strides=[2, 1], dilations=[1, 2]),
    "pointwise": convolution((128, 128, 1, 1), 128, strides=[2, 3]),
    "padded pointwise": convolution((128, 128, 1, 1), 128, pads=[1, 0, 0, 2]),
    "pointwise in a sequence": convolution((128, 128, 1), 128, (20,)),
}
IN_FLOAT = {
    "small": (model_of([node("MatMul", ["x", "a"], ["y"])], ["n", 64], a=floats(64, 64)), floats(3, 64)),
    "shallow": convolution((512, 64, 1, 1), 64),
    "float64": (perceptron(np.float64), floats(3, 128).astype(np.float64)),
    "three channels": convolution((128, 3, 7, 7), 3),
    "depthwise": convolution((512, 1, 7, 7), 512, group=512),
    "along a sequence": convolution((128, 128, 3), 128, (20,)),
}


@pytest.mark.parametrize("name", IN_BYTES)
def test_each_sample_is_close_whatever_shares_its_batch(name):
    model, x = IN_BYTES[name]
    x = (x.T * np.float32([1, 1e20, 1e-20])).T.copy()
    fast = fuseline.load(model, strict=True, precision="int8")
    together = fast(x)
    assert 1e-3 < error(model, x, together) < 0.02
    np.testing.assert_array_equal(fast(x[:1]), together[:1])
    assert fast(x[:0]).shape == together[:0].shape


@pytest.mark.parametrize("name", IN_FLOAT)
def test_what_would_not_gain_stays_in_float(name):
    assert error(*IN_FLOAT[name]) < 1e-5


@pytest.mark.parametrize("name", ["products", "3x3"])
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_only_its_own_sample(name):
    model, x = IN_BYTES[name]
    fast, x = fuseline.load(model, precision="int8"), np.concatenate([x, x])
    clean, x[0] = fast(x), 0
    x.reshape(6, -1)[1:4, 77] = np.nan, np.inf, -np.inf
    result = fast(x)
    assert not result[0].any() and np.isnan(result[1:4]).all()
    np.testing.assert_array_equal(result[4:], clean[4:])


def test_a_weight_may_have_a_channel_of_zeros_or_an_infinity():
    weight, x = floats(128, 128), floats(2, 128)
    weight[:, 3] = 0
    assert 1e-3 < error(model_of([node("MatMul", ["x", "a"], ["y"])], [2, 128], a=weight), x) < 0.02
    weight[5, 7] = np.inf
    result = fuseline.load(model_of([node("MatMul", ["x", "a"], ["y"])], [2, 128], a=weight), precision="int8")(x)
    np.testing.assert_allclose(result, x @ weight, atol=1e-4)


@pytest.mark.parametrize("operator", ["Max", "Min", "Add", "Mul"])
@pytest.mark.parametrize("constant", [-0.5, 0.5])
@pytest.mark.parametrize("first", ["Relu", "Identity"])
def test_negative_inputs_are_never_taken_for_unsigned(first, operator, constant):
    nodes = [node(first, ["x"], ["r"]), node(operator, ["r", "c"], ["s"]), node("MatMul", ["s", "a"], ["y"])]
    assert error(model_of(nodes, [2, 128], a=floats(128, 128), c=np.array(constant)), floats(2, 128)) < 0.02


def test_an_input_that_cannot_be_negative_has_255_steps():
    nodes = [node("Relu", ["x"], ["r"]), node("MatMul", ["r", "a"], ["y"])]
    x = np.arange(256, dtype=np.float32)[None]
    assert error(model_of(nodes, [1, 256], a=np.sign(floats(256, 64))), x) < 1e-6


def test_the_rounding_errors_of_weights_do_not_add_up():
    weight, x = floats(1024, 32), np.ones((1, 1024), np.float32)
    result = fuseline.load(model_of([node("MatMul", ["x", "a"], ["y"])], x.shape, a=weight), precision="int8")(x)
    steps = abs(result - weight.sum(0, np.float64)) / (abs(weight).max(0) / 127)
    assert 0.1 < steps.max() < 0.51


def test_half_precision_keeps_its_dtype():
    assert 2e-3 < error(perceptron(np.float16), floats(3, 128).astype(np.float16)) < 0.02


def test_products_of_one_input_quantise_it_once():
    nodes = [*(node("MatMul", ["x", name], [name * 2]) for name in "abc"), node("Sum", ["aa", "bb", "cc"], ["y"])]
    model = model_of(nodes, [8, 128], **{name: floats(128, 128, seed=seed) for seed, name in enumerate("abc")})
    fast = fuseline.load(model, precision="int8")
    assert 1e-3 < error(model, floats(8, 128), fast(floats(8, 128))) < 0.02
    assert fast.stats.kernels == 5  # The peaks, the bytes and three products.


def test_the_cache_keeps_precisions_apart(tmp_path):
    model, x = IN_BYTES["products"]
    (path := tmp_path / "model.onnx").write_bytes(model)
    for compilations in 1, 0:
        for precision in "int8", None:
            loaded = fuseline.load(path, precision=precision)
            assert (error(model, x, loaded(x)) > 1e-3) == bool(precision)
            assert loaded.stats.compilations == compilations
            finish_writing()


def test_saving_and_pickling_keep_it_but_export_does_not(tmp_path):
    model, x = IN_BYTES["products"]
    fast = fuseline.load(model, precision="int8")
    without_code, expected = pickle.dumps(fast), fast(x)
    fast.save(tmp_path / "model.fsl")
    for again in fuseline.load(tmp_path / "model.fsl"), pickle.loads(without_code):
        np.testing.assert_array_equal(again(x), expected)
    fast.export_onnx(tmp_path / "exported.onnx", (x,))
    assert error(model, x, *run_oracle(session(str(tmp_path / "exported.onnx")), [x])) < 1e-5


def test_the_float_code_in_a_saved_file_is_not_used(tmp_path):
    model, x = IN_BYTES["products"]
    exact = fuseline.load(model)
    exact(x)
    exact.save(tmp_path / "model.fsl")
    assert error(model, x, fuseline.load(tmp_path / "model.fsl", precision="int8")(x)) > 1e-3


@pytest.mark.parametrize("precision", ["int4", "", 8, np.int8, ["int8"]])
def test_another_precision_is_refused(precision):
    with pytest.raises(fuseline.FuselineError, match="precision must be 'int8', or None"):
        fuseline.load(perceptron(), precision=precision)
