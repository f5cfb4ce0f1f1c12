"""The whole way from a TorchScript file to a C program, and to a shared library that NumPy alone can call.

It needs torch, to make the file, and a C compiler.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

EXAMPLES = Path(__file__).resolve().parent


def main(folder: Path) -> None:
    def run(*command: str | Path, **options) -> bytes:
        print("$", *(Path(word).name if isinstance(word, Path) else word for word in command), flush=True)
        return subprocess.run(command, cwd=folder, check=True, **options).stdout

    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    network, images = network.eval().requires_grad_(False), torch.randn(5, 3, 32, 32)
    torch.jit.trace(network, images).save(folder / "net.pt")

    python = Path(sys.executable)
    run(python, "-m", "fuseline", "compile", "net.pt", "-o", "model.o", "--shape", "batchx3x32x32")
    run("cc", "-I.", EXAMPLES / "embed.c", "model.o", "-lpthread", "-o", "embed")
    written = run("./embed", *map(str, images.shape), input=images.numpy().tobytes(), stdout=subprocess.PIPE)
    np.testing.assert_allclose(np.frombuffer(written, np.float32).reshape(5, 10), network(images), atol=1e-5)
    print(f"It matches eager PyTorch, and the program takes {(folder / 'embed').stat().st_size // 1000} kB")

    np.save(folder / "image.npy", images[:1].numpy())
    run("cc", "-shared", "model.o", "-lpthread", "-o", "model.so")
    run(python, EXAMPLES / "numpy_only.py", "model.so", "image.npy")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
