"""TorchScript's language, against TorchScript itself."""

import enum
import math
from typing import NamedTuple, Optional

import numpy as np
import pytest
import torch
from support.scripted import assert_same, check, random, saved
from torch import Tensor, nn

import fuseline

# TorchScript reads Optional, and not the `|` form.
# ruff: noqa: UP045


class Pair(NamedTuple):
    total: Tensor
    count: int


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


@torch.jit.script
class Counter:
    def __init__(self, start: int):
        self.value = start

    def bump(self, by: int = 2) -> int:
        self.value += by
        return self.value


def scale(x, factor: float = 2.0):
    return x * factor


def test_containers_keep_their_structure():
    def function(named: dict[str, Tensor], more: list[Tensor], state: Optional[tuple[Tensor, int]]):
        total = named["a"] + torch.stack(more).sum(0)
        if state is not None:
            total = total + state[0] * state[1]
        return {"pair": Pair(total, len(more))}, [total - 1, total + 1], None, sorted(named.keys())

    named = {"b": random(2), "a": random(2, seed=1)}
    check(function, (named, [random(2)], None), (named, [random(2), random(2, seed=2)], (random(2), 3)))


def test_scalar_arithmetic_as_values_vary():
    def function(x, a: int, b: float):
        whole = [a // 3, -a % 4, a * a - 1, abs(a), min(a, 2), int(b), math.floor(b), math.ceil(b), a & 6]
        real = [a / 4, b**2, math.sqrt(abs(b)), b // 2, b % 1.5, float(a), max(b, 0.5), math.exp(b), float(round(b))]
        return x * b + a, whole, real, a > b, not bool(a)

    model = check(function, *[(random(3), a, a * 0.75 + 0.25) for a in (7, -7, 0, 5, -2, 11, 12, -13)])
    assert model.stats.compilations <= 5


def test_classes_enums_forks_and_with_blocks():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mode, self.table = Mode.MEAN, {"gain": [1.5, 2.5]}

        def forward(self, x):
            counter = Counter(3)
            counter.bump()
            with torch.no_grad():
                future = torch.jit.fork(scale, x, self.table["gain"][1])
            y = x.sum() if self.mode == Mode.SUM else x.mean()
            return torch.jit.wait(future) + y + counter.bump(by=5), self.mode.name

    assert check(Net(), random(4)).stats.compilations == 1


def test_strings_stay_on_the_host():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.embedding = {"a": 0, "b": 1}, nn.Embedding(3, 2)

        def forward(self, text: str, x):
            ids = [self.words.get(word, 2) for word in text.lower().split(" ")]
            return self.embedding(torch.tensor(ids)) + x, f"{len(ids)} words in {text.upper()}"

    model = check(Encoder(), *[(f"A b w{n}", random(2)) for n in range(40)])
    before = model.stats.compilations
    model("a B new", random(2))
    assert model.stats.compilations == before


def test_keyword_and_default_arguments():
    class Net(nn.Module):
        def forward(self, x, shift: float = 1.0, other: Optional[Tensor] = None):
            return torch.add(x, x if other is None else other, alpha=2) + shift

    model, x = fuseline.load(saved(Net())), np.ones(2, np.float32)
    assert model(x).tolist() == model(x).tolist() == [4, 4]
    assert model(other=x * 2, x=x).tolist() == [6, 6]
    assert model(x, 3).tolist() == [6, 6]
    with pytest.raises(fuseline.FuselineError, match="input 'shift' must be float, not str"):
        model(x, "1")
    with pytest.raises(fuseline.FuselineError, match="missing input 'x'"):
        model()


def test_the_models_own_message_reaches_the_caller():
    def function(x):
        if x.dim() != 1:
            raise ValueError(f"expected a vector, got {x.dim()} axes")
        assert bool((x > 0).all()), "only {positive} numbers"
        return x.log()

    model = check(function, torch.ones(2))
    with pytest.raises(fuseline.FuselineError, match="ValueError: expected a vector, got 2 axes"):
        model(torch.ones(2, 2))
    with pytest.raises(fuseline.FuselineError, match=r"only \{positive\} numbers"):
        model(-torch.ones(2))
    assert model.stats.compilations == 1


def test_print_happens_on_every_call(capsys):
    def function(x):
        print("size", x.size(), 2.0)
        return x + 1

    model = fuseline.load(saved(function), strict=True)
    model(random(2)), model(random(2))
    assert capsys.readouterr().out == "size [2] 2.\n" * 2


def test_tolist_and_item_feed_later_sizes():
    def function(x, lengths):
        counts: list[int] = lengths.tolist()
        return [part.sum() for part in x.split(counts)], x[: int(lengths.max())] * float(x.max())

    check(function, (random(6), torch.tensor([1, 5])), (random(6), torch.tensor([2, 1, 3])))


def test_hooks_run_around_forward():
    def before(module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] + 1

    def after(module, inputs: tuple[Tensor], output: Tensor):
        return output * 2

    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after)
    assert_same(fuseline.load(saved(layer))(random(2)), layer(random(2)))
    check(nn.Sequential(layer), random(2))


def test_profiler_labels_and_as_tensor():
    def function(x):
        with torch.autograd.profiler.record_function("step"):
            torch.as_tensor(x).add_(1)
        return torch.as_tensor(x, dtype=torch.float64)

    check(function, random(3))


def test_rarer_builtins():
    def function(x):
        rows, shape = x.size(0), torch.Size([3, 1, 1])
        y = nn.init.constant_(x.clone().requires_grad_(False), 2.0) + nn.init.zeros_(x.clone())
        numbers = math.factorial(rows), math.gamma(rows), math.modf(rows / 4), math.remainder(rows, 3)
        facts = x.is_leaf, x.is_signed(), x.itemsize, x.nbytes, bin(rows), oct(-rows), hex(rows)
        return y.expand(torch.broadcast_shapes(shape, x.size())), numbers, facts

    check(function, random(2, 3), random(5, 3))


@torch.jit.interface
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


def test_a_module_chosen_at_run_time():
    class Chooser(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList([nn.Linear(2, 2), nn.Tanh()])
            self.heads = nn.ModuleDict({"a": nn.ReLU(), "b": nn.Linear(2, 1)})

        def forward(self, x, place: int, name: str):
            stage: Stage = self.stages[place]
            head: Stage = self.heads[name]
            return head.forward(stage.forward(x))

    check(Chooser(), (random(2), 0, "a"), (random(2), 1, "b"), (random(2), 0, "b"))
