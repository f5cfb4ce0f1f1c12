from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from support.onnx_models import assert_same, check_against_onnxruntime, floats, run_oracle, session

import fuseline

pytestmark = pytest.mark.slow


def download(repository, name):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)


def installed(package, name):
    try:
        return str(distribution(package).locate_file(name))
    except ModuleNotFoundError:
        pytest.skip(f"{package} is not installed")


def integers(limit, *shape):
    return np.random.default_rng(shape).integers(1, limit, shape)


def tokens(*shape):
    return [integers(3000, *shape), np.ones(shape, np.int64), np.zeros(shape, np.int64)]


def test_minilm_compiles_once():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert check_against_onnxruntime(path, tokens(1, 5), tokens(2, 300), tokens(3, 1)).stats.compilations == 1


def test_quantized_minilm():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model, oracle = fuseline.load(path, strict=True), session(path)
    cosines = []
    for call in (tokens(1 + length % 2, length) for length in range(9, 40, 3)):
        ours, theirs = (y.mean(1).ravel() for y in (model(*call), run_oracle(oracle, call)[0]))
        cosines.append(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
    # One rounding that tips over sets every later layer's off. onnxruntime's own levels of optimisation differ as much.
    assert np.median(cosines) > 0.999
    assert min(cosines) > 0.99


def test_piper_voice():
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    calls = [[integers(100, 1, count), np.array([count]), np.float32([0, 1, 0])] for count in (12, 17)]
    assert check_against_onnxruntime(path, *calls, tolerance=1e-3).stats.compilations == 1


def test_magika():
    path = installed("magika", "magika/models/standard_v3_3/model.onnx")
    check_against_onnxruntime(path, *([integers(256, batch, 2048).astype(np.int32)] for batch in (1, 3)))


def test_silero_vad():
    calls = [
        [floats(n, size), floats(2, n, 128), np.array(rate)] for n, size, rate in ((1, 576, 16000), (3, 288, 8000))
    ]
    check_against_onnxruntime(installed("silero-vad", "silero_vad/data/silero_vad.onnx"), *calls)


def test_exported_silero_vad_streams(tmp_path):
    path = installed("silero-vad", "silero_vad/data/silero_vad.jit")
    fuseline.load(path).export_onnx(tmp_path / "vad.onnx", (floats(1, 512), 16000), dynamic={"x": {0: "batch"}})
    oracle, eager = session(tmp_path / "vad.onnx"), torch.jit.load(path)
    state = [np.zeros([2 if size == "batch" else size for size in p.shape], "f") for p in oracle.get_inputs()[1:]]
    for seed in range(6):
        chunk = floats(2, 512, seed=seed) * 0.1
        y, *state = run_oracle(oracle, [chunk, *state])
        assert_same(y, [eager(torch.from_numpy(chunk), 16000).detach().numpy()])


def test_silero_vad_as_a_stream():
    path = installed("silero-vad", "silero_vad/data/silero_vad.onnx")
    stream, oracle, state = fuseline.load(path, strict=True).stream({"state": "stateN"}), session(path), 0
    for seed in range(4):
        chunk, rate = floats(3, 576, seed=seed), np.array(16000)
        y, state = run_oracle(oracle, [chunk, state + np.zeros((2, 3, 128), np.float32), rate])
        assert_same(stream(chunk, rate), [y])


def test_whisper_as_a_stream():
    path, heard = download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"), floats(2, 1500, 384)
    model, oracle = fuseline.load(path, strict=True), session(path)
    stream, names = model.stream(), [port.name for port in model.inputs if port.name.startswith("past")]
    past = dict.fromkeys(names, np.zeros((2, 6, 0, 64), np.float32))
    for step, count in enumerate((4, 1, 1)):
        feed = {"input_ids": integers(9000, 2, count) + step, "encoder_hidden_states": heard}
        logits, *present = oracle.run(None, feed | past | {"use_cache_branch": np.array([step > 0])})
        past |= {name: x for name, x in zip(names, present, strict=False) if x.size}
        assert_same(stream(**feed)[0], [logits])
    assert (stream.length, model.stats.compilations) == (6, 2)
