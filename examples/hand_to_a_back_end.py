"""Hand a model's dense layers to another engine, which is built once for the largest batch. Fuseline runs the rest.

onnxruntime stands for an accelerator that takes only fixed shapes. The example also needs torch.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import fuseline
from fuseline import ir


class Ranker(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = torch.nn.Embedding(1000, 32)
        self.layers = torch.nn.Sequential(torch.nn.Linear(48, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def forward(self, history: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([self.items(history).mean(1), features], 1)).softmax(1)


def is_supported(node: ir.Node) -> bool:
    return node.kind in ("aten::linear", "aten::relu") and ir.largest_shape(node.output) is not None


def build(group: ir.Node) -> Callable[..., list[np.ndarray]]:
    """An engine for the group, at the largest shapes that it can be given."""
    largest = [np.zeros(ir.largest_shape(value), value.type.dtype) for value in group.inputs]
    print(f"Building {ir.group_name(group)} for {[x.shape for x in largest]}")
    with tempfile.TemporaryDirectory() as folder:
        fuseline.load(group.subgraph).export_onnx(path := Path(folder) / "group.onnx", tuple(largest))
        session = onnxruntime.InferenceSession(path)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        padded = (np.concatenate([x, room[len(x) :]]) for x, room in zip(arrays, largest, strict=True))
        feed = {port.name: x for port, x in zip(session.get_inputs(), padded, strict=True)}
        return [y[: len(arrays[0])] for y in session.run(None, feed)]

    return run


def main(folder: Path) -> None:
    module = Ranker().eval().requires_grad_(False)
    torch.jit.script(module).save(folder / "ranker.pt")
    passes = [lambda graph: ir.partition(graph, is_supported, build)]
    model = fuseline.load(folder / "ranker.pt", bounds={"batch": 16}, strict=True, passes=passes)
    for batch in 1, 16, 5:
        history, features = torch.randint(1000, (batch, 20)), torch.randn(batch, 16)
        np.testing.assert_allclose(model(history, features), module(history, features), atol=1e-6)
    print(f"It matches eager PyTorch. {model.stats.custom_ops}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
