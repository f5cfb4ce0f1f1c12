"""Convert a TorchScript file with a loop to ONNX, and check the result in onnxruntime on sizes that it has not seen.

Needs `pip install torch onnxruntime`: one to make the file and one to check it. The conversion needs neither.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import fuseline


class Recurrent(torch.nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.read = torch.nn.Linear(features, hidden)
        self.remember = torch.nn.Linear(hidden, hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = torch.tanh(self.read(x[0]))
        for step in range(1, x.size(0)):
            state = torch.tanh(self.read(x[step]) + self.remember(state))
        return state


def main() -> None:
    module = Recurrent(features=8, hidden=16).eval()
    with tempfile.TemporaryDirectory() as folder:
        archive, converted = Path(folder, "recurrent.pt"), Path(folder, "recurrent.onnx")
        torch.jit.script(module).save(archive)

        example = np.zeros((5, 2, 8), np.float32)
        fuseline.load(archive).export_onnx(converted, (example,), dynamic={"x": {0: "steps", 1: "batch"}})

        session = onnxruntime.InferenceSession(converted)
    for steps, batch in (3, 1), (40, 7):
        x = torch.randn(steps, batch, 8)
        (result,) = session.run(None, {"x": x.numpy()})
        np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)
        print(f"onnxruntime matches PyTorch on {steps} steps and a batch of {batch}")


if __name__ == "__main__":
    main()
