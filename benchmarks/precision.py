"""What `precision="int8"` gains over float32, and what it costs in accuracy on real text and photographs.

    python benchmarks/precision.py [accuracy] [speed]

The exit status is 1 if a sentence's embedding falls to a cosine of 0.99, or a photograph changes its top class.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
from engines import read_case
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from quantized import MINILM
from race import MODELS, exported
from tokenizers import Tokenizer
from turns import time_ratios

import fuseline

LEAST_COSINE = 0.99
SENTENCES = [
    "Rain.",
    "cheap flights to Lisbon in March",
    "How do I reset the password on my router?",
    "The bakery on the corner sells out of rye bread before nine.",
    "She missed the last train and walked home along the canal.",
    "Quarterly revenue rose 4.2% to $318 million, short of what analysts had expected.",
    "Take one tablet twice a day with food, and do not drive if you feel drowsy.",
    "The tenant shall give two months' written notice before leaving the premises.",
    "TypeError: 'NoneType' object is not subscriptable, at line 42 of parser.py",
    "Honestly the worst headphones I've ever owned, the left side died within a week!!",
    "Glaciers carve wide valleys because the ice drags rock along its whole bed.",
    "A header in the ninetieth minute sent the visitors through to the final.",
    "Fry the onions slowly until they turn golden, then stir in the cumin and the lentils.",
    "Wo ist der nächste Bahnhof?",
    "My grandmother kept bees for forty years, and although she could no longer lift the hives by the end, she still "
    "went down the garden every morning to listen to them, and could tell from the sound whether they would swarm.",
    "The committee met on Tuesday to review the flood defences. Engineers reported that two of the five pumps had "
    "failed in the winter. Members voted to replace both, and asked for a survey of the sea wall by the autumn.",
]
PHOTOGRAPHS = [
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png", "coins.png"),
    *("grass.png", "gravel.png", "hubble_deep_field.jpg", "moon.png", "motorcycle_left.png", "rocket.jpg"),
]
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def both_precisions(path: Path | str) -> list[fuseline.Model]:
    return [fuseline.load(path, strict=True, precision=precision) for precision in (None, "int8")]


def keeps_embeddings() -> bool:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(SENTENCES)
    ids, mask = np.int64([each.ids for each in encodings]), np.int64([each.attention_mask for each in encodings])
    exact, fast = (
        (model(ids, mask, np.zeros_like(ids)) * mask[..., None]).sum(1)
        for model in both_precisions(hf_hub_download(MINILM, "onnx/model.onnx"))
    )
    cosines = (exact * fast).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(fast, axis=1)
    print(f"minilm    cosine over {len(cosines)} sentences: least {cosines.min():.4f}, mean {cosines.mean():.4f}")
    return bool(cosines.min() > LEAST_COSINE)


def photograph(name: str) -> np.ndarray:
    """The middle of one of scikit-image's pictures, as ImageNet's classifiers take it."""
    path = metadata.distribution("scikit-image").locate_file(f"skimage/data/{name}")
    with Image.open(str(path)) as image:
        middle = ImageOps.crop(ImageOps.fit(image.convert("RGB"), (256, 256)), 16)
    pixels = (np.asarray(middle, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def keeps_classes() -> bool:
    models, kept = both_precisions(f"{exported('resnet50', MODELS)}.onnx"), 0
    for name in PHOTOGRAPHS:
        exact, fast = (model(photograph(name))[0] for model in models)
        kept += exact.argmax() == fast.argmax()
        second, first = np.sort(exact)[-2:]
        print(
            f"resnet50  {name:22} class {exact.argmax():3} in float32, by {first - second:.2f}, and {fast.argmax():3} "
            f"in int8. Logits move by at most {abs(fast - exact).max():.2f}"
        )
    print(f"resnet50  keeps its top class on {kept} of {len(PHOTOGRAPHS)} photographs")
    return kept == len(PHOTOGRAPHS)


def report_speed(name: str) -> None:
    stem = exported(name, MODELS)
    exact, fast = (partial(model, *read_case(stem)[0]) for model in both_precisions(f"{stem}.onnx"))
    print(f"{name:9} int8 runs at {time_ratios(fast, exact)[0]:.2f}x the speed of float32", flush=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["accuracy", "speed"]
    if not {*parts} <= {"accuracy", "speed"}:
        sys.exit(__doc__)
    checks = [keeps_embeddings(), keeps_classes()] if "accuracy" in parts else []
    if "speed" in parts:
        for workload in "minilm", "resnet50":
            report_speed(workload)
    sys.exit(not all(checks))
