"""Reads at positions that differ from lane to lane, with and without the CPU's gather instruction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import native
from support.seeded import RNG, normal

from fuseline import trace as t
from fuseline.errors import RunError
from fuseline.ops.composites.sampling import grid_sample
from fuseline.passes.simplify import simplify
from fuseline.target import host_target

TARGETS = native.targets() | {"host": host_target()}
if "avx512" in TARGETS:  # AMD's AVX-512 gathers by hand, whichever CPU runs the test.
    TARGETS["avx512-by-hand"] = replace(TARGETS["avx512"], gathers_quickly=False)


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    return replace(request.param, guard_pages="after")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize("symbols", [None, [("rows", "columns"), ("count",)]], ids=["fixed", "symbolic"])
def test_positions_from_data_count_from_either_end(dtype, symbols, target):
    x = RNG.integers(0, 3, (3, 70)).astype(dtype)
    graph = native.trace(lambda x, places: [t.gather(x, [places], 1)], [x, np.zeros(77, np.int64)], symbols)
    version, _ = native.compile_graph(graph, target)
    for least in 0, -70:
        places = RNG.integers(least, 70, 77)
        np.testing.assert_array_equal(version(x, places), x[:, places])
    for lane, wrong in (3, 70), (76, -71):
        with pytest.raises(RunError, match=f"index {wrong} is out of range"):
            version(x, np.where(np.arange(77) == lane, wrong, places))


@pytest.mark.parametrize(("count", "side"), [(37, 5), (7, 3), (11, 6)])
def test_a_last_vector_whose_idle_lanes_are_known(count, side, target):
    def diagonals(x):
        picked = t.strided_slice(t.reshape(x, [count, side * side]), {1: (0, side + 1, side)})
        return [t.reduce(picked, "max"), abs(picked)]

    native.check(diagonals, [normal(count, side, side)], target=target)


@pytest.mark.parametrize(("channels", "points", "is_copied"), [(24, 30, True), (3, 30, False), (24, 2, False)])
def test_an_image_is_copied_channels_last_where_many_long_rows_are_picked(channels, points, is_copied, target):
    def warp(x, grid):
        return [grid_sample(x, grid, "linear", "zeros", False)]

    x, grid = normal(2, channels, 32, 32), normal(2, points, points, 2)
    graph = native.trace(warp, [x, grid])
    version, _ = native.compile_graph(graph, target)
    expected = F.grid_sample(torch.from_numpy(x), torch.from_numpy(grid), align_corners=False)
    native.assert_close(version(x, grid), expected.numpy())
    native.optimize(graph, target)
    assert any(node.output.shape == (2, 32, 32, channels) for node in graph.nodes) == is_copied


@pytest.mark.parametrize(("columns", "name"), [(5, None), (70, None), (70, "columns")])
@pytest.mark.parametrize("is_whole", [True, False], ids=["whole rows", "parts of rows"])
def test_an_index_that_is_expanded_along_rows_picks_them_whole(columns, name, is_whole):
    width = columns - (not is_whole)

    def along_rows(x, rows, updates):
        keys = t.indices_along(t.broadcast_to(rows[:, None], updates.shape), 0)
        return [t.gather(x, keys), t.scatter(x, keys, updates, combine="add"), t.scatter(x, keys, updates)]

    calls = [[normal(9, columns), RNG.integers(-9, 9, count), normal(count, width)] for count in (40, 1, 0)]
    symbols = [(None, name), ("count",), ("count", name if is_whole else None)]
    native.check(along_rows, *calls, symbols=symbols)
    simplify(graph := native.trace(along_rows, calls[0], symbols))
    assert {len(node.inputs) for node in graph.nodes if node.kind == "fsl::gather"} == {2 if is_whole else 3}


def test_an_axis_of_one_element_is_not_taken_for_a_row():
    def add_up(x, rows, updates):
        keys = [t.broadcast_to(rows, updates.shape), t.constant(np.zeros((1, 1), np.int64))]
        return [t.scatter(x, keys, updates, combine="add")]

    native.check(add_up, [normal(9, 1), np.array([[1], [4], [2]]), normal(3, 5)])
