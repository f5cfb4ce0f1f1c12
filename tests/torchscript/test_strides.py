"""Strides show in a returned view, a write or a query, and must then hold for every size that a version serves."""

import random

import pytest
import torch
from support.scripted import assert_same, saved

import fuseline

STEPS = [
    "y.transpose(0, -1)",
    "y.movedim(-1, min(1, y.dim() - 1))",
    "y.flatten(min(1, y.dim() - 1))",
    "y.flatten(max(y.dim() - 2, 0))",
    "y.flatten(0, min(1, y.dim() - 1))",
    "y.reshape(y.size(-1), -1)",
    "y[..., :3]",
    "y[::2]",
    "y[:2]",
    "y.unsqueeze(1)",
    "y.unsqueeze(-1).expand(y.size() + [x.size(1)])",
    "y[:1].expand([x.size(2)] + y.size()[1:])",
    "y.unsqueeze(0).diagonal(0, -1, -2)",
    "y.contiguous()",
    "y + 1",
    "y.clone()",
]
ENDINGS = [
    ["return y, z, x * 2"],
    ["return y, z, x * 2"],
    ["y.add_(1)", "return y * 1, z * 1"],
    ["return y * (2 if y.is_contiguous() else 3)"],
]


def random_views(chance):
    ending = chance.choice(ENDINGS)
    steps = [step for step in STEPS if "expand" not in step or "add_" not in ending[0]]  # PyTorch refuses that write.
    lines = [f"y = {chance.choice(steps)}" for _ in range(chance.randint(2, 5))]
    lines.insert(chance.randrange(len(lines)), "z = y")
    return "def forward(x):\n" + "".join(f"    {line}\n" for line in ["y = x", *lines, *ending])


def check_views(seed):
    chance = random.Random(seed)
    source = random_views(chance)
    function = torch.jit.CompilationUnit(source).forward
    model = fuseline.load(saved(function), threads=1, strict=True)
    # The second call makes every size a symbol, while some are 1 or equal by chance.
    for sizes in [4, 5, 6], [chance.choice([1, 1, 2, 3]) for _ in range(3)], [5, 7, 4], [2, 1, 3], [3, 3, 3]:
        x = torch.randn(sizes)
        with torch.jit.optimized_execution(False):
            torch.testing.assert_close(model(x.clone()), function(x.clone()), msg=f"at {sizes} in\n{source}")


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_views_hold_at_other_sizes(seeds):
    for seed in seeds:
        check_views(seed)


def test_a_view_that_any_size_allows_costs_no_compilation():
    def tokens(x):
        y = x * 2
        return y, y.permute(0, 3, 1, 2).flatten(2)

    model = fuseline.load(saved(tokens))
    for sizes in (3, 5, 6, 4), (1, 2, 2, 4), (2, 7, 3, 4):
        x = torch.randn(sizes)
        assert_same(model(x), tokens(x))
    assert model.stats.compilations == 2


def test_a_view_that_strides_cannot_express_keeps_its_order():
    def flat(x):
        return x.t().view(-1), x * 2

    x = torch.randn(3, 4)
    assert_same(fuseline.load(saved(flat))(x)[0], x.t().reshape(-1))
