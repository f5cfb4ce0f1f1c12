"""What a user of optimum or sentence-transformers writes: `client.py ENGINE TASK FOLDER` saves its answers there.

The first run of a task, on onnxruntime, also exports its model into the folder.
"""

import sys
from pathlib import Path

import numpy as np

TEXTS = ["A short one.", "Tensor graphs compile to native code. " * 4, "Trois petits chats"]
MINILM, GPT2, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "openai/whisper-tiny"


def exported(model_class, name, folder, exporting=(), **options):
    if not (folder / "config.json").exists():
        model_class.from_pretrained(name, export=True, **dict(exporting)).save_pretrained(folder)
    return model_class.from_pretrained(folder, **options)


def sentences(folder):
    from sentence_transformers import SentenceTransformer

    if not (folder / "config.json").exists():
        SentenceTransformer(MINILM, backend="onnx", model_kwargs={"export": True}).save_pretrained(str(folder))
    model = SentenceTransformer(str(folder), backend="onnx")
    return [model.encode(TEXTS, batch_size=2), model.encode(TEXTS[0])]


def features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    models = (exported(ORTModelForFeatureExtraction, MINILM, folder, use_io_binding=bound) for bound in (False, True))
    return [model(**tokens).last_hidden_state for model in models]


def generation(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, answers = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>"), []
    tokens = tokenizer(["The compiler reads a graph, and", "Once"], padding=True, return_tensors="pt")
    for bound, beams in (False, 1), (True, 1), (False, 2):
        model = exported(ORTModelForCausalLM, GPT2, folder, use_io_binding=bound)
        result = model.generate(
            **tokens, max_new_tokens=8, num_beams=beams, output_logits=True, return_dict_in_generate=True
        )
        answers += [result.sequences, result.logits[-1]]
    return answers


def speech(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    time = np.arange(32000) / 16000
    voice = sum(np.sin(2 * np.pi * k * (120 * time + 20 * time**2)) / k for k in range(1, 20)) * np.sin(9 * time) / 10
    audio = AutoProcessor.from_pretrained(WHISPER)(voice, sampling_rate=16000, return_tensors="pt").input_features
    answers = []
    for bound, merged in (False, False), (True, False), (False, True):
        model = exported(
            ORTModelForSpeechSeq2Seq, WHISPER, folder / f"merged_{merged}", {"use_merged": merged}, use_io_binding=bound
        )
        tokens = model.generate(audio, min_new_tokens=8, max_new_tokens=8, language="en")
        answers += [tokens, model(audio, decoder_input_ids=tokens).logits]
    return answers


def tuned(folder):
    """The model is optimised and quantised by onnxruntime's tools, over whichever engine is in use."""
    from optimum.onnxruntime import (
        AutoOptimizationConfig,
        AutoQuantizationConfig,
        ORTModelForFeatureExtraction,
        ORTOptimizer,
        ORTQuantizer,
    )
    from transformers import AutoTokenizer

    model, own = exported(ORTModelForFeatureExtraction, MINILM, folder), folder / sys.argv[1]
    ORTOptimizer.from_pretrained(model).optimize(AutoOptimizationConfig.O2(), own / "optimized")
    ORTQuantizer.from_pretrained(model).quantize(
        AutoQuantizationConfig.avx2(is_static=False, reduce_range=True), own / "quantized"
    )
    tokens = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    models = (
        ORTModelForFeatureExtraction.from_pretrained(own / kind, file_name=f"model_{kind}.onnx")
        for kind in ("optimized", "quantized")
    )
    return [model(**tokens).last_hidden_state.mean(1) for model in models]


if __name__ == "__main__":
    engine, task, folder = sys.argv[1], globals()[sys.argv[2]], Path(sys.argv[3])
    if engine == "fuseline.onnxruntime":
        import fuseline.onnxruntime

        fuseline.onnxruntime.install()
    np.savez(folder / f"{engine}.npz", *task(folder))
    assert sys.modules["onnxruntime"].__name__ == engine
