"""MiniLM as it is really shipped: plain, and rewritten by onnxruntime's optimiser.

python benchmarks/minilm_files.py
"""

from __future__ import annotations

import os
from functools import partial

from huggingface_hub import hf_hub_download
from turns import time_ratios, token_feeds

import fuseline

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from onnxruntime.transformers import fusion_options, optimizer


def optimized(path: str, multi_head: bool) -> bytes:
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    return optimizer.optimize_model(path, "bert", opt_level=0, optimization_options=options).model.SerializeToString()


if __name__ == "__main__":
    plain = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    files = {"plain": plain, "Attention": optimized(plain, False), "MultiHeadAttention": optimized(plain, True)}
    models = [fuseline.load(file) for file in files.values()]
    for shape in (1, 128), (1, 16), (8, 64):
        feeds = token_feeds(*shape)
        ratios = time_ratios(*(partial(model, **feeds) for model in models))
        for name, ratio in zip(list(files)[1:], ratios, strict=True):
            print(f"{shape!s:9} {name:19} takes {ratio:.2f} times as long as the plain file", flush=True)
