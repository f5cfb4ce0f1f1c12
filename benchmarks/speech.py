"""Race Whisper-tiny, from audio features to tokens, on a paragraph that a Piper voice reads aloud.

    python benchmarks/speech.py

onnxruntime and Fuseline run the same files, as optimum exported them. The exit status is 1 if their tokens differ.
CTranslate2 enters, in float32, after `pip install ctranslate2`.
"""

from __future__ import annotations

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from race import MODELS, SETTLE_SECONDS
from tokenizers import Tokenizer

import fuseline
from fuseline.system import usable_cores

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from transcribe import END, LONGEST, PROMPT, RATE, REPO, features

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = Path(__file__).with_name("speech.txt").read_text(encoding="utf-8").splitlines()  # In phonemes.
ROUNDS = 7
Transcribe = Callable[[np.ndarray], list[int]]

tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
FIRST, LAST = tokenizer.encode(PROMPT, add_special_tokens=False).ids, tokenizer.token_to_id(END)
FILES = [hf_hub_download(REPO, f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]


def spoken() -> np.ndarray:
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    voice, ids, pieces = onnxruntime.InferenceSession(hf_hub_download(*VOICE)), config["phoneme_id_map"], []
    for sentence in SENTENCES:
        phonemes = np.int64([[number for sign in f"^{'_'.join(['', *sentence, ''])}$" for number in ids[sign]]])
        feed = {"input": phonemes, "input_lengths": np.int64([phonemes.size]), "scales": np.float32([0, 1, 0])}
        pieces.append(np.pad(voice.run(None, feed)[0].ravel(), (0, 6000)))
    audio = np.concatenate(pieces)
    count = len(audio) * RATE // config["audio"]["sample_rate"]
    return np.fft.irfft(np.fft.rfft(audio, norm="forward"), count, norm="forward")


def greedy(step: Callable[[list[int]], np.ndarray]) -> list[int]:
    ids, text = FIRST, []
    while len(FIRST) + len(text) < LONGEST and (ids := [int(step(ids)[0, -1].argmax())]) != [LAST]:
        text += ids
    return text


def on_onnxruntime(threads: int) -> Transcribe:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    encoder, decoder = (onnxruntime.InferenceSession(path, options) for path in FILES)
    cached = [port for port in decoder.get_inputs() if port.name.startswith("past_key_values")]
    wanted = ["logits", *(port.name.replace("past_key_values", "present") for port in cached)]

    def step(feed: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
        logits, *present = decoder.run(wanted, feed | {"input_ids": np.int64([ids])})
        feed.update((port.name, x) for port, x in zip(cached, present, strict=True) if x.size)
        feed["use_cache_branch"] = np.array([True])
        return logits

    def transcribe(mel: np.ndarray) -> list[int]:
        [heard] = encoder.run(["last_hidden_state"], {"input_features": mel})
        feed = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in cached}
        return greedy(partial(step, feed | {"encoder_hidden_states": heard, "use_cache_branch": np.array([False])}))

    return transcribe


def on_fuseline(threads: int) -> Transcribe:
    encoder, decoder = (fuseline.load(path, threads=threads, strict=True) for path in FILES)

    def transcribe(mel: np.ndarray) -> list[int]:
        heard, stream = encoder(mel)[0], decoder.stream()
        return greedy(lambda ids: stream(np.int64([ids]), heard)[0])

    return transcribe


def on_ctranslate2(threads: int) -> Transcribe:
    import ctranslate2

    if not (folder := MODELS / "whisper-tiny-ct2").exists():
        ctranslate2.converters.TransformersConverter("openai/whisper-tiny").convert(str(folder))
    model = ctranslate2.models.Whisper(str(folder), compute_type="float32", intra_threads=threads)
    options = {"beam_size": 1, "suppress_blank": False, "suppress_tokens": []}
    return lambda mel: model.generate(ctranslate2.StorageView.from_array(mel), [FIRST], **options)[0].sequences_ids[0]


def main() -> bool:
    mel, starts = features(spoken()), {"onnxruntime": on_onnxruntime, "fuseline": on_fuseline}
    starts |= {"ctranslate2": on_ctranslate2} if importlib.util.find_spec("ctranslate2") else {}
    engines = {name: start(usable_cores()) for name, start in starts.items()}
    tokens, seconds = {name: engine(mel) for name, engine in engines.items()}, {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, engine in engines.items():
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            engine(mel)
            seconds[name].append(time.perf_counter() - began)
    print(f"{len(tokens['fuseline'])} tokens:{tokenizer.decode(tokens['fuseline'])}")
    for name, times in seconds.items():
        speed = statistics.median(np.divide(seconds["onnxruntime"], times))
        verdict = "the same tokens" if tokens[name] == tokens["onnxruntime"] else "OTHER TOKENS"
        print(f"{name:12} {statistics.median(times) * 1e3:5.0f} ms  {speed:.2f}x onnxruntime, with {verdict}")
    return tokens["fuseline"] == tokens["onnxruntime"]


if __name__ == "__main__":
    sys.exit(not main())
