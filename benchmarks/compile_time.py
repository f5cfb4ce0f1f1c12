"""Checks that compile time is linear in a model's size, on graphs that strain the algebra, the planner and the views.

    python benchmarks/compile_time.py

Exits with 1 if ten times the size takes more than 15 times the CPU seconds.
"""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Callable

import numpy as np
import onnx
import torch

import fuseline
from fuseline.codegen.code_store import RECENT_CODE

LIMIT = 15
Case = tuple[bytes, np.ndarray]
random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32) / 8


def from_text(text: str, weights: dict[str, np.ndarray]) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def down_and_up(blocks: int) -> Case:
    """Each block halves an image of any size, doubles it again, and crops that to add it to its input."""
    body = "".join(
        f"d{n} = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(t{n}, w{n})  r{n} = Relu(d{n})  u{n} = Resize(r{n}, , twice)"
        f"  s{n} = Shape<start=2>(t{n})  c{n} = Slice(u{n}, corner, s{n}, axes)  t{n + 1} = Add(c{n}, t{n})  "
        for n in range(blocks)
    )
    weights = {f"w{n}": normal(8, 8, 3, 3) for n in range(blocks)}
    weights |= {"twice": np.float32([1, 1, 2, 2]), "corner": np.int64([0, 0]), "axes": np.int64([2, 3])}
    return from_text(f"(float[n,8,h,w] t0) => (float[?,?,?,?] t{blocks}) {{ {body} }}", weights), normal(1, 8, 33, 47)


def all_live(layers: int) -> Case:
    """Every layer's result is kept for the end."""
    body = "".join(f"p{n} = MatMul(t{n}, w{n})  t{n + 1} = Tanh(p{n})  " for n in range(layers))
    body += f"y = Concat<axis=1>({', '.join(f't{n + 1}' for n in range(layers))})"
    weights = {f"w{n}": normal(16, 16) for n in range(layers)}
    return from_text(f"(float[n,16] t0) => (float[?,?] y) {{ {body} }}", weights), normal(5, 16)


class Steps(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out, h = torch.zeros_like(x), torch.zeros_like(x[0])
        for step in range(len(x)):
            h = torch.tanh(self.layer(h) + x[step])
            out[step] = h
        return out


def unrolled(steps: int) -> Case:
    """A traced loop that writes each step into its result."""
    file, x = io.BytesIO(), normal(steps, 4, 16)
    torch.jit.save(torch.jit.trace(Steps(), torch.from_numpy(x), check_trace=False), file)
    return file.getvalue(), x


def seconds(make: Callable[[int], Case], size: int) -> float:
    model, x = make(size)
    for key in list(RECENT_CODE.items):
        RECENT_CODE.discard(key)
    start = time.process_time()
    fuseline.load(model, strict=True)(x)
    return time.process_time() - start


def main() -> int:
    ratios = []
    for make, usual in (down_and_up, 4), (all_live, 100), (unrolled, 25):
        seconds(make, 2)  # For the imports.
        small, large = seconds(make, usual), seconds(make, 10 * usual)
        ratios.append(large / small)
        print(f"{make.__name__:12} {usual:4} {small:5.2f} s   {10 * usual:5} {large:5.2f} s   ratio {ratios[-1]:.1f}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
