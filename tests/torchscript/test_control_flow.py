"""Branches and loops: native where they can be, and right wherever they run."""

from typing import Optional

import pytest
import torch
from support.scripted import check, random
from torch import Tensor, nn

# ruff: noqa: UP045

LENGTHS = [random(n, 3, seed=n) for n in (6, 9, 5, 12)]
SIGNS = [random(5, 3).abs(), -random(5, 3).abs()]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(3, 3)

    def forward(self, xs):
        h, outputs = torch.zeros(3), []
        for t in range(xs.size(0)):
            h = torch.tanh(self.cell(h) + xs[t])
            outputs.append(h)
        return torch.stack(outputs, 1), torch.cat(outputs), len(outputs), h


def first_state_is_none(xs):
    state: Optional[Tensor] = None
    outputs = [xs[0]]
    for x in xs:
        state = x if state is None else state * 0.5 + x
        outputs.append(state)
        outputs.append(-state)
    return torch.stack(outputs)


def fills_a_buffer(xs):
    out, h = torch.zeros_like(xs), torch.zeros(3)
    for t in range(xs.size(0)):
        h += xs[t]
        out[t] = h
    return out


def until_converged(xs):
    steps = 0
    while float(xs.abs().max()) > 0.01:
        xs, steps = xs / 2, steps + 1
    return xs, steps


def breaks_and_continues(xs):
    total = torch.zeros(3)
    for t in range(xs.size(0)):
        if xs[t, 0] < -0.5:
            continue
        total = total + xs[t]
        if total.sum() > 2:
            break
    return total


def nested(xs):
    rows = []
    for i in range(xs.size(0)):
        total = torch.zeros(3)
        for j in range(xs.size(0)):
            total = total + xs[j] * (i - j)
        rows.append(total)
    return torch.stack(rows)


def walks_unbound_steps_backwards(xs):
    steps, h = xs.unbind(0)[::-1], torch.zeros(3)
    outputs = torch.jit.annotate(list[Tensor], [])
    for t in range(len(steps)):
        h = h * 0.5 + steps[t]
        outputs += [h]
    last = outputs[-1]
    outputs.reverse()
    return torch.stack(outputs), last


def grows(xs):
    seen = xs[:1]
    for t in range(xs.size(0)):
        seen = torch.cat([seen, seen[-1:] + xs[t]])
    return seen


@pytest.mark.parametrize(
    "function",
    [
        Recurrent(),
        first_state_is_none,
        fills_a_buffer,
        until_converged,
        breaks_and_continues,
        nested,
        walks_unbound_steps_backwards,
        grows,
    ],
)
def test_a_native_loop_serves_every_length(function):
    assert check(function, *LENGTHS).stats.compilations == 2


def returns_early(xs):
    for t in range(xs.size(0)):
        if xs[t].sum() > 1:
            return xs[t] * 2
    return xs.sum(0)


def reads_its_own_list(xs):
    outputs = [xs[0]]
    for t in range(xs.size(0)):
        outputs.append(outputs[-1] * 0.5 + xs[t])
    return outputs


def appends_one_tensor_many_times(xs):
    h, outputs = torch.zeros(3), []
    for t in range(xs.size(0)):
        h.add_(xs[t])
        outputs.append(h)
    return torch.stack(outputs)


def filters(xs):
    kept = []
    for t in range(xs.size(0)):
        if xs[t, 0] > -1:
            kept.append(xs[t, : t % 3 + 1])
    return torch.cat(kept)


def changes_rank(xs):
    for _ in range(xs.size(0) % 5):
        xs = xs.unsqueeze(0) + 1
    return xs


def carries_a_view_that_is_written(xs):
    previous = xs[0]
    for t in range(1, xs.size(0)):
        previous.mul_(2)
        xs[t] += previous
        previous = xs[t]
    return previous


def writes_the_last_row_afterwards(xs):
    h, outputs = torch.zeros(3), []
    for t in range(xs.size(0)):
        h = h + xs[t]
        outputs.append(h)
    h.zero_()
    return torch.stack(outputs)


def writes_unbound_rows(xs):
    rows = xs.unbind(0)
    for t in range(1, len(rows)):
        rows[t].add_(rows[t - 1])
    return rows


def multiplies_sizes(xs):
    count = 1
    for size in xs.reshape(1, 1, -1, 1, 3).size():
        count *= size
    return xs.reshape(count)


@pytest.mark.parametrize(
    "function",
    [
        returns_early,
        reads_its_own_list,
        appends_one_tensor_many_times,
        filters,
        changes_rank,
        carries_a_view_that_is_written,
        writes_the_last_row_afterwards,
        writes_unbound_rows,
        multiplies_sizes,
    ],
)
def test_irregular_loops(function):
    check(function, *LENGTHS[:3])


def picks(x):
    if x.sum() > 0:
        y, scale = x[:2] * 2, 1
    else:
        y, scale = x - 1, 5
    return y * scale, scale


def writes_in_one_branch(x):
    y = x + 1
    if x.sum() > 0:
        y[0].zero_()
        x.neg_()
    return y


def returns_from_a_branch(x):
    if x.sum() > 0:
        return x + 1, 0.5
    y = x * 3
    return y, float(y.max())


@pytest.mark.parametrize("function", [picks, writes_in_one_branch, returns_from_a_branch])
def test_a_branch_on_data_is_native(function):
    assert check(function, *SIGNS).stats.compilations == 1


def may_alias_its_input(x):
    y = x if x.sum() > 0 else x + 1
    y.mul_(2)
    return x + y


def differs_in_dtype(x):
    return x.long() if x.sum() > 0 else x.sum()


def gives_none(x):
    y: Optional[Tensor] = None
    if x.sum() > 0:
        y = x * 2
    return y


@pytest.mark.parametrize("function", [may_alias_its_input, differs_in_dtype, gives_none])
def test_irregular_branches(function):
    check(function, *SIGNS, *SIGNS)
