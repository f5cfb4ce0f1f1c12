import pytest
from support.small_models import Dense


@pytest.fixture(params=["onnx", "torchscript"])
def dense(request):
    """Makes the same model, of any width, in each format."""

    def make(width=16, seed=0):
        return Dense(width, seed) if request.param == "onnx" else ScriptedDense(width, seed)

    return make


class ScriptedDense(Dense):
    @property
    def data(self):
        import torch
        from support.scripted import saved

        class Layer(torch.nn.Module):
            def __init__(self, weight):
                super().__init__()
                self.register_buffer("weight", torch.from_numpy(weight))

            def forward(self, x, bias):
                return torch.relu(x @ self.weight) + bias

        return saved(Layer(self.weight))
