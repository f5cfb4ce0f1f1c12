"""Every inferred bound contains the real shape, as onnxruntime or eager PyTorch finds it."""

import itertools
import random
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from fuseline import formats
from fuseline.inspect.shapes import infer_bounds
from fuseline.ir import dims
from fuseline.ir.largest import largest_in

BOUNDS = {"batch": 4, "seq": 9}
SIZES = list(itertools.product(range(1, 5), range(1, 10)))


class RandomModel:
    """Operators that each take a tensor of rank 3 to another, whose sizes need not grow with the input's."""

    def __init__(self, seed):
        self.random, self.nodes, self.weights, self.values = random.Random(seed), [], [], ["x"]
        steps = [self.slice, self.rest, self.join, self.pad, self.swap, self.fold, self.outer, self.kept, self.branch]
        for _ in range(6):
            self.values.append(
                self.random.choice(steps)(self.random.choice(self.values[-2:]), self.random.randrange(3))
            )

    def add(self, kind, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.array(value), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def size(self, x, axis):
        return self.add("Shape", x, start=axis, end=axis + 1)

    def slice(self, x, axis):
        return self.add("Slice", x, [self.random.choice([0, -3])], [99], [axis], [self.random.randint(1, 3)])

    def rest(self, x, axis):
        """Longest when the other axis is shortest."""
        start = self.add("Sub", self.add("Min", self.size(x, axis), self.size(x, (axis + 1) % 3)), [1])
        return self.add("Slice", x, start, [2**62], [axis])

    def join(self, x, axis):
        return self.add("Concat", x, self.slice(x, axis), axis=axis)

    def pad(self, x, axis):
        """Up to a multiple of 4."""
        amount = self.add("Mod", self.add("Neg", self.size(x, axis)), [4])
        return self.add("Pad", x, self.add("Mul", amount, [int(place == axis + 3) for place in range(6)]))

    def swap(self, x, axis):
        return self.add("Transpose", x, perm=self.random.sample(range(3), 3))

    def fold(self, x, axis):
        return self.add("Reshape", x, [0, -1, 1])

    def outer(self, x, axis):
        return self.add("MatMul", x, self.add("Transpose", x, perm=[0, 2, 1]))

    def kept(self, x, axis):
        flat = self.add("Reshape", x, [-1])
        positive = self.add("Compress", flat, self.add("Greater", flat, np.float32(0)), axis=0)
        return self.add("Reshape", self.add("Concat", positive, np.float32([1]), axis=0), [1, -1, 1])

    def branch(self, x, axis):
        def body(copies):
            node = helper.make_node("Concat", [x] * copies, [f"inner{len(self.nodes)}_{copies}"], axis=axis)
            result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
            return helper.make_graph([node], "branch", [], [result])

        return self.add("If", self.add("Less", self.size(x, axis), [3]), then_branch=body(5), else_branch=body(1))

    def serialized(self):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "m", 2])]
        outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in self.nodes]
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def contains(bound, shape):
    return len(bound.shape) == len(shape) and all(np.less_equal(shape, bound.shape))


@pytest.mark.parametrize("seed", range(30))
def test_bounds_contain_onnxruntime_s_shapes(seed):
    model, options = RandomModel(seed).serialized(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    values, session = infer_bounds(formats.read(model), BOUNDS).values, onnxruntime.InferenceSession(model, options)
    for sizes in SIZES:
        for output, array in zip(
            session.get_outputs(), session.run(None, {"x": np.ones((*sizes, 2), "f")}), strict=True
        ):
            assert contains(values[output.name], array.shape), (output.name, sizes)
            assert values[output.name].dtype == array.dtype


def branches(x):
    return x.repeat(1, 8, 1) if x.size(1) < 3 else x


def leftover(x):
    return x[:, x.size(0) :].flatten(1)


def picked(x):
    return x[x > 0]


def pooled(x):
    return torch.nn.functional.max_pool1d(x.transpose(1, 2), 2, ceil_mode=True).contiguous().view(x.size(0), -1)


@pytest.mark.parametrize("function", [branches, leftover, picked, pooled])
def test_bounds_contain_pytorch_s_shapes(function):
    source = formats.read(torch.jit.script(function).save_to_buffer())
    source = replace(source, inputs=(formats.Port("x", shape=("batch", "seq", 2)),))
    source.graph.outputs[0].name = "result"
    bound = infer_bounds(source, BOUNDS).values["result"]
    assert all(contains(bound, function(torch.ones(*sizes, 2)).shape) for sizes in SIZES)


def test_the_largest_value_of_an_expression_is_its_maximum():
    generator, (a, b) = random.Random(0), (dims.Symbol("a", 1, 4), dims.Symbol("b", 1, 9))
    combiners = [dims.minimum, dims.maximum, lambda x, y: x - y, lambda x, y: x * y, lambda x, y: x + y // 3]
    for _ in range(100):
        parts = [a, b, 3]
        for _ in range(4):
            parts.append(generator.choice(combiners)(*generator.sample(parts, 2)))
        maximum = max(dims.evaluate(parts[-1], {a: x, b: y}) for x, y in SIZES)
        assert largest_in(parts[-1], {a: (1, 4), b: (1, 9)}) == maximum, parts[-1]
