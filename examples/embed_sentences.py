"""Embed sentences with MiniLM, and find the one that is closest to a question.

Needs `pip install huggingface_hub tokenizers`, and downloads 90 MB.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fuseline

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 128
QUESTION = "How do I make bread rise?"
SENTENCES = [
    "The train to the airport leaves every twenty minutes.",
    "Let the dough rest somewhere warm, so that the yeast can work.",
    "A compiler turns source code into machine code.",
    "Owls hunt at night.",
]


def embed(model: fuseline.Model, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence: the mean of its tokens' vectors, padding left out."""
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    model = fuseline.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), bounds={"batch": 32, "seq": LONGEST})

    scores = embed(model, tokenizer, SENTENCES) @ embed(model, tokenizer, [QUESTION])[0]
    for score, sentence in zip(scores, SENTENCES, strict=True):
        print(f"{score:5.2f}  {sentence}")
    print(f"Closest to '{QUESTION}': {SENTENCES[scores.argmax()]}")
    print(f"Compilations, for two shapes: {model.stats.compilations}")


if __name__ == "__main__":
    main()
