"""Find speech in a stream of audio with Silero's TorchScript model, without importing PyTorch.

Needs `pip install --no-deps silero-vad`, for the model's file. Give it a 16-bit mono WAV file at 8 or 16 kHz, or
nothing, and it makes up two seconds of silence with a spoken-sounding vowel in the middle.
"""

import argparse
import wave
from collections.abc import Iterator
from importlib.metadata import distribution

import numpy as np

import fuseline

CHUNK_SECONDS = 0.032  # What the model takes at a time.
STARTS_ABOVE, ENDS_BELOW = 0.5, 0.35
PAUSE_SECONDS = 0.25  # Anything shorter does not end a stretch of speech.


def read_wav(path: str) -> tuple[np.ndarray, int]:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2) or file.getframerate() not in (8000, 16000):
            raise SystemExit(f"{path} must be 16-bit mono, at 8 or 16 kHz")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return samples / np.float32(2**15), file.getframerate()


def made_up_voice(rate: int = 16000) -> tuple[np.ndarray, int]:
    """The harmonics of a falling pitch, shaped by three resonances that glide from "ah" to "ee"."""
    time = np.linspace(0, 1, rate)
    pitch = 150 - 40 * time
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    resonances = 730 - 430 * time, 1100 + 1100 * time, 2450 + 500 * time
    voice = sum(
        np.sin(harmonic * phase) / harmonic / (1 + ((harmonic * pitch - resonance) / 80) ** 2)
        for harmonic in range(1, 40)
        for resonance in resonances
    )
    return np.pad(voice * np.sin(np.pi * time) ** 0.5, rate // 2).astype(np.float32), rate


def speech(model: fuseline.Model, audio: np.ndarray, rate: int) -> Iterator[tuple[float, float]]:
    """When each stretch of speech starts and ends. The model carries its state from one chunk to the next."""
    model.reset_states()
    size, start, end = round(rate * CHUNK_SECONDS), None, 0
    for offset in range(0, len(audio) - size + 1, size):
        probability = model(audio[offset : offset + size], rate).item()
        if start is None and probability > STARTS_ABOVE:
            start = offset
        if probability >= ENDS_BELOW:
            end = offset + size
        elif start is not None and offset - end > rate * PAUSE_SECONDS:
            yield start / rate, end / rate
            start = None
    if start is not None:
        yield start / rate, end / rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?")
    path = parser.parse_args().wav
    audio, rate = read_wav(path) if path else made_up_voice()
    model = fuseline.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"), threads=1)
    for start, end in speech(model, audio, rate):
        print(f"Speech from {start:.2f} s to {end:.2f} s")


if __name__ == "__main__":
    main()
