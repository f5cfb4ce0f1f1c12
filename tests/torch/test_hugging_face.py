"""Architectures from transformers, small and with seeded weights, through every way in."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from support.scripted import assert_same, random, saved

import fuseline
from fuseline.integrations.torch_backend import stats

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TOKENS = torch.arange(18).reshape(2, 9) * 5
ARCHITECTURES = {
    "vit": ({**SMALL, "image_size": 32, "patch_size": 8}, random(2, 3, 32, 32)),
    "wav2vec2": ({**SMALL, "conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16}, random(1, 4000)),
    "llama": ({**SMALL, "num_key_value_heads": 2, "vocab_size": 100, "use_cache": False}, TOKENS),
    "swin": ({"embed_dim": 8, "depths": [2], "num_heads": [2], "image_size": 56}, random(1, 3, 56, 56)),
    "convnext": ({"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}, random(1, 3, 32, 32)),
    "deberta-v2": ({**SMALL, "vocab_size": 100, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, TOKENS),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def exported(module, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    return file.getvalue()


ROUTES = {
    "pt": lambda module, x: fuseline.load(saved(torch.jit.trace(module, x, check_trace=False))),
    "pt2": lambda module, x: fuseline.load(exported(module, x)),
    "compile": fuseline.compile,
    "backend": lambda module, x: torch.compile(module, backend="fuseline", options={"freeze": True}),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_matches_eager(name, route, monkeypatch):
    from transformers import AutoConfig, AutoModel

    monkeypatch.setenv("FUSELINE_STRICT", "1")
    settings, x = ARCHITECTURES[name]
    module = FirstOutput(AutoModel.from_config(AutoConfig.for_model(name, **settings))).eval()
    model, before = ROUTES[route](module, x), stats.compilations
    assert_same(model(x), module(x), 1e-4)
    assert stats.compilations > before if route == "backend" else model.stats.compilations == 1


@pytest.mark.parametrize(
    ("name", "settings"), [("gpt2", {}), ("mistral", {"sliding_window": 6, "num_key_value_heads": 2})]
)
@torch.no_grad()
def test_a_causal_models_cache_goes_out_and_comes_back(name, settings):
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SMALL, vocab_size=100, **settings)).eval()
    tokens, cache = TOKENS[:1, :3], DynamicCache(config=module.config)
    model = fuseline.compile(module, {"input_ids": tokens}, strict=True)
    ours, theirs = model(input_ids=tokens), module(input_ids=tokens)
    assert type(ours) is type(theirs) and type(ours.past_key_values) is DynamicCache
    model(input_ids=tokens, past_key_values=cache)
    for length in range(4, 12):
        assert_same(ours.logits, theirs.logits, 1e-4)
        token = theirs.logits[:, -1:].argmax(-1)
        ours = model(input_ids=token, past_key_values=cache)
        theirs = module(input_ids=token, past_key_values=theirs.past_key_values)
        assert cache.get_seq_length() == ours.past_key_values.get_seq_length() == length
    assert model.stats.compilations <= 6  # A window has a few more: before, as and after it fills.

    loaded = pickle.loads(pickle.dumps(model))
    _, saved_cache = loaded(input_ids=tokens).values()
    logits = loaded(input_ids=token, past_key_values=saved_cache)["logits"]
    assert_same(logits, module(input_ids=torch.cat([tokens, token], 1)).logits[:, -1:], 1e-4)


def test_the_example_in_the_docs(monkeypatch):
    monkeypatch.setenv("FUSELINE_STRICT", "1")
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
    [code] = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "transformers" in block]
    exec(code, names := {})
    expected = names["module"].generate(names["prompt"], max_new_tokens=20, do_sample=False)
    assert names["tokens"].tolist() == expected.tolist()
    assert names["model"].stats.compilations == 3
