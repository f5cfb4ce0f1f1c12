"""Chat with a language model, without PyTorch. Each line of input is a turn, and the stream keeps the conversation.

Needs `pip install tokenizers`, and a folder with `model.onnx` and `tokenizer.json` for a model that speaks ChatML:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p fp32 -e cpu -o smollm2
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fuseline

SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


class Chat:
    def __init__(self, folder: Path, temperature: float, longest_reply: int) -> None:
        self.model = fuseline.load(folder / "model.onnx")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.stream = self.model.stream(max_length=8192)
        self.temperature, self.longest_reply, self.random = temperature, longest_reply, np.random.default_rng()
        self.unsent = self.encode(SYSTEM)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def next_token(self) -> int:
        """Feed the tokens that the model has not seen, and draw the one after them."""
        seen, total = self.stream.length, self.stream.length + len(self.unsent)
        feed = {"input_ids": [self.unsent], "attention_mask": np.ones((1, total), np.int64)}
        if any(port.name == "position_ids" for port in self.model.inputs):
            feed["position_ids"] = np.arange(seen, total)[None]
        logits = self.stream(**feed)[0, -1]
        self.unsent = []
        return int(np.argmax(logits + self.temperature * self.random.gumbel(size=logits.size)))

    def reply(self, message: str) -> Iterator[str]:
        self.unsent += self.encode(TURN.format(message))
        text = DecodeStream(skip_special_tokens=True)
        for _ in range(self.longest_reply):
            if (token := self.next_token()) == self.tokenizer.token_to_id(END):
                break
            self.unsent = [token]
            yield text.step(self.tokenizer, token) or ""
        self.unsent += self.encode(END + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--temperature", type=float, default=0.2)
    parser.add_argument("--longest-reply", type=int, default=256, help="in tokens")
    args = parser.parse_args()
    chat = Chat(args.folder, args.temperature, args.longest_reply)
    for message in sys.stdin:
        for piece in chat.reply(message.strip()):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    try:
        main()
    except fuseline.FuselineError as error:  # A folder with no model, say, or a conversation past `max_length`.
        sys.exit(f"\nerror: {error}")
