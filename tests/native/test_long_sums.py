"""Sums of very many terms keep their digits. Positive terms are the hard case, since their errors do not cancel."""

import numpy as np
import pytest
from support import native
from support.convolutions import in_float64, traced
from support.seeded import RNG

from fuseline import trace as t
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.segments import segment_sum

LONG = 300_002
TARGETS = list(native.targets().values())


def positive(*shape):
    """Few distinct values, so that rounding errors have a bias."""
    return RNG.choice(np.float32([0.1, 0.7]), shape)


def compiled(function, arrays, symbols=None, target=None):
    return native.compile_graph(native.trace(lambda *xs: [function(*xs)], arrays, symbols), target)[0]


def assert_precise(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5)  # What float32 loses in one chunk of 1,500 terms.


@pytest.mark.parametrize("target", TARGETS, ids=native.targets())
def test_a_product_of_two_inputs_at_any_depth(target):
    version = compiled(t.matmul, [positive(7, 5), positive(5, 19)], [(None, "k"), ("k", None)], target)
    for depth in 0, 5, 900, 16_385, LONG:
        a, b = positive(7, depth), positive(depth, 19)
        assert_precise(version(a, b), a.astype(float) @ b)


@pytest.mark.parametrize(
    ("rows", "columns", "is_narrow"), [(13, 17, False), (7, 2, False), (1, 16, True), (2, 1, False)]
)
def test_a_product_with_packed_weights(rows, columns, is_narrow):
    x, weight = positive(rows, LONG), positive(LONG, columns).astype("f2" if is_narrow else "f4").astype("f4")
    assert_precise(compiled(lambda x: x @ t.constant(weight), [x])(x), x.astype(float) @ weight)


@pytest.mark.parametrize(
    ("shape", "weight_shape", "groups"),
    [
        ((1, 30_000, 4, 4), (9, 30_000, 3, 3), 1),
        ((1, 8, 30_000, 5), (8, 1, 30_000, 4), 8),
        ((1, 1, LONG), (1, 1, LONG), 1),
    ],
)
def test_a_convolution(shape, weight_shape, groups):
    x, weight = positive(*shape), positive(*weight_shape)
    assert_precise(compiled(lambda x: traced(x, weight, groups=groups), [x])(x), in_float64(x, weight, groups=groups))


def test_attention_over_any_number_of_keys():
    def layer(query, key, value):
        return attention(query, key, value, scale=1.0, zero_masked_rows=False)

    version = compiled(layer, [positive(3, 2), positive(4, 2), positive(4, 9)], [("q", None), ("k", None), ("k", None)])
    for queries, keys in (1, 40), (7, 40), (1, LONG), (7, LONG):
        query, key, value = positive(queries, 2), positive(keys, 2), positive(keys, 9)
        weights = np.exp(query.astype(float) @ key.T)
        assert_precise(version(query, key, value), weights @ value / weights.sum(-1, keepdims=True))


def test_a_long_segment():
    rows, starts = positive(LONG, 9), np.int64([0, 5, 5])
    expected = [part.sum(0, dtype=float) for part in np.split(rows, starts[1:])]
    assert_precise(compiled(segment_sum, [rows, starts])(rows, starts), expected)
