"""The phase of a real signal's DC and Nyquist bins, taken with the atan2 that PyTorch exports."""

import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import declare, floats, make_model, node, run_oracle, session

import fuseline

ATAN2 = [
    node("Gather", ["z", "first"], ["real"], axis=-1),
    node("Gather", ["z", "second"], ["imaginary"], axis=-1),
    node("Div", ["imaginary", "real"], ["slope"]),
    node("Atan", ["slope"], ["angle"]),
    node("Add", ["angle", "pi"], ["above"]),
    node("Sub", ["angle", "pi"], ["below"]),
    node("Greater", ["imaginary", "zero"], ["is_above"]),
    node("Where", ["is_above", "above", "below"], ["left"]),
    node("Less", ["real", "zero"], ["is_left"]),
    node("Where", ["is_left", "left", "angle"], ["y"]),
]
CONSTANTS = {"first": np.int64(0), "second": np.int64(1), "pi": np.float32(np.pi), "zero": np.float32(0)}


def phase(source, x, **weights):
    """Ours and onnxruntime's."""
    model = make_model([source, *ATAN2], [declare("x", "float32", x.shape)], ["y"], **CONSTANTS, **weights)
    return fuseline.load(model.SerializeToString(), strict=True)(x), run_oracle(session(model), [x])[0]


def stft_phase(frames):
    operator = node("STFT", ["x", "length", "", "length"], ["z"])
    return [y[0] for y in phase(operator, frames.reshape(1, -1), length=np.int64(frames.shape[1]))]


@pytest.mark.parametrize("length", [15, 20, 521, 1200])
def test_negative_real_bins_have_a_phase_of_plus_pi(length):
    frames = floats(12, length)
    np.testing.assert_allclose(stft_phase(frames)[0], np.angle(np.fft.rfft(frames)), atol=1e-3)


def test_dft_has_the_same_phase():
    frames = floats(12, 20)
    ours, _ = phase(node("DFT", ["x"], ["z"], onesided=1), frames[..., None])
    np.testing.assert_allclose(ours, np.angle(np.fft.rfft(frames)), atol=1e-3)


def test_dc_bin_follows_onnxruntime_where_that_is_exact():
    ours, theirs = stft_phase(floats(12, 16))
    np.testing.assert_allclose(ours[:, :-1], theirs[:, :-1], atol=1e-3)


@pytest.mark.parametrize("length", [20, 400])
def test_a_bin_that_cancels_has_a_phase(length):
    ours, theirs = stft_phase(np.ones((12, length), np.float32) * floats(12, 1))
    assert np.isfinite(theirs).all() and np.isfinite(ours).all()


def test_silence_keeps_its_phase():
    np.testing.assert_array_equal(*stft_phase(np.zeros((2, 20), np.float32)))


def test_other_exact_zeros_keep_their_phase():
    points = np.float32([[-1, 0], [-1, -0.0], [1, 0], [0, 0], [-1, 1e-20]])
    np.testing.assert_allclose(*phase(node("Identity", ["x"], ["z"]), points), atol=1e-6)


@pytest.mark.parametrize("length", [521, 1042])
def test_pytorchs_real_bins_are_exactly_real(length):
    def angle(x):
        return torch.fft.rfft(x).angle()

    x = torch.randn(12, length)
    expected = np.angle(np.fft.rfft(x.double().numpy()))
    np.testing.assert_allclose(fuseline.compile(angle, (x,))(x), expected, atol=1e-3)


def kokoro(name):
    hub = pytest.importorskip("huggingface_hub")
    return hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx")


@pytest.mark.slow
def test_kokoro_is_as_loud_as_on_onnxruntime():
    """The signs of onnxruntime's rounding errors in the real bins reach the sound, whose level then changes threefold
    with its graph optimisations. So it gets the sign that PyTorch's phase implies, and only the level is compared.
    """
    model = onnx.load(path := kokoro("model"))
    place, stft = next((place, each) for place, each in enumerate(model.graph.node) if each.op_type == "STFT")
    is_error = np.zeros((11, 2), bool)
    is_error[[0, -1], 1] = True
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (is_error, np.float32(1e-30)), ("is_error", "tiny"))
    )
    model.graph.node.insert(place + 1, node("Where", ["is_error", "tiny", "noisy"], stft.output[:]))
    stft.output[0] = "noisy"
    loaded, oracle = fuseline.load(path, strict=True), session(model)
    for seed in range(3):
        call = np.random.default_rng(seed).integers(1, 150, (1, 12)), np.zeros((1, 256), np.float32), np.float32([1])
        ours, (theirs,) = loaded(*call), run_oracle(oracle, call)
        assert ours.shape == theirs.shape
        assert 1 / 1.5 < ours.std() / theirs.std() < 1.5


@pytest.mark.slow
def test_quantized_kokoro_agrees_with_onnxruntime_layer_by_layer():
    """One byte that rounds the other way grows into another sound, so each layer starts from onnxruntime's bytes."""
    model = onnx.load(kokoro("model_quantized"))
    quantizers = [each for each in model.graph.node if each.op_type == "DynamicQuantizeLinear"]
    forced = [name for each in quantizers for name in each.output]
    compared = [model.graph.output[0].name, *(each.input[0] for each in quantizers)]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in compared[1:] + forced)
    call = [np.int64([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 0]]), floats(1, 256) * 0.15, np.float32([1])]
    results = run_oracle(session(model), call)
    theirs, given = results[: len(compared)], results[len(compared) :]

    del model.graph.output[len(compared) :]
    for each in quantizers:
        model.graph.node.remove(each)
    model.graph.input.extend(declare(name, x.dtype, x.shape) for name, x in zip(forced, given, strict=True))
    ours = fuseline.load(model.SerializeToString(), strict=True)(*call, *given)
    errors = {
        name: np.linalg.norm(x - y) / np.linalg.norm(y) for name, x, y in zip(compared, ours, theirs, strict=True)
    }
    del errors["/decoder/decoder/generator/Concat_3_output_0"]  # The phases, which follow rounding errors.
    assert not {name: error for name, error in errors.items() if not error < 0.02}
