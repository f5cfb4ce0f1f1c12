"""Published TorchScript files."""

import subprocess
import sys

import pytest
import torch
from support.scripted import assert_same, random, reference_of

import fuseline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def silero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, "silero-vad"], check=True)
    return next(folder.rglob("silero_vad.jit")).read_bytes()


def speech(batch, samples, rate):
    """A warbling tone with harmonics, which the detector neither ignores nor saturates on."""
    time = torch.arange(samples) / rate
    phase = 2 * torch.pi * 140 * time + 8 * torch.sin(2 * torch.pi * 3 * time)
    return sum(torch.sin(k * phase) / k for k in range(1, 12)) * 0.2 + random(batch, samples) * 0.01


@torch.no_grad()
def test_silero_vad_streams_as_it_does_in_torch(silero):
    model, reference = fuseline.load(silero, strict=True), reference_of(silero)
    for _ in range(3):
        before = model.stats.compilations
        for batch, rate in [(1, 16000), (1, 8000), (3, 8000), (2, 16000), (1, 48000)]:
            size = 512 * rate // 16000
            for step, chunk in enumerate(speech(batch, size * 6, rate).split(size, 1)):
                assert_same(model(chunk, rate), reference(chunk, rate), 1e-4)
                if step == 3:
                    model.reset_states(), reference.reset_states()
    assert model.stats.compilations == before
    for batch, samples, rate in [(1, 4000, 16000), (2, 2560, 8000), (1, 7001, 16000)]:
        audio = speech(batch, samples, rate)
        assert_same(model.audio_forward(audio, rate), reference.audio_forward(audio, rate), 1e-4)
    with pytest.raises(fuseline.FuselineError, match="Provided number of samples is 700"):
        model(speech(1, 700, 16000), 16000)
