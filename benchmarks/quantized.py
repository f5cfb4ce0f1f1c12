"""Write a quantised workload as NAME.onnx and NAME.npz (its inputs, and the result of its float original).

python benchmarks/quantized.py NAME FOLDER
"""

from __future__ import annotations

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import engines
import numpy as np
from engines import Arrays
from race import exported

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from turns import token_feeds

MINILM = "Xenova/all-MiniLM-L6-v2"
CALIBRATION_IMAGES = 8
Original = tuple[Path, Arrays]  # The float file, and the inputs to race on.


def blotches(seed: int) -> np.ndarray:
    """An image with detail both coarse and fine. White noise would leave the deeper layers nearly idle."""
    generator, image = np.random.default_rng(seed), np.zeros((1, 3, 224, 224), np.float32)
    for side in 2, 8, 28, 56:
        squares = generator.normal(0, 0.5, (1, 3, 224 // side, 224 // side))
        image += squares.repeat(side, 2).repeat(side, 3)
    return image


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name: str) -> None:
        self.feeds = [{name: blotches(seed)} for seed in range(CALIBRATION_IMAGES)]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.feeds.pop() if self.feeds else None


def calibrated(workload: str, form: quantization.QuantFormat, path: Path) -> Original:
    """Unsigned activations, and signed weights with a scale for each channel."""
    original = exported(workload, path.parent).with_suffix(".onnx")
    quantization.quantize_static(
        original,
        path,
        Calibration(onnx.load(original).graph.input[0].name),
        quant_format=form,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return original, [blotches(CALIBRATION_IMAGES)]


def float_minilm(batch: int, length: int) -> Original:
    return Path(hf_hub_download(MINILM, "onnx/model.onnx")), list(token_feeds(batch, length).values())


def published_minilm(batch: int, length: int, path: Path) -> Original:
    """The hub's file, which quantises its activations as it runs."""
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), path)
    return float_minilm(batch, length)


def four_bit_minilm(path: Path) -> Original:
    original, inputs = float_minilm(1, 128)
    blocks = MatMulNBitsQuantizer(onnx.load(original), block_size=32, is_symmetric=True, accuracy_level=4)
    blocks.process()
    onnx.save(blocks.model.model, path)
    return original, inputs


WRITERS = {
    "resnet50_int8": partial(calibrated, "resnet50", quantization.QuantFormat.QDQ),
    "resnet50_qlinear": partial(calibrated, "resnet50", quantization.QuantFormat.QOperator),
    "mobilenet_v2_int8": partial(calibrated, "mobilenet_v2", quantization.QuantFormat.QDQ),
    "minilm_int8": partial(published_minilm, 1, 128),
    "minilm_int8_batch": partial(published_minilm, 8, 64),
    "minilm_int4": four_bit_minilm,
}


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    original, inputs = WRITERS[name](folder / f"{name}.onnx")
    expected = engines.onnxruntime(original.with_suffix(""), inputs, 1)()[0]
    np.savez(folder / f"{name}.npz", *inputs, y=expected)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
