"""A module that writes a few rows of a large buffer does so in place, by every route."""

import tracemalloc

import pytest
import torch
from torch import nn

import fuseline

ROWS, WIDTH = 4096, 32


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, ROWS, WIDTH))
        self.register_buffer("values", torch.zeros(1, 2, ROWS, WIDTH))

    def forward(self, x, position):
        self.keys.index_copy_(2, position, x)
        self.values[:, :, position] = x * 2
        seen = torch.arange(self.keys.shape[2]) <= position[:, None]
        return nn.functional.scaled_dot_product_attention(x, self.keys, self.values, seen)


def step(position):
    return torch.randn(1, 2, 1, WIDTH, generator=torch.Generator().manual_seed(position)), torch.tensor([position])


def saved(route, folder):
    if route == "torch.compile":
        return torch.compile(Cached(), backend="fuseline", fullgraph=True)
    if route == "script":
        torch.jit.save(torch.jit.script(Cached()), path := folder / "cached.pt")
    else:
        torch.export.save(torch.export.export(Cached(), step(0)), path := folder / "cached.pt2")
    return fuseline.load(path, strict=True)


@pytest.mark.parametrize("route", ["script", "export", "torch.compile"])
@torch.no_grad()
def test_a_step_copies_no_cache(route, tmp_path):
    model, eager = saved(route, tmp_path), Cached()
    for position in range(4):
        torch.testing.assert_close(model(*step(position)), eager(*step(position)))
    arguments = step(4)
    tracemalloc.start()
    try:
        result = model(*arguments)
        assert tracemalloc.get_traced_memory()[1] < ROWS * WIDTH
    finally:
        tracemalloc.stop()
    torch.testing.assert_close(result, eager(*arguments))
    if route != "torch.compile":
        assert model.stats.arena_bytes < ROWS * WIDTH
        with pytest.raises(fuseline.FuselineError, match="out of range"):
            model(*step(ROWS))
    torch.testing.assert_close(model(*step(5)), eager(*step(5)))


def patch(cache, x):
    cache[1] = x[0] + 1
    return cache.sum() + x.sum()


@pytest.mark.parametrize(
    "arguments",
    [lambda a: (a, a.clone()), lambda a: (a.T, a.clone()), lambda a: (a[1:], a[:3]), lambda a: (a[:3], a[1:])],
)
def test_an_argument_that_cannot_be_written_in_place(arguments, tmp_path):
    torch.jit.save(torch.jit.script(patch), str(tmp_path / "patch.pt"))
    model = fuseline.load(tmp_path / "patch.pt", strict=True)
    for make in (lambda a: (a, a.clone())), arguments, arguments:
        ours, theirs = torch.arange(16.0).reshape(4, 4), torch.arange(16.0).reshape(4, 4)
        torch.testing.assert_close(model(*make(ours)), patch(*make(theirs)))
        torch.testing.assert_close(ours, theirs)
