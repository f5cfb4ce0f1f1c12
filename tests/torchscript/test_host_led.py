"""Scripts that spend their time on lists, dictionaries and objects."""

import sys
from typing import NamedTuple

import pytest
import torch
from support.exported import BENCHMARKS
from support.scripted import assert_same, check, random, reference_of, saved
from torch import Tensor, nn

import fuseline
from fuseline.cancellation import Cancellation
from fuseline.errors import CancelledError
from fuseline.runtime.tensors import to_tensors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def python_calls(function, *args):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize(
    ("name", "most_calls"), [("beam search", 6000), ("greedy", 1500), ("prefix search", 7000), ("word pieces", 3000)]
)
def test_few_compilations_and_no_walk_over_nodes(name, most_calls, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from scripts import SCRIPTS

    module, arguments = SCRIPTS[name]
    archive = saved(module().eval())
    model, reference = fuseline.load(archive, threads=1, strict=True), reference_of(archive)
    for _ in range(7):
        given = arguments()
        assert_same(to_tensors(model(*given)), reference(*given), 1e-4)
    assert model.stats.compilations <= 5
    assert python_calls(model, *given) < most_calls


class Step(NamedTuple):
    total: float
    path: list[int]


class Tally:
    def __init__(self, x: Tensor):
        self.x, self.seen = x, [0]


def test_pieces_of_changing_sizes_are_joined_without_compiling_again():
    def function(x, steps: int):
        parts = [x]
        for _ in range(steps):
            whole = torch.cat(parts)
            parts.append(whole.flip(0)[: int(whole.argmax()) % 3 + 1].sin() * 2)
            if len(parts) > 6:
                parts.pop(0)
        return parts

    assert check(function, *[(random(2, 3, seed=n), 70) for n in range(4)]).stats.compilations <= 8


def test_an_index_that_keeps_changing_is_not_compiled_in():
    def function(x, place: int):
        return x * [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5, 10.5, 11.5][place]

    assert check(function, *[(random(2), place) for place in range(12)]).stats.compilations <= 6


def test_settled_code_follows_writes_reshapes_and_late_branches():
    def function(x, steps: int):
        tallies, trail = [Tally(x)], [Step(0.0, [0])]
        for step in range(steps):
            last = tallies[-1]
            row = x[step % 2]
            row.add_(1)
            if step == 9:
                last.x.t_()
            trail.append(Step(trail[-1].total + float(row[0]) + x.stride(0), trail[-1].path + [step]))  # noqa: RUF005
            last.seen.append(step)
            tallies.append(Tally(x))
        return trail[-1], x + 0, [tally.x[0, 1] for tally in tallies]

    check(function, *[(random(2, 2, seed=n), steps) for n, steps in enumerate([5, 5, 5, 5, 5, 12, 12, 12, 12])])


def test_settled_code_sees_an_attribute_change():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.log = 2.0, [0]

        def forward(self, x, steps: int):
            tallies = [Tally(x)]
            for step in range(steps):
                tallies.append(Tally(tallies[-1].x * self.gain - self.log[0]))
                if step == 7:
                    self.gain, self.log[0] = self.gain / 2, self.log[0] + 1
            return tallies[-1].x

    check(Net(), *[(random(2), steps) for steps in (5, 5, 5, 5, 5, 10, 10, 5)])


def test_an_error_in_settled_code_names_its_node():
    def function(x, words: list[str]):
        table = {"a": 1, "b": 2}
        return x * sum([table[word] for word in words])

    model = check(function, *[(random(2), ["a", "b"] * n) for n in range(1, 9)])
    with pytest.raises(fuseline.FuselineError, match=r"KeyError: 'c' \(in aten::__getitem__ at code/"):
        model(random(2), ["a", "c"])


def test_contiguous_copies_a_strided_tensor_that_the_host_holds():
    def function(x, steps: int):
        table, views, kept = torch.zeros(3, 3), {0: x}, []
        for step in range(steps):
            views[step % 5] = table[step % 3] if step % 3 else table[:, 0]
            views[step % 5].add_(x)
            kept.append(views[step % 5].contiguous())
        return kept

    check(function, *[(random(3), steps) for steps in (6, 30, 31)])


def test_contiguous_copies_a_strided_argument():
    def function(x):
        return x.contiguous()

    model, x = fuseline.load(saved(function)), random(3, 3)
    for given in x, x.t(), x:
        assert (model(given).data_ptr() == x.data_ptr()) == given.is_contiguous()


def test_a_loop_in_settled_code_can_be_cancelled():
    def function(words: list[str], steps: int):
        counts = {"": 0}
        for step in range(steps):
            counts[words[step % len(words)]] = step
        return counts

    model = check(function, *[(["a", "b"] * n, 20) for n in range(1, 9)])
    flag = Cancellation()
    with flag, pytest.raises(CancelledError):
        flag.set(True)
        model(["a"], 20)
