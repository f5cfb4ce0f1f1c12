"""The tile in assembly gives the same bits as its twin, and both give the product."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from support.registers import LEVELS, new_module

from fuseline.codegen import linker
from fuseline.cpu import cost
from fuseline.cpu.kernels import tile as tiles
from fuseline.cpu.kernels import x86_tile
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32
from fuseline.target import generic_target, host_target

TAPS, SKIP, LONGEST = 2, 2, 26
SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)


def compiled(level, tile, rows):
    module = new_module(level)
    name = tiles._tile_function(module, tile, rows, prefetches=3, is_rare=False)
    return linker.Library(linker.assemble(module), [name]), name, "asm" in module.functions[name]


def run(library, name, tile, left, right, start):
    """`left` is (taps, rows, skip + depth), and `right` (taps, depth, width). Rows past the tile's must not change."""
    taps, rows, _ = left.shape
    table = np.zeros((taps, tile.rows), np.int64)
    table[:, :rows] = left.ctypes.data + np.arange(taps * rows).reshape(taps, rows) * left.strides[1]
    panel = right.reshape(-1, tile.fold, tile.width).transpose(0, 2, 1).astype(tile.stored, order="C")
    sums = np.full((tile.rows + 1, tile.width), np.nan, FLOAT32)
    sums[:rows] = np.nan if start is None else start
    arguments = table.ctypes.data, taps, SKIP, right.shape[1], panel.ctypes.data, sums.ctypes.data, start is not None
    SIGNATURE(library[name])(*arguments, 0, 64)
    assert np.isnan(sums[rows:]).all()
    return sums[:rows]


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
@pytest.mark.parametrize(("stored", "fold"), [(FLOAT32, 1), (FLOAT32, 2), (FLOAT16, 1), (BFLOAT16, 2)], ids=str)
def test_both_tiles_give_the_same_product(monkeypatch, level, vectors, stored, fold):
    target, random = new_module(level).target, np.random.default_rng(0)
    tallest = min((target.registers - vectors - 1) // vectors, cost._MOST_TILE_ROWS)
    tile = tiles.Tile(tallest, vectors, target.lanes // fold, FLOAT32, stored, fold)
    for rows in range(1, tallest + 1):
        *assembled, is_assembled = compiled(level, tile, rows)
        with monkeypatch.context() as patch:
            patch.setattr(x86_tile, "accepts", lambda target, tile: False)
            *twin, is_twin_assembled = compiled(level, tile, rows)
        assert is_assembled and not is_twin_assembled
        for depth in 0, fold, 3 * fold, 4 * fold, LONGEST:
            left = random.standard_normal((TAPS, rows, SKIP + depth), FLOAT32)
            right = random.standard_normal((TAPS, depth, tile.width)).astype(stored)
            expected = np.einsum("trk,tkc->rc", left[..., SKIP:].astype(float), right.astype(float))
            for start in None, random.standard_normal(expected.shape, FLOAT32):
                result = run(*assembled, tile, left, right, start)
                np.testing.assert_array_equal(result, run(*twin, tile, left, right, start))
                np.testing.assert_allclose(result, expected + (0 if start is None else start), atol=2e-5)


def test_a_tile_that_is_wider_than_the_cpus_vectors_is_left_to_llvm():
    shaped = replace(generic_target("avx2", host_target().triple), vector_bytes=64, registers=32)
    assert not x86_tile.accepts(shaped, tiles.choose_tile(shaped, 64, FLOAT32))
