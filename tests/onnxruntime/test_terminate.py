"""`RunOptions.terminate`, set while a run is under way."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.onnx_models import from_text
from support.seeded import normal

import fuseline
import fuseline.onnxruntime as ort
from fuseline import cancellation
from fuseline.errors import CancelledError
from fuseline.onnxruntime.capi.onnxruntime_pybind11_state import Fail

BODY = "body = b (int64 i, bool c, float[2] a) => (bool d, float[2] b) { d = Identity(c)  b = Cos(a) }"
NATIVE_LOOP = f"(int64 n, float[2] x) => (float[2] y) {{ y = Loop<{BODY}>(n, , x) }}"
# The carried value is a ragged sequence, so the host runs this loop.
HOST_LOOP = """(int64 n, float[2] x) => (seq(float[?]) y) {
    wide = Concat<axis=0>(x, x)  start = SequenceConstruct(x, wide)
    y = Loop<body = b (int64 i, bool c, seq(float[?]) a) => (bool d, seq(float[?]) b) {
        d = Identity(c)  b = Identity(a) }>(n, , start) }"""
X = np.float32([1, 2])
ENDLESS, SHORT = ({"n": np.array(n), "x": X} for n in (2**62, 100))


def run_bound(session, feed, options):
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(X.copy()))
    session.run_with_iobinding(binding, options)


@pytest.mark.parametrize(("text", "is_bound"), [(NATIVE_LOOP, False), (NATIVE_LOOP, True), (HOST_LOOP, False)])
def test_an_endless_loop_stops_and_the_session_goes_on(text, is_bound):
    session, options = ort.InferenceSession(from_text(text)), ort.RunOptions()
    expected = session.run(None, SHORT, options)
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(RuntimeError if is_bound else Fail, match="terminate flag"):
        run_bound(session, ENDLESS, options) if is_bound else session.run(None, ENDLESS, options)
    assert cancellation.PENDING.value == 0
    options.terminate = False
    np.testing.assert_equal(session.run(None, SHORT, options), expected)


def test_only_the_runs_with_those_options_stop():
    session, first, second = ort.InferenceSession(from_text(NATIVE_LOOP)), ort.RunOptions(), ort.RunOptions()
    session.run(None, SHORT)
    with ThreadPoolExecutor(3) as pool:
        *stopped, spared = (pool.submit(session.run, None, ENDLESS, options) for options in (first, first, second))
        time.sleep(0.1)
        first.terminate = True
        errors, goes_on = [run.exception() for run in stopped], not spared.done()
        second.terminate = True
    assert goes_on
    assert all(isinstance(error, Fail) for error in (*errors, spared.exception()))


def test_a_model_without_a_loop_stops_between_its_kernels():
    text = "(float[1024,1024] x) => (float[1024,1024] y) { a = MatMul(x, x)  b = MatMul(a, x)  y = MatMul(b, x) }"
    model, x, flag = fuseline.load(from_text(text)), normal(1024, 1024), ort.RunOptions()
    expected = model(x)
    with flag._cancellation, pytest.raises(CancelledError):
        flag.terminate = True
        model(x)
    np.testing.assert_array_equal(model(x), expected)
