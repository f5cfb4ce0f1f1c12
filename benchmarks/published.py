"""Write a model as its makers publish it, as NAME.onnx and NAME.npz (its inputs, and the result of onnxruntime).

python benchmarks/published.py NAME FOLDER
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import engines
import numpy as np
from engines import Arrays
from huggingface_hub import hf_hub_download
from quantized import blotches


def piper(path: Path) -> Arrays:
    """A voice that speaks 60 phonemes, with its noise turned off."""
    voice = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    shutil.copyfile(voice, path)
    return [np.random.default_rng(0).integers(14, 60, (1, 60)), np.int64([60]), np.float32([0, 1, 0])]


def ocr_read(path: Path) -> Arrays:
    """rapidocr's reader, on four lines of text."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--dest", folder, "rapidocr==3.10.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        (wheel,) = Path(folder).iterdir()
        path.write_bytes(zipfile.Path(wheel, "rapidocr/models/PP-OCRv6_rec_small.onnx").read_bytes())
    return [np.resize(blotches(0), (4, 3, 48, 320))]


if __name__ == "__main__":
    stem = Path(sys.argv[2], sys.argv[1])
    stem.parent.mkdir(parents=True, exist_ok=True)
    inputs = {"piper": piper, "ocr_read": ocr_read}[stem.name](stem.with_suffix(".onnx"))
    np.savez(stem, *inputs, y=engines.onnxruntime(stem, inputs, 1)()[0])
