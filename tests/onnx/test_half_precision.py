"""float16 stays in float32 between explicit casts. Each model passes through values that float16 cannot hold."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_models import assert_same, check_against_onnxruntime, floats, run_oracle, session

import fuseline

X = (300 + 20 * floats(4, 16)).astype(np.float16)
WEIGHTS = {
    "w": np.float16(30 + floats(16, 16)),
    "tiny": np.float16(1e-3),
    "large": np.float16(1000),
    "gain": np.float16([6e4] * 16),
    "middle": np.int64([1]),
    "two": np.float16(2),
    "steps": np.int64(3),
    "order": np.int64([3, 1, 0, 2]),
    "image": np.int64([1, 16, 2, 2]),
    "rows": np.int64([4, 16]),
    "filters": np.float16(30 + floats(16, 16, 1, 1)),
}


def parse(body, result="float16", operand="float16"):
    header = '<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph ({operand}[n,16] x) => ({result}[?,?] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in WEIGHTS.items())
    return model


def load(model):
    return fuseline.load(model.SerializeToString(), strict=True)


SPELLED_OUT_NORM = """
    wide = Mul(x, two)  squares = Pow(wide, two)  power = ReduceMean<axes=[-1]>(squares)  padded = Add(power, tiny)
    root = Sqrt(padded)  y = Div(wide, root)"""
AS_ON_ONNXRUNTIME = {
    "reduction": SPELLED_OUT_NORM,
    "products": "a = MatMul(x, w)  b = MatMul(a, w)  c = Mul(b, tiny)  y = Mul(c, tiny)",
    "alpha": "y = Gemm<alpha=0.001, beta=0.01>(x, w, x)",
    "alpha below float16": "a = MatMul(x, w)  y = Gemm<alpha=1e-8>(a, w)",
    "fused alpha": "y = com.microsoft.FusedMatMul<alpha=0.001>(x, w)",
    "transposes": "a = Mul(x, x)  b = Transpose(a)  c = Sqrt(b)  y = Transpose(c)",
    "cast to itself": "a = Mul(x, x)  b = Cast<to=10>(a)  y = Div(b, x)",
    "embeddings": """
        wide = ArgMax<axis=1>(x)  ids = Cast<to=6>(wide)
        a, counts = com.microsoft.EmbedLayerNormalization(ids, , w, w, , gain, gain)  b = Mul(a, tiny)
        y = ReduceSum<keepdims=0>(b, middle)""",
    "constants": "a = Mul(large, large)  y = Div(a, x)",
}
# onnxruntime has float16 kernels for some of these, and rounds around them. Its float32 run is the oracle.
AS_IN_FLOAT32 = {
    "gather": "a = Mul(x, x)  b = Gather(a, order)  c = Concat<axis=0>(b, x)  y = Sqrt(c)",
    "convolution": "a = Reshape(x, image)  b = Conv(a, filters)  c = Reshape(b, rows)  y = Mul(c, tiny)",
    "branch": """
        peak = ReduceMax<keepdims=0>(x)  high = Greater(peak, two)
        a = If(high) <then_branch = up() => (float16[?,?] p) { p = Mul(x, x) },
                      else_branch = down() => (float16[?,?] q) { q = Identity(x) }>
        y = Sqrt(a)""",
    "loop": """
        total, each = Loop(steps, , x) <body = step(int64 i, bool go, float16[?,?] sum)
            => (bool again, float16[?,?] next, float16[?,?] row) {
            again = Identity(go)  row = Mul(x, x)  next = Add(sum, row) }>
        mean = ReduceMean<axes=[0], keepdims=0>(each)  y = Div(total, mean)""",
    "scan": """
        squares = Mul(x, x)  start = ReduceMax<axes=[0], keepdims=0>(x)
        last, each = Scan(start, squares) <num_scan_inputs=1, scan_output_directions=[1],
            body = step(float16[16] sum, float16[16] item) => (float16[16] next, float16[16] row) {
            next = Add(sum, item)  row = Identity(next) }>
        y = Div(each, last)""",
}


@pytest.mark.parametrize("name", AS_ON_ONNXRUNTIME)
def test_values_stay_wide_as_on_onnxruntime(name):
    model = check_against_onnxruntime(parse(AS_ON_ONNXRUNTIME[name]), [X], tolerance=2e-3)
    assert np.isfinite(model(X)).all()


@pytest.mark.parametrize("name", AS_IN_FLOAT32)
def test_values_stay_wide_through_movement_and_control_flow(name):
    body = AS_IN_FLOAT32[name]
    wide = parse(body.replace("float16", "float"), "float", "float")
    for weight in wide.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT16:
            weight.CopyFrom(numpy_helper.from_array(np.asarray(WEIGHTS[weight.name], np.float32), weight.name))
    (expected,) = run_oracle(session(wide), [X.astype(np.float32)])
    assert_same(load(parse(body))(X), [expected.astype(np.float16)], 2e-3)


@pytest.mark.parametrize("cast", ["Cast<to=10>(a)", "CastLike(a, squares)"])
def test_an_explicit_cast_rounds(cast):
    x = np.float16([[1.001, 300] * 8])
    y = load(parse(f"squares = Mul(x, x)  a = Cast<to=1>(squares)  b = {cast}  y = Cast<to=1>(b)", "float"))(x)
    with np.errstate(over="ignore"):
        assert np.array_equal(y, x * x)


def test_a_cast_to_float32_reads_the_unrounded_value():
    check_against_onnxruntime(parse("a = Mul(x, x)  y = Cast<to=1>(a)", "float"), [X], tolerance=1e-7)


def test_results_that_are_float32_by_definition_stay_so():
    body = "scale = ReduceMax<axes=[0], keepdims=0>(x)  a, y = LayerNormalization(x, scale)"
    check_against_onnxruntime(parse(body, "float"), [X])


def test_bfloat16_is_rounded_once():
    x = (1 + floats(4, 16) / 8).astype(ml_dtypes.bfloat16)
    body = "a = Mul(x, x)  b = Transpose(a)  c = MatMul(b, x)  y = MatMul(x, c)"
    y = load(parse(body, "bfloat16", "bfloat16"))(x)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(y.astype(np.float64), exact @ ((exact * exact).T @ exact), rtol=2.0**-8)


def test_a_table_is_not_widened_to_be_looked_up(tmp_path):
    model = parse("ids = ArgMax<axis=1, keepdims=0>(x)  found = Gather(w, ids)  y = Mul(found, x)")
    check_against_onnxruntime(model, [X], tolerance=2e-3).export_onnx(tmp_path / "table.onnx", (X,))
    graph = onnx.load(tmp_path / "table.onnx").graph
    (table,) = (weight for weight in graph.initializer if weight.dims == [16, 16])
    assert table.data_type == onnx.TensorProto.FLOAT16
    assert [node.op_type for node in graph.node if table.name in node.input] == ["Gather"]


def test_an_export_keeps_its_interface_and_its_narrow_weights(tmp_path):
    model, path = parse(AS_ON_ONNXRUNTIME["products"]), str(tmp_path / "half.onnx")
    load(model).export_onnx(path, (X,))
    onnx.checker.check_model(path, full_check=True)
    weights = [numpy_helper.to_array(weight) for weight in onnx.load(path).graph.initializer]
    assert {weight.dtype for weight in weights if weight.size > 1} == {np.dtype(np.float16)}
    assert_same(run_oracle(session(path), [X]), run_oracle(session(model), [X]), 2e-3)
