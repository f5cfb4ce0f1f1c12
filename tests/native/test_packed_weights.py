"""Seeded random products with weights of a few bits, against the reference interpreter and between guard pages."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import native

from fuseline import trace as t
from fuseline.ops.composites.block_quantization import block_matmul
from fuseline.target import host_target

# The forms of instructions that this CPU lacks run through their generic twins.
TARGETS = native.targets() | {"host": host_target()}
TARGETS |= {f"{left}-quads": replace(TARGETS["baseline"], byte_operand=left) for left in ("uint8", "int8")}
FORMS = [(4, True), (8, True), (4, False), (2, True), (8, False), (2, False)]


def product(weights, **attrs):
    return lambda x: [block_matmul(x, *map(t.constant, weights), **attrs) + 1]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 18))])
@pytest.mark.parametrize("name", TARGETS)
def test_products_agree_with_the_reference(name, seed):
    chance = random.Random(f"{name} {seed}")
    generator, (bits, in_bytes) = np.random.default_rng(chance.getrandbits(32)), FORMS[seed % len(FORMS)]
    block_size, depth = chance.choice([16, 32, 32, 128]), chance.choice([1, 16, 45, 128, 300])
    blocks = (chance.choice([1, 5, 16, 70]), -(-depth // block_size))
    weights = [
        generator.integers(0, 256, (blocks[0], blocks[1] * block_size * bits // 8), "uint8"),
        generator.standard_normal(blocks).astype(chance.choice(["float32", "float16"])),
    ]
    if dtype := chance.choice([None, None, "uint8", "float32", "float16"]):
        weights.append(generator.uniform(0, 2**bits, blocks).astype(dtype))
    is_dynamic = chance.random() < 0.4
    sizes = [5, 0, 1, 2, 3, 4, 7, 230] if is_dynamic else [chance.choice([1, 3, 4, 13, 50])]
    calls = [[generator.standard_normal((1, rows, depth), "float32")] for rows in sizes]
    function = product(weights, bits=bits, block_size=block_size, in_bytes=in_bytes)
    target = replace(TARGETS[name], guard_pages=chance.choice(["before", "after"]))
    native.check(function, *calls, symbols=[(None, "n", None)] if is_dynamic else None, target=target)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", TARGETS)
def test_the_largest_sums_do_not_saturate(name, bits):
    packed = np.repeat(np.uint8([[0], [255]]), 64 * bits // 8, axis=1)
    x = np.float32([[127] * 64, [-127] * 64, [127, 127, -127, -127] * 16])
    function = product([packed, np.ones((2, 2), "float32")], bits=bits, block_size=32, in_bytes=True)
    version, _ = native.compile_graph(native.trace(function, [x]), TARGETS[name])
    expected = x.sum(1, keepdims=True) * [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] + 1
    np.testing.assert_array_equal(np.reshape(version(x), (3, 2)), expected)


def test_a_row_that_is_not_finite_spoils_only_itself():
    x = np.ones((5, 64), "float32")
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, -np.inf, 0, 1e-42
    weights = [np.full((3, 32), 0x99, "uint8"), np.ones((3, 2), "float32")]
    version, _ = native.compile_graph(native.trace(product(weights, bits=4, block_size=32, in_bytes=True), [x]))
    np.testing.assert_allclose(np.reshape(version(x), (5, 3))[:, 0], [np.nan, np.nan, 1, 1, 65], rtol=1e-6)
