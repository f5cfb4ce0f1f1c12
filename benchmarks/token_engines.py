"""The engines of `tokens.py`, and the files that they read."""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

REPO, KEY_HEADS, HEAD = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 64
Step = Callable[[np.ndarray, int], np.ndarray]  # New tokens and the length so far, to the last token's logits.
Start = Callable[[], Step]  # Begins a text with an empty cache.


def build_onnx(models: Path, precision: str) -> Path:
    if not ((folder := models / f"smollm2-{precision}") / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPO, "-p", precision, "-e", "cpu"]
        options = ["-o", folder, "-c", models / "smollm2-download", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *options, "prune_lm_head=true"], check=True, capture_output=True)
    return folder


def build_gguf(folder: Path, precision: str) -> None:
    if (path := folder / "model.gguf").exists():
        return
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(REPO).float()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    narrow = gguf.GGMLQuantizationType.Q4_0 if precision == "int4" else gguf.GGMLQuantizationType.BF16
    for name, weight in model.named_parameters():
        values = weight.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not a head's halves.
            values = values.reshape(-1, 2, HEAD // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = narrow if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quants.quantize(values, kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def feeds_of(ids: np.ndarray, length: int) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}


def session(module: str, folder: Path, threads: int, longest: int) -> Start:
    api = importlib.import_module(module)
    options = api.SessionOptions()
    options.intra_op_num_threads = threads
    model = api.InferenceSession(str(folder / "model.onnx"), options)
    cached = [port.name for port in model.get_inputs() if port.name.startswith("past_key_values")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cached)]

    def start() -> Step:
        past = [np.zeros((1, KEY_HEADS, 0, HEAD), np.float32)] * len(cached)

        def step(ids: np.ndarray, length: int) -> np.ndarray:
            logits, *past[:] = model.run(wanted, feeds_of(ids, length) | dict(zip(cached, past, strict=True)))
            return logits[0, -1]

        return step

    return start


def genai(folder: Path, threads: int, longest: int) -> Start:
    import onnxruntime_genai as api

    config = api.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = api.Model(config)

    def start() -> Step:
        parameters = api.GeneratorParams(model)
        parameters.set_search_options(max_length=longest + 1)
        generator = api.Generator(model, parameters)

        def step(ids: np.ndarray, length: int) -> np.ndarray:
            generator.append_tokens(ids[0].astype(np.int32))
            return generator.get_logits()[0, -1]

        return step

    return start


def llama(folder: Path, threads: int, longest: int) -> Start:
    import llama_cpp as api

    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(folder / "model.gguf"), api.llama_model_default_params())
    parameters = api.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = longest
    parameters.n_threads = parameters.n_threads_batch = threads
    context = api.llama_init_from_model(model, parameters)
    words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def step(ids: np.ndarray, length: int) -> np.ndarray:
        tokens = (api.llama_token * ids.size)(*ids[0])
        if api.llama_decode(context, api.llama_batch_get_one(tokens, ids.size)):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (words,))

    def start() -> Step:
        api.llama_memory_clear(api.llama_get_memory(context), True)
        return step

    return start


def stream(folder: Path, threads: int, longest: int) -> Start:
    import fuseline

    model = fuseline.load(folder / "model.onnx", threads=threads, strict=True)

    def start() -> Step:
        text = model.stream()  # Keeps the cache, in place.
        return lambda ids, length: text(**feeds_of(ids, length))[0, -1]

    return start


ENGINES: dict[str, Callable[[Path, int, int], Start]] = {
    "onnxruntime": partial(session, "onnxruntime"),
    "genai": genai,
    "llama_cpp": llama,
    "fuseline": stream,
    "fuseline_session": partial(session, "fuseline.onnxruntime"),
}
