"""Replace ResNet-50's 1x1 convolutions over small images by a C function, and run the result.

It needs torch, transformers and a C compiler.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import ResNetForImageClassification

import fuseline
from fuseline import ir

CONVOLUTION = """
graph(%x, %w, %b, %stride, %pad, %dilation, %transposed, %more, %groups, %p, %q, %r, %s):
  %y = aten::_convolution(%x, %w, %b, %stride, %pad, %dilation, %transposed, %more, %groups, %p, %q, %r, %s)
  return (%y)
"""


def suits_it(x: ir.Value, w: ir.Value, b: ir.Value, y: ir.Value) -> bool:
    """The types are those of the call that was profiled. Equal images rule out a stride and padding."""
    is_pointwise = w.type.shape[1:] == (x.type.shape[1], 1, 1) and x.type.shape[2:] == y.type.shape[2:]
    return is_pointwise and str(b.type) == "NoneType" and x.type.shape[2] <= 7


def use_own_convolution(graph: ir.Graph) -> None:
    rule = ir.Rule(CONVOLUTION, lambda x, w: ir.op.my.pointwise(x, w), condition=suits_it)
    print(f"Replaced {ir.rewrite(graph, [rule])} convolutions for {graph.inputs[0].type}")


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images).logits


def main(folder: Path) -> None:
    source, library = Path(__file__).with_suffix(".c"), folder / "own_convolution.so"
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
    module, images = Logits().eval().requires_grad_(False), torch.randn(1, 3, 224, 224)
    torch.jit.trace(module, images).save(folder / "resnet50.pt")

    operators = {"my::pointwise": ctypes.CDLL(str(library)).pointwise}
    model = fuseline.load(folder / "resnet50.pt", strict=True, passes=[use_own_convolution], operators=operators)
    np.testing.assert_allclose(model(images), module(images), atol=1e-4)
    print(f"It matches eager PyTorch. {model.stats.custom_ops}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
