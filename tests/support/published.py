"""Inputs that are made from published models, which are downloaded."""

import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from support.onnx_models import session

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = (Path(__file__).parents[2] / "benchmarks" / "speech.txt").read_text(encoding="utf-8").splitlines()[-1]


def smollm2(precision, folder):
    """The folder that onnxruntime-genai's builder writes."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    options = ["-p", precision, "-e", "cpu", "-o", folder / precision, "-c", folder / "download"]
    subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return folder / precision


def speech(path):
    """A WAV file in which a Piper voice says "She missed the last train and walked home along the canal"."""
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    ids = np.int64([[n for sign in f"^_{'_'.join(PHONEMES)}_$" for n in config["phoneme_id_map"][sign]]])
    feed = {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}
    audio = session(hf_hub_download(*VOICE)).run(None, feed)[0].ravel()
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((audio / np.abs(audio).max() * 30000).astype("<i2").tobytes())
    return path
