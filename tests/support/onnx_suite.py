"""ONNX's node suite, run through the backend."""

import functools
import re
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper

from fuseline import onnx_backend

# These expect NumPy's random stream.
RANDOM = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")


@functools.cache
def load_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def run_case(case, strict=True):
    """Raises `AssertionError` if a result is wrong, and `FuselineError` if the model is refused."""
    prepared = onnx_backend.prepare(case.model, strict=strict)
    for inputs, outputs in case.data_sets:
        _compare(list(prepared.run(list(inputs))), list(outputs), case)


def _compare(actual, expected, case):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            _compare(*pair, case)
        return
    if expected is None:
        assert actual is None
        return
    expected = numpy_helper.to_array(expected) if isinstance(expected, TensorProto) else np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "iubO":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # As ONNX's own runner has it.
    with np.errstate(invalid="ignore"):
        wide = [array.astype(np.float64) for array in (actual, expected)]
    np.testing.assert_allclose(*wide, rtol, case.atol)
