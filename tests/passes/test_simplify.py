"""Each case gives a function, and the primitives that must be left of it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rewriting import count_kinds, normal, rewritten, traced

from fuseline import trace as t
from fuseline.errors import RunError
from fuseline.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8
from fuseline.passes.simplify import simplify
from fuseline.prims.interpreter import interpret
from fuseline.trace.tensor import emit

EDGES = np.array([0.0, -0.0, 1e-3, 0.7, -2.5, 3e4, np.inf, -np.inf, np.nan], FLOAT32)


def left_of(function, *arrays, **options):
    return count_kinds(rewritten([simplify], function, *arrays, **options))


def cases(table):
    return pytest.mark.parametrize(("function", "kinds"), table.values(), ids=table)


def casts(x, *dtypes):
    for dtype in dtypes:
        x = t.cast(x, dtype)
    return x


def pick(x, index, axis=1):
    return t.gather(x, [t.constant(index)], axis)


def pieces(x, *regions):
    return [x[..., region] for region in regions]


MOVEMENT = {
    "transposes cancel": (lambda x: t.move_axis(t.move_axis(x, 0, 2), 2, 0), ""),
    "transposes merge": (lambda x: t.swap_axes(t.swap_axes(x, 0, 1), 1, 2), "transpose"),
    "a unit axis moves": (lambda x: t.move_axis(x[None], 0, 2), "reshape"),
    "reshapes cancel": (lambda x: t.reshape(t.reshape(x, [x.size]), x.shape), ""),
    "leading axes regroup": (
        lambda x: t.reshape(t.swap_axes(t.reshape(x[:, None], [-1, 6, 4]), 1, 2), [x.shape[0], 4, 6]),
        "transpose",
    ),
    "moved axes regroup": (
        lambda x: t.reshape(t.swap_axes(t.reshape(x, [-1, 4, 6]), 1, 2), [x.size]),
        "reshape transpose reshape",
    ),
    "slices merge": (lambda x: x[:, ::-1][:, 1::2, 1:][:, 1:], "slice"),
    "flips cancel": (lambda x: t.flip(t.flip(x, 0, 2), 0, 2), ""),
    "a broadcast sinks": (lambda x: t.broadcast_to(x[:, :1], x.shape) + x, "slice add"),
    "a broadcast goes last": (lambda x: t.exp(t.swap_axes(t.full(x.shape, 0, FLOAT32), 0, 1)[1:, None]), "broadcast"),
    "a broadcast is regrouped": (
        lambda x: t.reshape(t.broadcast_to(x[:, :1], x.shape), [-1, 24]),
        "slice broadcast reshape",
    ),
    "a scalar index": (lambda x: pick(x, -2), "slice reshape"),
    "an even index": (lambda x: pick(x, [5, 3, 1]), "slice"),
    "an even index across the end": (lambda x: pick(x, [-1, 0, 1]), "gather"),
    "an uneven index": (lambda x: pick(x, [0, 1, 3]), "gather"),
    "a slice of one part": (lambda x: t.concat([x, -x], 1)[:, 7:11:2], "slice neg"),
    "a slice of two parts": (lambda x: t.concat([x, -x], 1)[:, 5:7], "neg concat slice"),
    "concats nest": (lambda x: t.concat([t.concat([x, x], 1), x], 1), "concat"),
    "concats cross": (lambda x: t.concat([t.concat([x, x], 1)] * 2, 2), "concat concat"),
    "pieces are computed alone": (lambda x: pieces(t.exp(x), slice(2), slice(2, 4)), "slice exp slice exp"),
    "pieces overlap": (lambda x: pieces(t.exp(x), slice(3), slice(1, 4)), "exp slice slice"),
    "the whole is used too": (lambda x: pieces(t.exp(x), slice(1), slice(None)), "exp slice"),
    "pieces of an epilogue": (
        lambda x: pieces(x @ t.constant(normal(4, 4)) + 1, slice(2), slice(2, 4)),
        "matmul add slice slice",
    ),
}


@cases(MOVEMENT)
@pytest.mark.parametrize("symbols", [None, {5: "n"}], ids=["static", "dynamic"])
def test_movement(function, kinds, symbols):
    left = left_of(function, normal(5, 6, 4), symbols=symbols)
    del left["guard"]
    assert left == Counter(kinds.split())


@pytest.mark.parametrize(("index", "symbols"), [(5, None), (-6, None), (7, {5: "n"})])
def test_an_index_that_may_be_out_of_range_is_still_reported(index, symbols):
    graph = traced(lambda x: pick(x, index, 0), normal(5), symbols=symbols)
    simplify(graph)
    with pytest.raises(RunError, match="out of range"):
        interpret(graph, [normal(5)])


@cases(
    {
        "times one": (lambda x: 1 * x / 1, ""),
        "times a row of ones": (lambda x: x * t.constant(np.ones((2, 1), FLOAT32)), "broadcast"),
        "times nearly ones": (lambda x: x * t.constant([[1.0], [2.0], [1.0]]), "mul"),
        "one over": (lambda x: 1 / x, "div"),
        "times zero": (lambda x: x * 0, "mul"),
        "plus zero": (lambda x: x + 0, "add"),
        "minus zero": (lambda x: x - 0, ""),
        "minus itself": (lambda x: x - x, "sub"),
        "a shift that rounds": (lambda x: x + 2.0**23 - 2.0**23, "add add"),
        "integer shifts": (lambda x: t.cast(x > 0, INT32) + 3 - 3, "lt cast"),
        "a known condition": (lambda x: t.where(t.full(x.shape, False, BOOL), t.exp(x), x), ""),
        "a mixed condition": (lambda x: t.where(t.constant(EDGES > 0), -x, x), "neg select"),
        "folding goes on": (lambda x: x * t.exp(t.where(True, 0, x)), ""),
        "a lossless cast": (lambda x: casts(x, FLOAT64, FLOAT32), ""),
        "a lossy cast": (lambda x: casts(x, FLOAT16, FLOAT32), "cast cast"),
        "between halves": (lambda x: casts(x, FLOAT16, BFLOAT16, FLOAT16), "cast cast cast"),
        "a mask's casts": (lambda x: casts(x > 0, UINT8, FLOAT32, INT64, BOOL), "lt"),
        "int64 through float64": (
            lambda x: casts(t.bitcast(casts(x, FLOAT64), INT64), FLOAT64, INT64),
            "cast bitcast cast cast",
        ),
    }
)
def test_arithmetic_keeps_every_special_value(function, kinds):
    assert left_of(function, EDGES) == Counter(kinds.split())


@pytest.mark.parametrize("exponent", [1, 2, 3, -1, 0.5, -0.5, 1.5])
def test_powers(exponent):
    def function(x, exponents):
        return t.power(x, t.constant(np.full(EDGES.shape, exponent, FLOAT32))), t.power(x, exponents)

    assert left_of(function, EDGES, EDGES, tolerance=1e-6)["pow"] == 1 + (exponent == 1.5)


def test_the_root_of_a_sum_of_squares_needs_no_special_case():
    assert left_of(lambda x: t.power(x * x + 1, 0.5), EDGES, tolerance=1e-6) == {"mul": 1, "add": 1, "sqrt": 1}


def conv(x, weight=None):
    spacing = {"strides": (1, 2), "dilations": (1, 1), "before": (1, 0), "after": (0, 1)}
    weight = t.constant(normal(3, 3, 2, 4)) if weight is None else weight
    return emit("conv", x, weight, **spacing, groups=2)


def channels(seed=0):
    return t.constant(normal(4, seed=seed))


def shared_weight(x):
    weight = t.constant(normal(3, 3, 2, 4))
    return conv(x, weight) * channels(1), conv(-x, weight)


@cases(
    {
        "zero padding": (lambda x: conv(t.pad(x, [0, 1, 2, 0], [0, 0, 1, 0])), "conv"),
        "other padding": (lambda x: conv(t.pad(x, [0, 1, 2, 0], [0, 0, 1, 0], 1)), "pad conv"),
        "padded batch": (lambda x: conv(t.pad(x, [1, 0, 0, 0], [0] * 4)), "pad conv"),
        "batch norm": (lambda x: (conv(x) + channels(1) - channels(2)) / channels(3) * channels(4) + 1, "conv add"),
        "a scaled product": (lambda x: channels() * (x @ t.constant(normal(4, 4))), "matmul"),
        "a scale for each row": (lambda x: conv(x) * t.constant(normal(4, 1, 1)), "conv mul"),
        "a scale that adds channels": (lambda x: (x @ t.constant(normal(4, 1))) * channels(), "matmul mul"),
        "dividing by the result": (lambda x: channels() / conv(x), "conv div"),
        "an infinite scale": (lambda x: conv(x) * np.inf, "conv mul"),
        "a shared result": (lambda x: (y := conv(x), y * channels()), "conv mul"),
        "a shared weight": (shared_weight, "conv neg conv"),
        "weights from data": (lambda x: x @ x[0, 0, :4] * channels(), "slice reshape matmul mul"),
        "a shift that rounds": (lambda x: conv(x) + 2.0**23 - 2.0**23, "conv add add"),
    }
)
def test_weights(function, kinds):
    assert left_of(function, normal(2, 5, 6, 4), tolerance=1e-4) == Counter(kinds.split())


def test_rules_enter_loops_but_pull_no_product_into_one():
    def function(x):
        y = x @ t.constant(normal(4, 4))
        return t.loop(3, None, [x], lambda _, carried: (None, [carried[0] * 1 + y * 2], []))[0]

    graph = rewritten([simplify], function, normal(2, 4))
    assert count_kinds(graph.nodes[-1].blocks[0]) == {"mul": 1, "add": 1}


def random_step(draw, x):
    axis = draw(st.integers(0, x.rank - 1))
    size, ends = x.shape[axis], st.none() | st.integers(-4, 4)
    match draw(st.integers(0, 8)):
        case 0:
            return t.transpose(x, draw(st.permutations(range(x.rank))))
        case 1:
            return t.unsqueeze(x, axis)
        case 2 if axis:
            return t.reshape(x, [*x.shape[: axis - 1], x.shape[axis - 1] * size, *x.shape[axis + 1 :]])
        case 3:
            return x[(*[slice(None)] * axis, slice(draw(ends), draw(ends), draw(st.sampled_from([1, 2, -1]))))]
        case 4:
            return t.broadcast_to(x, [2, *(3 if size == 1 else size for size in x.shape)])
        case 5:
            return t.concat([x, t.flip(-x, axis)], axis)
        case 6 if isinstance(size, int) and size:
            return pick(x, draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=3)), axis)
        case 7:
            return x - t.reduce(x, "max", [axis], keepdims=True)
    return abs(x)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([None, {5: "n"}]))
def test_random_chains_keep_their_results(data, symbols):
    def function(x):
        for _ in range(data.draw(st.integers(2, 6))):
            x = random_step(data.draw, x)
        return x

    rewritten([simplify], function, normal(5, 1, 4), symbols=symbols)
