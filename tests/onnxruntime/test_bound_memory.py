"""`IOBinding` with outputs in the caller's memory, which may also be an input."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support.decoders import HEAD, KEY_HEADS, PlainLoop, decoder, feeds
from support.onnx_models import assert_same, floats

import fuseline.onnxruntime as ort


def session_of(text):
    return ort.InferenceSession(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> graph {text}').SerializeToString()
    )


def run(session, inputs, outputs):
    binding = session.io_binding()
    for name, x in inputs.items():
        binding.bind_cpu_input(name, x)
    for name, x in outputs.items():
        binding.bind_output(name, "cpu", 0, *(() if x is None else (x.dtype, x.shape, x.ctypes.data)))
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_buffer_as_past_and_present(dtype):
    model = decoder("grouped", dtype)
    session, oracle = ort.InferenceSession(model.SerializeToString()), PlainLoop(model)
    past = {port.name: np.zeros((1, KEY_HEADS, 2000, HEAD), dtype) for port in oracle.ports}
    outputs = {session.get_outputs()[0].name: None} | {x.replace("past_key_values", "present"): past[x] for x in past}

    def step(ids, mask):
        return run(session, {"input_ids": ids, "attention_mask": mask} | past, outputs)

    tolerance = 1e-4 if dtype == "float32" else 5e-3
    for arrays in feeds(5, 5), feeds(1, 6), feeds(1, 7):
        assert_same(step(*arrays)()[0], [oracle(*arrays)], tolerance)
    assert_same([x[:, :, :7] for x in past.values()], oracle.past, tolerance)
    assert peak_bytes(lambda: step(*feeds(1, 8))) < 2000 * HEAD


def test_a_result_is_written_straight_into_its_memory():
    session, x = session_of("(float[n] x) => (float[n] y) { y = Neg(x) }"), floats(100_000)
    y = np.zeros_like(x)
    run(session, {"x": x[:5]}, {"y": y[:5]})
    assert peak_bytes(lambda: run(session, {"x": x}, {"y": y})) < x.nbytes / 10
    np.testing.assert_array_equal(y, -x)


@pytest.mark.parametrize(
    "body",
    [
        "c = Identity(b)  d = Identity(a)",
        "c = MatMul(a, b)  d = MatMul(b, a)",
        "c = Transpose(a)  d = Add(a, c)",
        "i = Constant<value=int64[1,1] {2}>()  j = Constant<value=int64[1] {0}>()  row = Gather(a, j)"
        "c = ScatterND(a, i, row)  d = ScatterND(a, i, row)",
        "i = Constant<value=int64[1,1] {2}>()  j = Constant<value=int64[1] {0}>()  row = Gather(b, j)"
        "c = ScatterND(a, i, row)  d = Add(a, c)",
    ],
)
@pytest.mark.parametrize("shift", [0, 3])
def test_outputs_that_overlap_the_inputs(body, shift):
    session, memory = (
        session_of(f"(float[9,9] a, float[9,9] b) => (float[9,9] c, float[9,9] d) {{ {body} }}"),
        floats(200),
    )
    a, b, c, d = (memory[start : start + 81].reshape(9, 9) for start in (0, 100, shift, 100 + shift))
    wanted = session.run(None, {"a": a, "b": b})
    run(session, {"a": a, "b": b}, {"c": c, "d": d})
    assert_same([c, d], wanted, tolerance=0)


def test_a_result_that_data_sizes():
    session, y = session_of("(float[n] x) => (int64[1,?] y) { y = NonZero(x) }"), np.zeros((1, 2), np.int64)
    run(session, {"x": np.float32([0, 1, 0, 1])}, {"y": y})
    assert y.tolist() == [[1, 3]]
    with pytest.raises(RuntimeError, match="is bound to"):
        run(session, {"x": np.float32([1, 1, 0, 1])}, {"y": y})
