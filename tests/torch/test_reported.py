"""Kinds of fault that other compilers have shipped, through both ways in from PyTorch."""

import pytest
import torch
from support.reported import CASES
from support.scripted import assert_same

import fuseline
from fuseline.integrations.torch_backend import stats


@pytest.mark.parametrize("route", [pytest.param("torch.compile", marks=pytest.mark.slow), "fuseline.compile"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, route, monkeypatch):
    monkeypatch.setenv("FUSELINE_STRICT", "1")
    (function, our_calls), (eager, their_calls) = CASES[name](), CASES[name]()
    if route == "torch.compile":
        compiled, counts = torch.compile(function, backend="fuseline", fullgraph=True), stats
    else:
        compiled = fuseline.compile(function, our_calls[0])
        counts = compiled.stats
    before = counts.compilations
    for ours, theirs in zip(our_calls, their_calls, strict=True):
        assert_same(compiled(*ours), eager(*theirs), 1e-4)
        assert_same(ours, theirs)
    assert counts.compilations > before
