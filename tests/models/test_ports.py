"""`Model.inputs` and `Model.outputs`."""

import pickle

import numpy as np
import torch
from support.scripted import saved
from support.small_models import Dense

import fuseline


def described(ports):
    return [(port.name, port.dtype, port.shape) for port in ports]


def test_every_model_is_of_one_class_and_states_its_ports():
    dense, x = Dense(), torch.ones(2, 16)
    dense.check(graph := fuseline.load(dense.data))
    stored, script = pickle.loads(pickle.dumps(graph)), fuseline.load(saved(torch.nn.Linear(16, 2)))
    captured = fuseline.compile(lambda features: features.sum(1), (x,))
    assert {type(model) for model in (graph, stored, script, captured)} == {fuseline.Model}
    for model in graph, stored:
        assert described(model.inputs) == [("x", np.float32, ("n", 16)), ("bias", np.float32, ("n", 16))]
        assert described(model.outputs) == [("y", np.float32, ("n", 16))]
    assert "stored code" in repr(stored)
    assert described(script.inputs) == [("input", None, None)]
    for model in captured, pickle.loads(pickle.dumps(captured)):
        assert [(port.name, port.dtype) for port in model.inputs] == [("features", np.float32)]


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = 3

    def forward(self, x):
        return x * self.inputs

    @torch.jit.export
    def outputs(self):
        return "mine"


def test_a_module_keeps_its_own_inputs_and_outputs(tmp_path):
    (path := tmp_path / "m.pt").write_bytes(saved(Named()))
    x = np.ones(2, "float32")
    (cold := fuseline.load(path))(x)
    for model in fuseline.load(path), pickle.loads(pickle.dumps(cold)), cold:
        assert (model.inputs, model.outputs()) == (3, "mine")
        model.inputs = 5
        assert model(x).tolist() == [5, 5]
