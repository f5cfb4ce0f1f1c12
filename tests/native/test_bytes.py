"""Seeded random products and convolutions of bytes, whose sums must be exactly the reference interpreter's."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import native
from support.seeded import RNG

from fuseline import trace as t
from fuseline.cpu.kernels.quantized import byte_winograd
from fuseline.cpu.kernels.quantized.byte_tile import BytePanels, ByteTile
from fuseline.ops.composites.quantization import centred, dequantize, quantize
from fuseline.prims.interpreter import interpret
from fuseline.target import PLATFORMS, generic_target, host_target

# The forms of instructions that this CPU lacks run through their generic twins.
TARGETS = native.targets() | {"host": host_target()}
TARGETS |= {f"{left}-quads": replace(TARGETS["baseline"], byte_operand=left) for left in ("uint8", "int8")}
TARGETS["wide-quads"] = replace(host_target(), vector_bytes=64, registers=32, byte_operand="uint8", features="")


def draw(chance, shape, dtype):
    """Often only the extremes, which is where an instruction would saturate."""
    limits, generator = np.iinfo(dtype), np.random.default_rng(chance.getrandbits(32))
    if chance.random() < 0.3:
        return generator.choice(np.array([limits.min, limits.max], dtype), shape)
    if chance.random() < 0.5 and len(shape) > 1:  # As trained weights are: small, but for a few that must be split.
        values = np.where(generator.random(shape) < 0.002, 127, generator.normal(0, 12, shape)) * chance.choice([1, -1])
        return (values + (limits.min + 128)).astype(dtype)
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def zero_point(chance, dtype, shape):
    return np.zeros((), dtype) if chance.random() < 0.3 else draw(chance, chance.choice([(), shape]), dtype)


def product(chance, left, right):
    depth, columns = chance.choice([1, 3, 8, 30, 129, 700]), chance.choice([1, 5, 16, 24, 70])
    weight, zero = draw(chance, (depth, columns), right), zero_point(chance, right, (columns,))
    is_per_row = chance.random() < 0.3

    def function(x, x_zero):
        return [centred(x, x_zero) @ centred(t.constant(weight), t.constant(zero))]

    def call(rows):
        return [draw(chance, (2, rows, depth), left), draw(chance, (rows, 1) if is_per_row else (), left)]

    return function, call, [(None, "n", None), ("n", None) if is_per_row else ()]


def convolution(chance, left, right):
    groups, depth, outputs = chance.choice([(1, 3, 16), (1, 20, 9), (1, 64, 40), (2, 6, 20), (19, 1, 1), (8, 2, 2)])
    kernel = chance.choice([(1, 1), (3, 3), (2, 5)])
    weight = draw(chance, (groups * outputs, depth, *kernel), right)
    zero, fixed = zero_point(chance, right, (groups * outputs, 1, 1, 1)), chance.choice([None, draw(chance, (), left)])
    strides, dilations, before, after = ([chance.randint(low, 2) for _ in kernel] for low in (1, 1, 0, 0))

    def function(x, x_zero):
        image = centred(x, x_zero if fixed is None else t.constant(fixed))
        return [t.conv(image, centred(t.constant(weight), t.constant(zero)), strides, dilations, before, after, groups)]

    def call(height):
        return [draw(chance, (1, groups * depth, height + 4, 11), left), draw(chance, (), left)]

    return function, call, [(None, None, "n", None), ()]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 24))])
@pytest.mark.parametrize("name", TARGETS)
def test_integer_sums_are_exact(name, seed):
    chance = random.Random(f"{name} {seed}")
    function, call, symbols = (product, convolution)[seed % 2](chance, *chance.choices(["uint8", "int8"], k=2))
    is_dynamic = chance.random() < 0.5
    calls = [call(size) for size in chance.sample([2, 7, 13, 50], 3 if is_dynamic else 1)]
    graph = native.trace(function, calls[0], symbols if is_dynamic else None)
    version, _ = native.compile_graph(graph, replace(TARGETS[name], guard_pages=chance.choice(["before", "after"])))
    for arrays in calls:
        native.assert_agrees(version, graph, arrays)
    native.optimize(graph, TARGETS[name])
    kinds = {node.kind for group in graph.nodes if group.subgraph for node in group.subgraph.nodes}
    assert kinds & {"fsl::byte_matmul", "fsl::byte_conv"} and not kinds & {"fsl::matmul", "fsl::conv"}


@pytest.fixture
def winograd_calls(monkeypatch):
    """Makes Winograd's method the cheapest wherever it applies, and lists the kernels that it generates."""
    calls, emit = [], byte_winograd._ByteWinograd.emit
    monkeypatch.setattr(byte_winograd.cost, "winograd", lambda *_, **__: -np.inf)
    monkeypatch.setattr(byte_winograd._ByteWinograd, "emit", lambda kernel: calls.append(emit(kernel)))
    return calls


def three_by_three(weight, before=(1, 1), after=(1, 1)):
    def function(x, zero):
        right = centred(t.constant(weight), t.constant(0, weight.dtype))
        return [t.conv(centred(x, zero), right, [1, 1], [1, 1], before, after)]

    return function


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
@pytest.mark.parametrize("name", native.targets())
def test_winograd_sums_are_exact(name, seed, winograd_calls):
    chance = random.Random(f"{name} {seed}")
    left, depth = chance.choice(["uint8", "int8"]), chance.choice([4, 20, 64, 96])
    weight = draw(chance, (chance.choice([5, 16, 70]), depth, 3, 3), "int8")
    function = three_by_three(weight, *([chance.randint(0, 2) for _ in "hw"] for _ in range(2)))
    shapes = [(chance.randint(2, 3), depth, chance.randint(4, 20), chance.randint(4, 20)) for _ in range(1 + seed % 2)]
    calls = [[draw(chance, shape, left), draw(chance, (), left)] for shape in shapes]
    target = replace(TARGETS[name], byte_operand="int16", guard_pages=chance.choice(["before", "after"]))
    native.check(function, *calls, symbols=[("n", None, "h", "w"), ()] if seed % 2 else None, target=target)
    assert winograd_calls


@pytest.mark.parametrize(("depth", "is_winograd"), [(1824, True), (1828, False)])
def test_winograd_is_left_where_four_times_a_sum_would_overflow(depth, is_winograd, winograd_calls):
    arrays = [np.full((1, depth, 4, 4), 255, "uint8"), np.array(0, "uint8")]
    function = three_by_three(np.full((16, depth, 3, 3), -128, "int8"))
    native.check(function, arrays, target=TARGETS["baseline"])
    assert bool(winograd_calls) == is_winograd


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_quantize_rounds_to_even_and_saturates(dtype):
    x = np.float32([*np.arange(-9, 9) / 4, 1e9, -1e9, np.inf, -np.inf, np.nan, 70000, 127.25, -16384.25])
    limits = np.iinfo(dtype)
    for zero in 0, 7:
        expected = np.clip(np.nan_to_num(np.rint(x * 2) + zero, nan=-np.inf), limits.min, limits.max).astype(dtype)
        arrays = [x, np.array(zero, dtype)]
        graph = native.trace(lambda x, zero: [quantize(x, t.constant(0.5), zero)], arrays)
        for result in native.compile_graph(graph)[0](*arrays), *interpret(graph, arrays):
            np.testing.assert_array_equal(result, expected, strict=True)


def test_a_residual_block_keeps_every_activation_in_bytes():
    chance, scale, zero = random.Random(0), np.float32(0.05), np.uint8(120)

    def stored(x):
        return dequantize(quantize(x, t.constant(scale), t.constant(zero)), t.constant(scale), t.constant(zero))

    def layer(x, size, groups=1):
        weight = t.constant(draw(chance, (32, 32 // groups, size, size), "int8"))
        factors = dequantize(weight, t.constant(np.linspace(1e-4, 1e-3, 32, dtype="float32").reshape(-1, 1, 1, 1)))
        return stored(t.conv(x, factors, [1, 1], [1, 1], [size // 2] * 2, [size // 2] * 2, groups) + 0.25)

    def network(x):
        x = layer(stored(x), 3)
        x = stored(
            t.reduce(
                t.windows(t.pad(x, [0, 0, 1, 1], [0, 0, 1, 1], -np.inf), [2, 3], [3, 3], [2, 2], [1, 1]),
                "max",
                [-2, -1],
            )
        )
        x = stored(t.maximum(layer(layer(x, 3, groups=32), 1) + layer(x, 1), 0))
        x = stored(t.concat([x, layer(x, 1)], 1))
        return [quantize(x, t.constant(scale), t.constant(zero))]

    arrays = [np.random.default_rng(0).standard_normal((1, 32, 12, 12), np.float32)]
    graph = native.trace(network, arrays)
    (expected,), actual = interpret(graph, arrays), native.compile_graph(graph)[0](*arrays)
    assert (
        len(np.unique(expected)) > 10
        and abs(actual.astype(int) - expected).max() <= 1
        and (actual != expected).mean() < 0.01
    )
    native.optimize(graph)
    assert {node.output.dtype.name for node in graph.nodes if node.subgraph} == {"uint8"}


@pytest.mark.parametrize("padding", [1, 3])
def test_a_window_of_padding_alone_gives_minus_infinity(padding):
    def layer(x):
        padded = t.pad(dequantize(x, t.constant(0.5), t.constant(3, x.dtype)), [0, padding], [0, padding], -np.inf)
        return [t.reduce(t.windows(padded, [1], [3], [1], [1]), "max", [2])]

    native.check(layer, [np.arange(40, dtype=np.uint8).reshape(2, 20)])


def test_constants_that_a_scale_would_overflow():
    def layer(x):
        scale, zero = t.constant(0.01), t.constant(3, x.dtype)
        return [quantize(dequantize(x, scale, zero) - 3e38 + 3e38, scale * 2, zero)]

    native.check(layer, [np.arange(40, dtype=np.uint8)])


@pytest.mark.parametrize(("byte_operand", "splits"), [("uint8", 0), ("int16", 0), ("int16", 30)])
@pytest.mark.parametrize("groups", [1, 2])
def test_packed_bytes_give_their_weights_back(byte_operand, splits, groups):
    target = replace(generic_target("avx2", PLATFORMS["x86_64-linux"]), byte_operand=byte_operand)
    weight = RNG.integers(-128, 128, (42, 11, 3, 3), np.int8).transpose(2, 3, 1, 0)
    packing = BytePanels(ByteTile.choose(target, 99, 42 // groups, splits), groups)
    packing.unpack(packing(weight, np.empty).view(np.uint8).ravel(), unpacked := np.zeros_like(weight))
    np.testing.assert_array_equal(unpacked, weight)
