"""Small ONNX models, and onnxruntime as their oracle."""

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper, parser

import fuseline

node = helper.make_node


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_graph(nodes, inputs, outputs, **weights):
    """An input or output is a declaration, or only a name."""
    ports = [[ValueInfoProto(name=p) if isinstance(p, str) else p for p in side] for side in (inputs, outputs)]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    return helper.make_graph(nodes, "graph", *ports, tensors)


def make_model(nodes, inputs, outputs, opset=18, **weights):
    graph = make_graph(nodes, inputs, outputs, **weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)


def run_oracle(oracle, arrays):
    return oracle.run(None, {port.name: x for port, x in zip(oracle.get_inputs(), arrays, strict=True)})


def assert_same(actual, expected, tolerance=1e-4):
    actual = actual if isinstance(actual, (tuple, list)) else [actual]
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=1e-3))


def check_against_onnxruntime(model, *calls, tolerance=1e-4):
    """Each call is a list of arrays. Gives the loaded model."""
    loaded = fuseline.load(model.SerializeToString() if hasattr(model, "graph") else model, strict=True)
    oracle = session(model)
    for arrays in calls:
        assert_same(loaded(*arrays), run_oracle(oracle, arrays), tolerance)
    return loaded


def from_text(text, opset=18):
    """A model from its graph in ONNX's text form, without the name."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.preview" : 1'
    return parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> g {text}").SerializeToString()
