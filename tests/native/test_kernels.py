"""Contractions at sizes that reach what random graphs are too small for: blocking, threads, and special forms."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import native
from support.convolutions import CONVOLUTIONS, traced
from support.native import optimize
from support.seeded import RNG, normal

from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.kernels.contraction import _Contraction
from fuseline.cpu.kernels.tile import choose_tile
from fuseline.ir.types import FLOAT32, INT32
from fuseline.ops.composites.attention import attention
from fuseline.passes.groups import anchor_of
from fuseline.runtime.session import Session
from fuseline.target import PLATFORMS, generic_target, host_target


@pytest.fixture(params=native.targets().values(), ids=native.targets())
def target(request):
    return replace(request.param, guard_pages="after")


def run(function, arrays, target, symbols=None):
    version, _ = native.compile_graph(native.trace(function, arrays, symbols), target)
    return version


def anchors(function, *arrays):
    graph = native.trace(function, arrays)
    optimize(graph)
    return [anchor_of(node.subgraph, CpuBackend(host_target(), 1).kernels) for node in graph.nodes if node.subgraph]


@pytest.mark.parametrize("constant", [True, False], ids=["packed", "unpacked"])
@pytest.mark.parametrize(("first_rows", "depth", "columns"), [(5, 1537, 100), (5, 19, 2101), (196, 64, 384)])
def test_matmul_with_an_epilogue_at_any_number_of_rows(target, constant, first_rows, depth, columns):
    weight, bias = normal(depth, columns), normal(columns)

    def layer(x, w):
        return [t.maximum(x @ (t.constant(weight) if constant else w) + t.constant(bias), 0)]

    version = run(layer, [normal(first_rows, depth), weight], target, [("rows", None), (None, None)])
    for rows in (*range(10), 49, 500):
        x = normal(rows, depth)
        native.assert_close(version(x, weight), np.maximum(x @ weight + bias, 0))


@pytest.mark.parametrize(("rows", "depth", "columns", "by_columns"), [(196, 64, 384, False), (49, 300, 2101, True)])
def test_threads_divide_the_columns_only_of_large_weights(target, monkeypatch, rows, depth, columns, by_columns):
    weight, x, products, emit = normal(depth, columns), normal(rows, depth), [], _Contraction.emit
    monkeypatch.setattr(_Contraction, "emit", lambda self: products.append(self) or emit(self))
    native.assert_close(run(lambda x: [x @ t.constant(weight)], [x], target)(x), x @ weight)
    assert [product.blocks._strip_panels < product.panels for product in products] == [by_columns]


@pytest.mark.parametrize("narrow", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("depth", "columns"), [(50, 2), (7002, 6), (1538, 23)])
def test_a_product_with_few_columns_folds_its_depth(target, narrow, depth, columns):
    weight = normal(depth, columns).astype(narrow).astype(np.float32)
    assert choose_tile(target, 2, FLOAT32, may_fold=True).fold == 2
    version = run(lambda x: [x @ t.constant(weight)], [normal(5, depth)], target, [("rows", None)])
    for rows in (*range(1, 10), 70):
        x = normal(rows, depth)
        native.assert_close(version(x), x @ weight)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_loop_sweeps_weights_that_overflow_the_cache_both_ways(target, rows):
    weight, x = normal(330, 330) / 18, normal(rows, 330)

    def repeat(x):
        return t.loop(3, None, [x], lambda _, carried: (None, [carried[0] @ t.constant(weight)], []))[0]

    native.assert_close(run(repeat, [x], replace(target, l2_bytes=weight.nbytes // 2))(x), x @ weight @ weight @ weight)


def convolution_cases():
    """The quick suite takes each case once fixed and once symbolic, at levels that rotate."""
    levels = native.targets()
    for number, (case, symbolic) in enumerate(itertools.product(CONVOLUTIONS, (False, True))):
        for place, (level, target) in enumerate(levels.items()):
            marks = [] if place == number % len(levels) else [pytest.mark.slow]
            name = f"{level}-{case}-{'symbolic' if symbolic else 'fixed'}"
            yield pytest.param(target, case, symbolic, marks=marks, id=name)


@pytest.mark.parametrize(("target", "case", "symbolic"), list(convolution_cases()), indirect=["target"])
def test_convolution_matches_pytorch(target, case, symbolic):
    shape, weight_shape, options = CONVOLUTIONS[case]
    weight, rank = normal(*weight_shape), len(shape) - 2

    def layer(x):
        return [t.maximum(traced(x, weight, **options), 0)]

    names = [("batch", None, *"dhw"[:rank])] if symbolic else None
    version = run(layer, [normal(*shape)], target, names)
    for sizes in [shape] + [(3, shape[1], *(size - 2 for size in shape[2:]))] * symbolic:
        x = normal(*sizes)
        expected = getattr(F, f"conv{rank}d")(torch.from_numpy(x), torch.from_numpy(weight), **options).relu()
        native.assert_close(version(x), expected.numpy())


@pytest.mark.parametrize(("channels", "taps", "kind"), [(20, 1, "conv"), (64, 3, "winograd"), (20, 5, "paired_conv")])
def test_a_tiny_image_runs_on_the_tiles_of_a_large_one(target, channels, taps, kind, monkeypatch):
    monkeypatch.setattr(cost, "in_pairs", lambda target, conv: 0 if kind == "paired_conv" else np.inf)
    weight, ones, padding = normal(channels, channels, taps, taps), [1, 1], [taps // 2] * 2

    def layer(x):
        return [t.conv(x, t.constant(weight), ones, ones, padding, padding)]

    graph = native.trace(layer, [normal(1, channels, 9, 9)], [(None, None, "h", "w")])
    version, _ = native.compile_graph(graph, target)
    for sides in (1, 1), (1, 2), (3, 1), (2, 2), (3, 3), (5, 5), (3, 11):
        x = normal(1, channels, *sides)
        expected = F.conv2d(torch.from_numpy(x), torch.from_numpy(weight), padding=taps // 2)
        native.assert_close(version(x), expected.numpy())
    optimize(graph, target)
    assert f"fsl::{kind}" in str(graph)


@pytest.mark.parametrize(
    ("channels", "side", "chosen"),
    [(64, 56, "winograd_conv"), (256, 14, "winograd_output"), (4, 56, "conv"), (512, 2, "conv")],
)
def test_winograd_is_chosen_only_where_it_pays(channels, side, chosen):
    weight, ones = normal(channels, channels, 3, 3), [1, 1]
    kinds = anchors(lambda x: [t.conv(x, t.constant(weight), ones, ones, ones, ones)], normal(1, channels, side, side))
    assert f"fsl::{chosen}" in [node.kind for node in kinds]


@pytest.mark.parametrize(("channels", "step"), [(64, "winograd_conv"), (160, "winograd_input")])
def test_winograd_composites_mean_the_convolution(channels, step):
    x, weight, ones = normal(1, channels, 21, 22), normal(channels, channels, 3, 3), [1, 1]
    graph = native.trace(lambda x: [t.conv(x, t.constant(weight), ones, ones, [1, 0], [2, 1])], [x])
    (expected,) = native.interpret(graph, [x])
    optimize(graph, generic_target("avx2", PLATFORMS["x86_64-linux"]))
    assert step in str(graph)
    native.assert_close(native.interpret(graph, [x])[0], expected)


@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_attention_matches_pytorch(target, zero_masked_rows):
    def layer(query, key, value, bias):
        return [attention(query, key, value, bias, scale=0.3, zero_masked_rows=zero_masked_rows)]

    def inputs(queries, keys):
        bias = np.where(normal(queries, keys) > 1, -np.inf, 0).astype(np.float32)
        bias[0] = -np.inf
        return [normal(2, 3, queries, 24), normal(2, 1, keys, 24), normal(2, 1, keys, 40), bias]

    names = [(None, None, "q", None), (None, None, "k", None), (None, None, "k", None), ("q", "k")]
    version = run(layer, inputs(3, 4), target, names)
    for sizes in (1, 1), (2, 77), (7, 16), (211, 130):
        query, key, value, bias = map(torch.from_numpy, arrays := inputs(*sizes))
        weights = (query @ key.mT * 0.3 + bias).softmax(-1)
        native.assert_close(version(*arrays), ((weights.nan_to_num() if zero_masked_rows else weights) @ value).numpy())


@pytest.mark.parametrize(
    ("groups", "depth", "outputs"), [(19, 1, 1), (5, 2, 4), (7, 3, 3), (1, 3, 2), (2, 9, 20), (1, 16, 2)]
)
def test_a_quantized_convolution_is_exact(target, groups, depth, outputs):
    weight, ones = RNG.integers(-128, 128, (groups * outputs, depth, 3, 3), np.int32), [1, 1]
    x = RNG.integers(0, 256, (2, groups * depth, 9, 17), np.uint8)
    version = run(lambda x: [t.conv(t.cast(x, INT32), t.constant(weight), ones, ones, ones, ones, groups)], [x], target)
    expected = F.conv2d(torch.from_numpy(x).double(), torch.from_numpy(weight).double(), padding=1, groups=groups)
    native.assert_close(version(x), expected.int().numpy())


def test_large_integers_do_not_take_the_quantized_path(target):
    weight, x = RNG.integers(-9, 9, (8, 20), np.int32), RNG.integers(-(10**6), 10**6, (5, 8), np.int32)
    native.assert_close(run(lambda x: [x @ t.constant(weight)], [x], target)(x), x @ weight)


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_weights_are_packed_narrow_only_if_that_is_exact(narrow):
    weight, x, session = normal(256, 96).astype(narrow).astype(np.float32), normal(1, 256), Session()
    packed = []
    place_all = session.weights.place_all
    session.weights.place_all = lambda *arguments: packed.extend(place_all(*arguments)) or packed
    version = native.Compiled(native.trace(lambda x: [x @ t.constant(weight)], [x]), session)
    native.assert_close(version(x), x @ weight, tolerance=2e-6)
    assert [array.itemsize for array in packed] == [np.dtype(narrow).itemsize]


@pytest.mark.parametrize("shape", [(300, 200), (40, 50, 30), (200_001,), (2, 140_000)])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_a_large_reduction_takes_two_kernels_and_any_size(shape, combine):
    def total(x):
        return [t.reduce(x, combine, [-1] if shape[0] == 2 else None)]

    # Multiples of 1/256 add exactly in any order. Otherwise a sum near zero is mostly rounding error.
    calls = [[np.round(normal(*shape[:-1], n) * 256) / 256] for n in (shape[-1], 5)]
    stats = native.check(total, *calls, symbols=[(*[None] * (len(shape) - 1), "n")])
    assert stats.kernels == 2


def test_a_long_sum_keeps_its_digits(target):
    x = np.full(3_000_001, 0.1, np.float32)
    native.assert_close(run(lambda x: [t.reduce(x, "add")], [x], target)(x), np.array(300000.1, np.float32), 4e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(("stride", "count"), [(2, 2), (2, 9), (3, 4), (4, 12)])
def test_strided_reads_that_share_a_mask_stop_at_the_end(target, dtype, stride, count):
    def larger(x):
        return [t.maximum(*(t.strided_slice(x, {0: (start, stride, count)}) for start in (0, stride)))]

    x = (normal(count * stride + 1) * 100).astype(dtype)
    version = run(larger, [x], target)
    native.assert_close(version(x), np.maximum(x[:-1:stride], x[stride::stride]))
