"""Both methods of attention, over several chunks and segments of keys, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from support import native
from support.onnx_models import floats

from fuseline import trace as t
from fuseline.ops.composites.attention import Span, attention, causal_span, grouped_attention
from fuseline.ops.composites.normalization import softmax

TARGETS = native.targets()
NAMES = [(None, None, "q", None), (None, None, "k", None), (None, None, "k", None)]


def expected(query, key, value, allowed, bias=0):
    query, key, value = (torch.from_numpy(x).double() for x in (query, key, value))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT * 0.3 + torch.as_tensor(bias)).masked_fill(~torch.as_tensor(allowed), -np.inf)
    return (scores.softmax(-1).nan_to_num() @ value).float().numpy()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("depth", "features", "dtype"), [(64, 64, "float16"), (21, 35, "float32")])
def test_any_span(target, depth, features, dtype):
    def layer(query, key, value, first, end, bias):
        key, value = t.widen(key), t.widen(value)
        return [grouped_attention(query, key, value, bias, Span(first, end), scale=0.3, zero_masked_rows=True)]

    def inputs(queries, keys):
        rng = np.random.default_rng([queries, keys])
        first = np.sort(rng.integers(-9, keys + 9, (2, 1, queries, 1)), 2)
        end = first + rng.integers(-3, keys + 9, first.shape)
        stored = floats(2, 2, keys, depth).astype(dtype), floats(2, 2, keys, features, seed=1).astype(dtype)
        return [floats(2, 6, queries, depth), *stored, first, end, floats(queries, keys)]

    names = [*NAMES, NAMES[0], NAMES[0], ("q", "k")]
    version, stats = native.compile_graph(native.trace(layer, inputs(3, 400), names), TARGETS[target])
    assert (stats.kernels, stats.arena_bytes) == (1, 0)
    for sizes in (1, 0), (9, 0), (1, 1), (1, 65), (4, 129), (3, 2500), (5, 3), (110, 16), (211, 2500):
        query, key, value, first, end, bias = arrays = inputs(*sizes)
        allowed = (first <= np.arange(sizes[1])) & (np.arange(sizes[1]) < end)
        native.assert_close(version(*arrays), expected(query, key, value, allowed, bias))


@pytest.mark.parametrize("queries", [1, 40])
def test_a_peak_that_comes_late_or_early(queries):
    """Earlier chunks' sums must shrink to nothing, and later ones add nothing."""

    def layer(query, key, value, bias):
        return [attention(query, key, value, bias, scale=0.3, zero_masked_rows=False)]

    arrays = [floats(1, 2, queries, 64), floats(1, 2, 3000, 64), floats(1, 2, 3000, 64, seed=1)]
    version, _ = native.compile_graph(native.trace(layer, [*arrays, floats(3000)]))
    ramp = np.arange(3000, dtype=np.float32) / 32
    for bias in ramp, -ramp, np.where(ramp < 70, -np.inf, 0).astype(np.float32):
        native.assert_close(version(*arrays, bias), expected(*arrays, True, bias))
    assert np.isnan(version(*arrays, np.full(3000, -np.inf, np.float32))).all()
    assert np.isnan(version(*arrays, np.where(ramp == 1, np.nan, 0).astype(np.float32))).all()


def test_a_causal_mask_is_never_stored():
    def layer(query, key, value):
        span = causal_span(query.shape[2])
        return [grouped_attention(query, key, value, None, span, scale=0.3, zero_masked_rows=False)]

    arrays = [floats(1, 2, 1500, 64, seed=seed) for seed in range(3)]
    version, stats = native.compile_graph(native.trace(layer, arrays))
    assert stats.arena_bytes <= 1500 * 8
    wanted = expected(*arrays, np.tri(1500, dtype=bool))
    native.assert_close(version(*arrays), wanted)
    arrays[1][:, :, 1000] = np.nan
    native.assert_close(version(*arrays)[:, :, :1000], wanted[:, :, :1000])


@pytest.mark.parametrize("queries", [1, 9])
def test_weights_that_are_nan_count_as_zero(queries):
    def layer(query, key, value):
        weights = softmax(query @ t.swap_axes(key, -1, -2), axis=2)
        return [t.where(t.is_nan(weights), 0, weights) @ value]

    query, key, value = floats(2, queries, 16), floats(2, 200, 16), floats(2, 200, 16, seed=1)
    query[0, 0, 0], value[0, 150, 3] = np.nan, np.inf
    assert native.check(layer, [query, key, value]).kernels == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_are_also_a_result(target, transposed):
    """It is then two products of a matrix that is no weight, around a softmax."""

    def layer(query, key, value):
        weights = softmax(query @ (key if transposed else t.swap_axes(key, -1, -2)), axis=2)
        return [weights @ value, weights]

    def inputs(queries):
        key = floats(3, 21, 701) if transposed else floats(3, 701, 21)
        return [floats(3, queries, 21), key, floats(3, 701, 75)]

    calls = [inputs(queries) for queries in (1, 0, 2, 3, 9)]
    calls[2][0][0, 0, 0] = np.nan
    symbols = [(None, "q", None), (None,) * 3, (None,) * 3]
    assert native.check(layer, *calls, symbols=symbols, target=TARGETS[target]).kernels == 3
