"""Scripts that spend their time on lists, dictionaries and objects, beside TorchScript on one thread.

python benchmarks/scripts.py
"""

import io
import warnings
from functools import partial

import torch
from torch import Tensor, nn

import fuseline


class Guess:
    def __init__(self, tokens: list[int], score: float, state: Tensor):
        self.tokens, self.score, self.state = tokens, score, state

    def __lt__(self, other: "Guess") -> bool:
        return self.score > other.score


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(50, 32), nn.GRUCell(32, 32), nn.Linear(32, 50)


class BeamSearch(Decoder):
    def forward(self, state: Tensor, width: int, steps: int) -> list[int]:
        beams = [Guess([1], 0.0, state)]
        for _ in range(steps):
            longer: list[Guess] = []
            for beam in beams:
                after = self.cell(self.embed(torch.tensor([beam.tokens[-1]])), beam.state)
                scores, tokens = self.head(after).log_softmax(-1)[0].topk(width)
                for j in range(width):
                    longer.append(Guess(beam.tokens + [int(tokens[j])], beam.score + float(scores[j]), after))  # noqa: RUF005
            longer.sort()
            beams = longer[:width]
        return beams[0].tokens


class Greedy(Decoder):
    """It reads its whole history at each step, and counts what it has said."""

    def forward(self, state: Tensor, steps: int) -> tuple[list[int], dict[int, int]]:
        tokens = [1]
        counts: dict[int, int] = {}
        while len(tokens) <= steps:
            state = self.cell(self.embed(torch.tensor(tokens)).mean(0, keepdim=True), state)
            scores = self.head(state)[0]
            token = int(scores.argmax())
            if counts.get(token, 0) >= 2:
                token = int(scores.topk(2)[1][1])
            counts[token] = counts.get(token, 0) + 1
            tokens.append(token)
        return tokens, counts


class PrefixSearch(nn.Module):
    """A CTC search, which keeps its prefixes as the keys of a dictionary."""

    def forward(self, logits: Tensor, width: int) -> list[tuple[float, str]]:
        best = [(0.0, "")]
        for frame in logits.log_softmax(-1):
            merged: dict[str, float] = {}
            for score, prefix in best:
                for letter in range(frame.size(0)):
                    text = prefix if letter == 0 else prefix + chr(96 + letter)
                    merged[text] = max(merged.get(text, -1e30), score + float(frame[letter]))
            best = [(score, text) for text, score in merged.items()]
            best.sort(reverse=True)
            best = best[:width]
        return best


class WordPieces(Decoder):
    """A tokeniser in front of a model."""

    vocabulary: dict[str, int]

    def __init__(self) -> None:
        super().__init__()
        pieces = [*"abcdefghijklmnopqrstuvwxyz", "ab", "bad", "cab", "ed", "face", "fee"]
        self.vocabulary = {piece: place for place, piece in enumerate(pieces)}

    def forward(self, text: str) -> Tensor:
        tokens: list[int] = []
        for word in text.lower().split():
            start = 0
            while start < len(word):
                end = len(word)
                while word[start:end] not in self.vocabulary:
                    end -= 1
                tokens.append(self.vocabulary[word[start:end]])
                start = end
        return self.head(self.embed(torch.tensor(tokens)).mean(0))


def _text() -> str:
    words = (torch.randint(97, 103, (int(length),)).tolist() for length in torch.randint(1, 9, (40,)))
    return " ".join("".join(map(chr, word)) for word in words)


# Each script, with what makes the arguments of a call.
SCRIPTS = {
    "beam search": (BeamSearch, lambda: (torch.randn(1, 32), 4, 20)),
    "greedy": (Greedy, lambda: (torch.randn(1, 32), 30)),
    "prefix search": (PrefixSearch, lambda: (torch.randn(20, 6), 4)),
    "word pieces": (WordPieces, lambda: (_text(),)),
}


def main() -> None:
    from engines import median_seconds
    from turns import time_ratios

    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"{'':14} {'TorchScript':>12} {'speed-up':>9} {'compilations':>13}")
    for name, (module, arguments) in SCRIPTS.items():
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(module().eval()), file)
        ours, theirs = fuseline.load(file.getvalue(), threads=1), torch.jit.load(io.BytesIO(file.getvalue()))
        for _ in range(8):
            given = arguments()
            ours(*given), theirs(*given)
        [ratio], seconds = (
            time_ratios(partial(theirs, *given), partial(ours, *given)),
            median_seconds(partial(theirs, *given), 0.2),
        )
        print(f"{name:14} {seconds * 1e3:9.2f} ms {1 / ratio:9.2f} {ours.stats.compilations:13}")


if __name__ == "__main__":
    main()
