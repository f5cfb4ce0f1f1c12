"""Each program in examples/ runs as a user would run it."""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from support import libraries, published
from support.small_models import Dense

EXAMPLES = Path(__file__).parents[2] / "examples"
# The packages that each needs, and what it must print.
EXPECTED = {
    "chat.py": (("onnxruntime_genai", "tokenizers"), r"\AThe capital of France is Paris\.\n.*Rome"),
    "classify_table.py": (
        ("pandas", "skl2onnx"),
        r"Labels agree with scikit-learn on 500 of 500 rows\nOne customer: \w+",
    ),
    "custom_rewrite.py": ((), r"(?s)%y : Float\(4, 8\) = aten::silu\(%h\).*Rewrites: 1\."),
    "detect_voice.py": (("silero_vad",), r"\ASpeech from 0\.[5-7]\d s to 1\.[3-7]\d s\n\Z"),
    "embed.py": (("torch",), r"(?s)It matches eager PyTorch.*The output has shape \(1, 10\)"),
    "embed_sentences.py": (("huggingface_hub", "tokenizers"), r"rise\?': Let the dough.*\n.*two shapes: 1"),
    "first_model.py": ((), "matches ONNX's reference evaluator"),
    "hand_to_a_back_end.py": (("torch", "onnxruntime"), r"\ABuilding \w+ for \[\(16, 48\)\]\nIt matches .*calls=3"),
    "numpy_only.py": ((), r"\AThe output has shape \(5, 16\), and its largest element is at \d+\n\Z"),
    "own_convolution.py": (("torch", "transformers"), r"Replaced 5 convolutions .*\nIt matches .*calls=5"),
    "score_with_ray.py": (("ray",), "Scored 10000 rows"),
    "torchscript_to_onnx.py": (("torch", "onnxruntime"), "matches PyTorch on 40 steps"),
    "transcribe.py": (("huggingface_hub", "tokenizers"), r"(?i)walked home along the canal"),
}


QUESTIONS = "What is the capital of France?\nAnd of Italy?\n"


def arguments_of(name, folder):
    if name == "chat.py":
        return [published.smollm2("fp32", folder), "--temperature=0"]
    if name == "numpy_only.py":
        for place, array in enumerate(Dense().inputs()):
            np.save(folder / f"{place}.npy", array)
        return [libraries.shared_library(Dense().data, folder), "0.npy", "1.npy"]
    return [published.speech(folder / "speech.wav")] if name == "transcribe.py" else []


def test_every_example_is_listed():
    assert sorted(path.name for path in EXAMPLES.glob("*.py")) == sorted(EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_an_example(name, tmp_path):
    packages, pattern = EXPECTED[name]
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    if ((EXAMPLES / name).with_suffix(".c").exists() or name == "numpy_only.py") and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = [sys.executable, EXAMPLES / name, *arguments_of(name, tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, input=QUESTIONS, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.search(pattern, done.stdout), done.stdout


def test_the_transcriber_reads_awkward_files(tmp_path):
    pytest.importorskip("huggingface_hub"), pytest.importorskip("tokenizers")
    read_wav, path = runpy.run_path(str(EXAMPLES / "transcribe.py"))["read_wav"], tmp_path / "speech.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 48000, 0, "NONE", ""))
        file.writeframes(bytes(400))
    whole = path.read_bytes()
    for length, samples in (44 + 4, 1), (44 + 122, 10):
        path.write_bytes(whole[:length])
        assert len(read_wav(str(path))) == samples
    for content in b"", b"This is no recording.":
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=r"cannot read .* as a WAV file: \w"):
            read_wav(str(path))
