"""Models and operators for the tests of passes, custom operators and back ends."""

import ctypes

import numpy as np
import torch

from fuseline import ir


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.POINTER(ctypes.c_float)),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def array(self):
        return np.ctypeslib.as_array(self.data, tuple(self.shape[: self.ndim]))


c_operator = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(DLTensor), ctypes.POINTER(DLTensor))


def leaky(x):
    """It stands for ReLU, so a result shows that it ran."""
    return np.maximum(x, x / 2)


@c_operator
def leaky_in_c(inputs, outputs):
    outputs[0].array()[...] = leaky(inputs[0].array())
    return 0


def use_leaky(graph):
    patterns = lambda x: ir.op.aten.relu(x), lambda x: ir.op.aten.relu_(x), lambda x: ir.op.onnx.Relu(x)
    ir.rewrite(graph, [ir.Rule(pattern, lambda x: ir.op.my.leaky(x)) for pattern in patterns])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8)
        self.act, self.head = torch.nn.ReLU(), torch.nn.Linear(8, 5)

    def forward(self, x):
        h = self.act(self.norm(self.conv(x)))
        return self.head(self.act(h.flatten(2).mean(2) - 0.25))


class Recurrent(torch.nn.Module):
    """It has a loop, a buffer that is written in place, and attributes that are assigned."""

    def __init__(self):
        super().__init__()
        self.cell, self.act, self.calls = torch.nn.Linear(4, 4), torch.nn.ReLU(), 0
        self.register_buffer("state", torch.zeros(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, xs):
        h = self.state
        for step in range(xs.size(0)):
            h = self.act(self.cell(h) + xs[step])
        self.state = h
        self.total.add_(h)
        self.calls += 1
        return self.total * self.calls


def frozen(module):
    return module.eval().requires_grad_(False)


def made_leaky(module):
    module.act = torch.nn.LeakyReLU(0.5)
    return module


def kinds(graph):
    return [node.kind for node in graph.walk()]


def assert_typed(graph):
    graph.verify()
    for value in (value for node in graph.walk() for value in node.outputs):
        assert str(value.type) != "Tensor" and "*," not in str(value.type), f"{value} has no type in\n{graph}"


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
