"""Caffe2's operators, against PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.seeded import RNG, normal

import fuseline

TABLE = RNG.standard_normal((1000, 50), dtype=np.float32)
FUSED = torch.ops.quantized.embedding_bag_byte_prepack(torch.from_numpy(TABLE))


def run(call, *arrays):
    names = [f"%x{place}" for place in range(len(arrays))]
    inputs = ", ".join(f"{name} : Tensor" for name in names)
    text = f"graph({inputs}):\n  %y : Tensor = caffe2::{call}({', '.join(names)})\n  return (%y)"
    return fuseline.load(text.encode(), strict=True)(*arrays)


def pooled(fused, indices, lengths, weights=None):
    operands = torch.from_numpy(indices), torch.from_numpy(np.cumsum(lengths) - lengths)
    weights = None if weights is None else torch.from_numpy(weights)
    if fused:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(FUSED, *operands, per_sample_weights=weights)
    return torch.embedding_bag(torch.from_numpy(TABLE), *operands, per_sample_weights=weights)[0]


@pytest.mark.parametrize("suffix", ["", "Fused8BitRowwise"])
def test_pooled_lookups(suffix):
    table = FUSED.numpy() if suffix else TABLE
    indices, lengths, weights = RNG.integers(0, 1000, 9), np.int32([0, 4, 0, 5, 0]), normal(9)
    got = run(f"SparseLengthsSum{suffix}", table, indices, lengths)
    np.testing.assert_allclose(got, pooled(suffix, indices, lengths), atol=1e-5)
    got = run(f"SparseLengthsWeightedSum{suffix}", table, weights, indices.astype(np.int32), lengths)
    np.testing.assert_allclose(got, pooled(suffix, indices, lengths, weights), atol=1e-5)


@pytest.mark.parametrize(
    ("indices", "lengths", "cause"),
    [([1, 1000], [2], "out of range"), ([-1], [1], "out of range"), ([1], [2], "add up"), ([1], [2, -1], "negative")],
)
def test_bad_lookups_are_refused(indices, lengths, cause):
    with pytest.raises(fuseline.FuselineError, match=cause):
        run("SparseLengthsSum", TABLE, np.array(indices), np.int32(lengths))


def test_dense_operators():
    x, weight, bias = normal(2, 3, 4, 5), normal(6, 4, 5), normal(6)
    expected = np.tensordot(x, weight, [(2, 3), (1, 2)]) + bias
    np.testing.assert_allclose(run("FC[axis=2, axis_w=-2]", x, weight, bias), expected, atol=1e-5)
    transposed = np.moveaxis(weight, 0, 2)
    np.testing.assert_allclose(run("FCTransposed[axis=2, axis_w=2]", x, transposed, bias), expected, atol=1e-5)
    np.testing.assert_array_equal(run("Tile[tiles=3, axis=-2]", x), np.tile(x, (3, 1)))
    np.testing.assert_array_equal(run("Tile", x, np.int32([2]), np.int32([0])), np.concatenate([x, x]))


def test_one_compilation_serves_the_ranker_up_to_its_bounds():
    path = Path(__file__).with_name("bounds_of_a_ranker.ir")
    model = fuseline.load(path, bounds={"batch": 20, "seq": 1000}, strict=True)
    weight, bias = normal(16, 1, 1024) / 32, normal(16)
    for batch, each in (1, 1), (20, 50), (3, 0), (7, 2):
        x, indices, lengths = normal(batch, 1024), RNG.integers(0, 1000, batch * each), np.int32([each] * batch)
        sums, after = model(x, weight, bias, FUSED.numpy(), indices, lengths)
        np.testing.assert_allclose(sums, pooled(True, indices, lengths), atol=1e-4)
        np.testing.assert_allclose(after, np.tile(x @ weight[:, 0].T + bias, (3, 1)).clip(0), atol=1e-4)
    assert model.stats.compilations <= 1
    with pytest.raises(fuseline.FuselineError, match="seq=1000"):
        model(x, weight, bias, FUSED.numpy(), np.zeros(1001, np.int64), lengths)
