"""What symbolic sizes cost: one compilation for every size, against one for each.

python benchmarks/symbolic.py
"""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from race import MODELS, exported
from turns import time_ratios, token_feeds

import fuseline


def with_sizes(model: onnx.ModelProto, sizes: dict[str, tuple[int | str, ...]]) -> bytes:
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, sizes[port.name], strict=True):
            setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
    return model.SerializeToString()


def compare(name: str, model: onnx.ModelProto, names: tuple[int | str, ...], calls: list[dict]) -> None:
    symbolic = fuseline.load(with_sizes(model, dict.fromkeys(calls[0], names)))
    for feeds in calls:
        fixed = fuseline.load(with_sizes(model, {key: array.shape for key, array in feeds.items()}))
        (ratio,) = time_ratios(partial(fixed, **feeds), partial(symbolic, **feeds))
        print(f"{name:9} {next(iter(feeds.values())).shape!s:18} symbolic takes {ratio:.2f} times as long", flush=True)


if __name__ == "__main__":
    minilm = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    compare("minilm", minilm, ("batch", "length"), [token_feeds(*shape) for shape in [(2, 40), (1, 128), (8, 13)]])
    resnet = onnx.load(exported("resnet50", MODELS).with_suffix(".onnx"))
    images = [np.ones((1, 3, *size), np.float32) for size in [(200, 260), (224, 224), (131, 97)]]
    compare("resnet50", resnet, (1, 3, "height", "width"), [{resnet.graph.input[0].name: image} for image in images])
