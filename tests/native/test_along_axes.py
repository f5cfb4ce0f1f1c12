"""Scans, compaction, softmax, thin products and fold, at lengths around a vector's and between guard pages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import native
from support.seeded import normal

from fuseline import trace as t
from fuseline.ops.composites import pooling
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.composites.segments import segment_sum

LENGTHS = 1, 7, 16, 65, 1100


@pytest.fixture(params=native.targets().values(), ids=native.targets())
def target(request):
    return replace(request.param, guard_pages="after")


def compiled(function, examples, symbols, target):
    return native.compile_graph(native.trace(function, examples, symbols), target)[0]


def test_running_totals_along_rows(target):
    def scans(x):
        integers = t.cast(t.where(t.is_nan(x), 0, x) * 100, np.dtype("int32"))
        return [t.scan(x, "add", 1), t.scan(x, "max", 1), t.scan(integers, "add", 1), t.scan(x > 1, "max", 1)]

    calls = [[normal(3, length)] for length in (*LENGTHS, 0)]
    calls[3][0][1, 20] = np.nan
    native.check(scans, *calls, symbols=[(None, "n")], target=target)


def test_a_running_total_of_many_small_terms_keeps_its_digits():
    x = np.full(1_000_000, 0.1, np.float32)
    totals = compiled(lambda x: [t.scan(x, "add", 0)], [x], None, None)(x)
    np.testing.assert_array_equal(totals, torch.from_numpy(x).cumsum(0))


def test_true_positions(target):
    version = compiled(lambda x: [t.true_positions(x)], [np.ones(3, bool)], [("n",)], target)
    for length in 0, 63, 64, *LENGTHS:
        for least in -9, 0, 2, 9:
            flags = normal(length) > least
            np.testing.assert_array_equal(version(flags), np.flatnonzero(flags))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_across_any_axis(axis, target):
    def both(x):
        return [softmax(x, axis=axis), softmax(x * 2, axis=axis)]

    shapes = [(3, 21, 33), (1, 1, 1), (2, 5, 130), (2, 2, 1100)]
    graph = native.trace(both, [normal(2, 3, 600)], [("a", "b", "c")])
    version, _ = native.compile_graph(graph, target)
    for shape in shapes:
        x = torch.from_numpy(normal(*shape) * 30)
        x.view(-1)[:: max(x.numel() // 3, 1)] = torch.tensor(-np.inf)
        for actual, scores in zip(version(x.numpy()), (x, x * 2), strict=True):
            np.testing.assert_allclose(actual, scores.double().softmax(axis), rtol=2e-5, atol=1e-37)


def test_a_long_softmax_adds_up_to_one(target):
    x = normal(2, 40_001)
    actual = compiled(lambda x: [softmax(x, axis=1)], [x], None, target)(x)
    np.testing.assert_allclose(actual, torch.from_numpy(x).double().softmax(1), rtol=2e-6)


def test_a_matrix_times_a_vector(target):
    def products(matrix, vector):
        return [matrix @ vector, t.swap_axes(vector, -1, -2) @ t.swap_axes(matrix, -1, -2)]

    calls = [[normal(2, rows, depth), normal(2, depth, 1)] for rows, depth in [(70, 45), (1, 1), (33, 130), (5, 0)]]
    native.check(products, *calls, symbols=[(None, "m", "k"), (None, "k", None)], target=target)


def test_a_few_rows_times_a_matrix_that_is_no_weight(target):
    def products(rows, matrix, other):
        return [rows @ t.swap_axes(matrix, 0, 1), rows @ other]

    sizes = [(3, 70, 45), (1, 1, 1), (2, 33, 300), (8, 130, 128), (9, 20, 17), (2, 0, 130), (0, 5, 5), (1, 7, 0)]
    calls = [[normal(m, k), normal(n, k), normal(k, n)] for m, k, n in sizes]
    native.check(products, *calls, symbols=[("m", "k"), ("n", "k"), ("k", "n")], target=target)


def test_sums_down_columns_and_segments_of_any_width(target):
    starts = np.array([0, 2, 2, 7])

    def sums(x):
        return [t.reduce(x, "add", [0]), t.reduce(x, "max", [0]), segment_sum(x, t.constant(starts))]

    native.check(sums, *[[normal(9, width)] for width in (300, *LENGTHS)], symbols=[(None, "n")], target=target)
    native.check(sums, [normal(9, 300)], target=target)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, query: query @ t.swap_axes(x, 0, 1),
        lambda x, query: t.reduce(x * query, "add", [1]),
        lambda x, query: t.reduce((difference := x - query) * difference, "add", [1]),
        lambda x, query: t.reduce(x + query, "min", [1]),
    ],
    ids=["product", "dot", "distance", "least"],
)
def test_comparing_a_query_with_any_number_of_rows_stores_no_copy_of_them(function):
    calls = [[normal(n, k) / 8, normal(1, k)] for n, k in [(500, 400), (1, 4096), (3, 9000), (2, 0), (0, 3)]]
    stats = native.check(lambda *inputs: [function(*inputs)], *calls, symbols=[("n", "k"), (None, "k")])
    assert stats.arena_bytes < calls[0][0].nbytes / 10


@pytest.mark.parametrize("seed", range(8))
def test_fold_adds_up_its_windows(seed):
    kernel, stride, dilation, padding = np.random.default_rng(seed).integers([[1], [1], [1], [0]], 5, (4, 2)).tolist()
    window, sizes = pooling.Window(kernel, stride, dilation, padding, padding), (17, 22)
    x = normal(2, 3 * np.prod(kernel), np.prod(window.counts(sizes)))
    actual = compiled(lambda x: [pooling.fold(x, sizes, window)], [x], None, None)(x)
    expected = torch.nn.functional.fold(torch.from_numpy(x), sizes, kernel, dilation, padding, stride)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
