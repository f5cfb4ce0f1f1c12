"""Write down English speech with Whisper, without PyTorch.

Needs `pip install huggingface_hub tokenizers`, and a 16-bit WAV file. It is cut into pieces of 30 seconds.
"""

import argparse
import wave

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fuseline

REPO = "Xenova/whisper-tiny"
RATE, PIECE, WINDOW, HOP, BANDS = 16000, 30 * 16000, 400, 160, 80
PROMPT, END = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>", "<|endoftext|>"
LONGEST = 448  # The decoder has no more positions.


def read_wav(path: str) -> np.ndarray:
    """As one channel, at Whisper's rate."""
    try:
        with wave.open(path) as file:
            channels, width, rate, frames, *_ = file.getparams()
            data = file.readframes(frames)
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"cannot read {path} as a WAV file: {str(error) or 'it is too short'}") from None
    frames = len(data) // (channels * width)  # A recording that was cut off has fewer than its header says.
    if width != 2 or not frames or not rate:
        raise SystemExit(f"{path} must hold 16-bit samples")
    samples = np.frombuffer(data, "<i2", frames * channels).reshape(frames, channels).mean(1)
    count = max(round(frames * RATE / rate), 1)
    return np.fft.irfft(np.fft.rfft(samples / 2**15, norm="forward"), count, norm="forward")


def features(audio: np.ndarray) -> np.ndarray:
    """The log-mel spectrogram of one piece. Its scale is linear up to 1 kHz, which is 15 mels, and then logarithmic."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    hertz, corners = np.fft.rfftfreq(WINDOW, 1 / RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = np.array([np.interp(hertz, band, [0, 2 / (band[2] - band[0]), 0]) for band in corners])
    padded = np.pad(np.pad(audio, (0, PIECE - len(audio))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP] * np.hanning(WINDOW + 1)[:-1]
    levels = np.log10(np.maximum(filters @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav")
    audio = read_wav(parser.parse_args().wav)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    encoder = fuseline.load(hf_hub_download(REPO, "onnx/encoder_model.onnx"))
    stream = fuseline.load(hf_hub_download(REPO, "onnx/decoder_model_merged.onnx")).stream(max_length=LONGEST)
    for start in range(0, len(audio), PIECE):
        heard, *_ = encoder(features(audio[start : start + PIECE]))
        stream.reset()
        ids, text = tokenizer.encode(PROMPT, add_special_tokens=False).ids, []
        while stream.length < LONGEST and ids != [tokenizer.token_to_id(END)]:
            logits, *_ = stream(input_ids=[ids], encoder_hidden_states=heard)
            text += (ids := [int(logits[0, -1].argmax())])
        print(tokenizer.decode(text).strip())


if __name__ == "__main__":
    main()
