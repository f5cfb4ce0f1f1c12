"""Published packages and files, unedited, on Fuseline and on onnxruntime."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fuseline

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys

def magika(folder):
    import magika, numpy
    identify = magika.Magika().identify_path
    results = [identify(path) for path in (json.__file__, numpy.__file__, sys.executable, folder + "/config.json")]
    return [[result.score, sum(result.output.label.encode())] for result in results]

def silero_vad(folder):
    import silero_vad, torch
    time = torch.arange(24000) / 16000
    voice = sum(torch.sin(6.283 * k * (120 * time + 20 * time**2)) / k for k in range(1, 20))
    model, audio = silero_vad.load_silero_vad(onnx=True), 0.1 * voice * torch.sin(9 * time).relu()
    return [model.audio_forward(audio[:: 16000 // rate], rate)[0].tolist() for rate in (16000, 8000)]

def fastembed(folder):
    import fastembed
    model = fastembed.TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder, threads=1)
    texts = ["A short one.", "Tensor graphs compile to native code. " * 4, "", "Trois petits chats"] * 2
    return [row.tolist() for workers in (None, 2) for row in model.embed(texts, batch_size=3, parallel=workers)]

if __name__ == "__main__":
    if sys.argv[1] == "fuseline.onnxruntime":
        import fuseline.onnxruntime
        fuseline.onnxruntime.install()
    answer = globals()[sys.argv[2]](sys.argv[3])
    assert sys.modules["onnxruntime"].__name__ == sys.argv[1]
    print(json.dumps(answer))
"""


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    from huggingface_hub import snapshot_download

    files = ["*.json", "onnx/model.onnx"]
    folder = tmp_path_factory.mktemp("minilm")
    shutil.copytree(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files), folder, dirs_exist_ok=True)
    shutil.copy(folder / "onnx" / "model.onnx", folder)
    return folder


@pytest.mark.parametrize("package", ["magika", "silero_vad", "fastembed"])
def test_a_package_gives_the_same_answers(package, minilm, tmp_path):
    pytest.importorskip(package)
    (program := tmp_path / "client.py").write_text(PROGRAM)
    environment = os.environ | {"FUSELINE_STRICT": "1"}
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, program, engine, package, minilm], env=environment))
        for engine in ("fuseline.onnxruntime", "onnxruntime")
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def optimized(path: Path, multi_head: bool, half: bool):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    model = optimize_model(str(path), "bert", opt_level=0, optimization_options=options)
    assert model.get_fused_operator_statistics()["MultiHeadAttention" if multi_head else "Attention"] == 6
    if half:
        model.convert_float_to_float16()
    return model.model.SerializeToString()


@pytest.mark.parametrize(("multi_head", "half"), [(False, False), (True, False), (False, True)])
def test_optimized_minilm_on_padded_batches(minilm, multi_head, half):
    file, random = optimized(minilm / "model.onnx", multi_head, half), np.random.default_rng(0)
    ours, theirs = fuseline.load(file, strict=True), onnxruntime.InferenceSession(file)
    for lengths in [9, 4, 7], [33, 1], [5]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = random.integers(1000, 20000, mask.shape) * mask
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        got, [expected] = ours(**feed), theirs.run(None, feed)
        if half:
            cosines = (got * expected).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert cosines.min() > 0.999
        else:
            np.testing.assert_allclose(got, expected, atol=1e-4)
    assert ours.stats.compilations == 1
