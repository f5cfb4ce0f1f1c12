"""Sorting and top-k against PyTorch's stable sort, on the orders and values that a short list could get wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import native

from fuseline import trace as t
from fuseline.cpu.kernels.sorting import short
from fuseline.ir import dims
from fuseline.ir.types import INT64
from fuseline.ops.composites.selection import position_of_rank

TARGETS = list(native.targets().values())
DTYPES = [np.float32, np.float64, np.float16, np.int64, np.int8, np.uint8, np.bool_]


def awkward_rows(dtype, length):
    rng = np.random.default_rng(length)
    if np.dtype(dtype).kind == "f":
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1], dtype)
    else:
        extremes = np.array([0, 1] if dtype == np.bool_ else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0], dtype)
    spread = rng.integers(-120, 120, length).astype(dtype)
    constant = [np.full(length, extreme) for extreme in extremes]
    return np.stack([spread, np.sort(spread), np.sort(spread)[::-1], rng.choice(extremes, length), *constant])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_few_are_those_of_a_stable_sort(dtype, descending):
    def first(x, like):
        counts = like.shape[0], dims.minimum(like.shape[0], 7), None  # A count known to be small is inserted.
        return [t.argsort(x, descending=descending, count=count) for count in counts]

    graph = native.trace(first, [awkward_rows(dtype, 9), np.zeros(3)], [(None, "length"), ("count",)])
    target = TARGETS[(DTYPES.index(dtype) + descending) % len(TARGETS)]
    version, _ = native.compile_graph(graph, replace(target, guard_pages="after"))
    for length, count in (1, 1), (5, 0), (16, 16), (33, 16), (500, 1), (500, 7), (3001, 300):
        x = awkward_rows(dtype, length)
        expected = torch.from_numpy(x).sort(stable=True, descending=descending).indices.numpy()
        few, fewer, every = version(x, np.zeros(count))
        np.testing.assert_array_equal(few, expected[:, :count])
        np.testing.assert_array_equal(fewer, expected[:, : min(count, 7)])
        np.testing.assert_array_equal(every, expected)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, np.uint32, np.uint64])
def test_many_short_rows_are_sorted_one_to_a_lane(dtype, descending, monkeypatch):
    sorts, sort = [], short._Lists.sort
    monkeypatch.setattr(short._Lists, "sort", lambda *given: sorts.append(given) or sort(*given))
    target = replace(TARGETS[(np.dtype(dtype).itemsize + descending) % len(TARGETS)], guard_pages="after")

    def orders(x):
        middle = position_of_rank(x, t.full([x.shape[0], 1], 4, INT64))
        return [*(t.argsort(x, descending=descending, count=count) for count in (None, 3)), middle]

    rows = np.tile(awkward_rows(dtype, 11), (10, 1))
    version, _ = native.compile_graph(native.trace(orders, [rows], [("rows", None)]), target)
    for x in rows, rows[:1], rows[:33], rows[:0]:
        ranks = np.array([np.unique(row, return_inverse=True)[1] for row in x], np.int64).reshape(x.shape)
        expected = np.argsort(-ranks if descending else ranks, kind="stable")
        every, first, middle = version(x)
        np.testing.assert_array_equal(every, expected)
        np.testing.assert_array_equal(first, expected[:, :3])
        np.testing.assert_array_equal(middle, np.argsort(x, kind="stable")[:, 4:5])
    assert sorts


@pytest.mark.parametrize("dtype", [*DTYPES, np.uint32, np.uint64])
def test_the_element_of_a_rank_is_where_a_stable_sort_has_it(dtype):
    graph = native.trace(
        lambda x, ranks: [position_of_rank(x, ranks)],
        [rows := awkward_rows(dtype, 9), np.zeros((len(rows), 1), np.int64)],
        [(None, "length"), (None, None)],
    )
    target = TARGETS[np.dtype(dtype).itemsize % len(TARGETS)]
    version, _ = native.compile_graph(graph, replace(target, guard_pages="after"))
    for length in 1, 2, 16, 33, 500, 3001:
        order = np.argsort(x := awkward_rows(dtype, length), kind="stable")
        for rank in {0, length // 3, length // 2, length - 1}:
            np.testing.assert_array_equal(version(x, np.full((len(x), 1), rank))[:, 0], order[:, rank])


@pytest.mark.parametrize("spread", [1, 1000, 2**31, 2**63 - 1])
def test_a_long_row_is_sorted_by_the_digits_that_differ(spread):
    x = np.random.default_rng(0).integers(-spread, spread, (2, 70_000))
    version, _ = native.compile_graph(native.trace(lambda x: [t.argsort(x)], [x], [(None, "n")]))
    for length in 70_000, 300, 40:
        np.testing.assert_array_equal(version(x[:, :length]), np.argsort(x[:, :length], kind="stable"))


def test_unsigned_integers_past_the_signed_range_come_last():
    native.check(lambda x: [t.argsort(x)], [np.array([2**63, 1, 2**64 - 1, 0, 2**63 - 1], np.uint64)])
