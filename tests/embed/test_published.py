"""Published models through `examples/embed.c`, against the same files in Python."""

from importlib import metadata

import numpy as np
import onnx
import pytest
from support import libraries
from support.exported import workload
from support.onnx_models import assert_same, floats

import fuseline

pytestmark = [pytest.mark.slow, libraries.needs("cc")]


@pytest.mark.parametrize("file", ["resnet50.pt", "resnet50_int8.onnx"])
def test_resnet50_with_every_level(file, tmp_path):
    name, _, suffix = file.partition(".")
    path, x = workload(name).with_suffix(f".{suffix}"), floats(1, 3, 224, 224)
    program = libraries.program(path, tmp_path, "--shape", "1x3x224x224", target=None)
    assert_same(libraries.call_embed([program], x), [fuseline.load(path)(x).ravel()], 1e-5)
    assert program.stat().st_size < 1.5 * path.stat().st_size  # Winograd's weights are stored beside the plain ones.


def test_mobilenet_is_little_larger_than_its_weights(tmp_path):
    path = workload("mobilenet_v2").with_suffix(".onnx")
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in onnx.load(path).graph.initializer)
    assert libraries.program(path, tmp_path).stat().st_size <= weights + 2e6


def test_a_quantised_encoder_at_other_sizes(tmp_path):
    path = workload("minilm_int8").with_suffix(".onnx")
    library, model = libraries.Model(libraries.shared_library(path, tmp_path), inputs=3), fuseline.load(path)
    for shape in (1, 1), (3, 17), (1, 512):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        inputs = ids, np.ones_like(ids), np.zeros_like(ids)
        assert_same(library(*inputs), [model(*inputs)], 1e-5)
    with pytest.raises(ValueError, match=r"input 'input_ids' does not fit the model: with sequence_length=513"):
        library(*[np.ones((1, 513), np.int64)] * 3)


def test_silero_vad_keeps_its_state(tmp_path):
    pytest.importorskip("silero_vad")
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    options = "sr=16000", "--shape", "x=1x512", "--max-batch", 4
    program, chunk = libraries.program(path, tmp_path, *options, target=None), floats(1, 512) / 4
    assert_same(libraries.call_embed([program], chunk), [fuseline.load(path)(chunk, 16000).ravel()])
    libraries.run("cc", "-shared", "model.o", "-lpthread", "-o", "model.so", cwd=tmp_path)
    library, model, results = libraries.Model(tmp_path / "model.so"), fuseline.load(path), []
    for batch in 1, 1, 1, 3, 3, 3, 1, 1, 4, 4:
        results.append(expected := model(x := np.tile(chunk, (batch, 1)), 16000))
        assert_same(library(x), [expected])
        with pytest.raises(ValueError, match="input 'x' has size 256"):
            library(x[:, :256])
    assert results[0] != results[1] != results[2]
