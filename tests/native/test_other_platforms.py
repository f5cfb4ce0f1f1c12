"""Code for other systems is generated here, and needs nothing from them but CPython."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
from support import exported, native

from fuseline import trace as t
from fuseline.codegen import linker
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.math.special import FUNCTIONS
from fuseline.codegen.object_files import undefined_symbols
from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.launch.pool_code import pool_module
from fuseline.errors import UnsupportedError
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from fuseline.ops.composites import elimination, fourier
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.block_quantization import block_matmul
from fuseline.ops.composites.normalization import layer_norm
from fuseline.ops.composites.quantization import centred
from fuseline.ops.composites.special import special
from fuseline.runtime.loading import read_source, runner_for
from fuseline.runtime.model import model_of
from fuseline.runtime.session import Session
from fuseline.target import generic_target, host_target

PLATFORMS = [
    pytest.param("baseline", "aarch64-unknown-linux-gnu", marks=pytest.mark.slow),
    ("baseline", "arm64-apple-darwin"),
    pytest.param("baseline", "x86_64-pc-windows-msvc", marks=pytest.mark.slow),
    ("avx2", "x86_64-pc-windows-msvc"),
    pytest.param("avx512", "x86_64-pc-windows-msvc", marks=pytest.mark.slow),
    ("avx512", "x86_64-unknown-linux-gnu"),
]


def every_kind_of_kernel(image, ids):
    def weight(*shape, dtype=FLOAT32):
        return t.constant(np.random.default_rng(0).standard_normal(shape) * 9, dtype)

    ones = [1, 1]
    x = t.conv(t.cast(image, FLOAT32), weight(64, 3, 7, 7), [2, 2], ones, [3, 3], [3, 3])
    x = t.conv(t.sigmoid(x), weight(64, 64, 3, 3), ones, ones, ones, ones)
    x = t.conv(x, weight(64, 1, 7, 7), ones, ones, [3, 3], [3, 3], groups=64)
    x = t.swap_axes(t.reshape(x, [x.shape[0], 64, -1]), 1, 2) + t.gather(weight(50, 64), [ids])
    x = layer_norm(attention(x, x, x, scale=0.1, zero_masked_rows=True), axis=2, epsilon=1e-5)
    (x,), _ = t.loop(3, None, [x], lambda i, carried: (None, [t.erf(carried[0] @ weight(64, 64))], []))
    quantized = t.cast(t.cast(t.round_even(t.power(x, t.sin(x))), INT8), INT32) @ weight(64, 20, dtype=INT32)
    return [
        t.cast(t.fmod(x, 0.3), BFLOAT16),
        t.cast(t.log(x), FLOAT16),
        t.argsort(x),
        quantized / 3,
        t.true_positions(x),
    ]


def assert_calls_only_cpython(graph, target):
    program = native.compile_with(CpuBackend(target, threads=2), graph.copy()).program
    for images in program.objects, [linker.assemble(pool_module(target))]:
        needed = undefined_symbols(*images)
        assert needed
        assert needed <= set(linker.IMPORTS)


@pytest.mark.parametrize(("level", "triple"), PLATFORMS)
def test_every_kind_of_kernel_calls_only_cpython(level, triple):
    arrays = [np.zeros((1, 3, 64, 64), FLOAT16), np.zeros(1, np.int64)]
    graph = native.trace(every_kind_of_kernel, arrays, [("batch", None, None, None), (None,)])
    assert_calls_only_cpython(graph, generic_target(level, triple))


def numerical_kernels(x, ids):
    spectra = fourier.dft(*fourier.dft(x, None, 2, onesided=True), 1), fourier.dft(x, x, 2, 13 * 11 * 16)
    systems = [elimination.eliminate(x[:, :size, :size], x[:, :size])[0] for size in (4, 64)]
    chained = functools.reduce(lambda y, name: special(name, y), FUNCTIONS, x)
    return [*spectra[0], *spectra[1], *systems, chained, t.fmod(ids / (ids + 1), ids - 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("level", "triple"), PLATFORMS)
def test_numerical_kernels_call_only_cpython(level, triple):
    graph = native.trace(numerical_kernels, [np.zeros((40, 256, 512), FLOAT32), np.zeros(4096, np.int64)])
    assert_calls_only_cpython(graph, generic_target(level, triple))


def byte_product(x):
    return [
        centred(t.cast(x, UINT8), t.constant(3, UINT8))
        @ centred(t.constant(np.ones((64, 48), INT8)), t.constant(0, INT8))
    ]


def packed_product(x):
    weights = t.constant(np.ones((48, 32), UINT8)), t.constant(np.ones((48, 2), FLOAT32))
    return [block_matmul(x, *weights, bits=4, block_size=32, in_bytes=True)]


@pytest.mark.parametrize("function", [byte_product, packed_product])
@pytest.mark.parametrize(
    ("level", "triple", "feature", "left", "encoding"),
    [
        ("avx512", "x86_64-unknown-linux-gnu", "avx512vnni", "uint8", rb"\x62..[\x40-\x5f]\x50"),  # vpdpbusd zmm
        ("avx2", "x86_64-unknown-linux-gnu", "avxvnni", "uint8", rb"\xc4..\x50"),  # vpdpbusd ymm
        ("baseline", "arm64-apple-darwin", "dotprod", "int8", rb"[\x94-\x97\xe0-\xeb][\x80-\xbf][\x4e\x4f]"),  # sdot
    ],
    ids=["avx512vnni", "avxvnni", "dotprod"],
)
def test_products_of_bytes_use_the_instruction_for_them(function, level, triple, feature, left, encoding):
    def count(target):
        graph = native.trace(function, [np.zeros((12, 64), FLOAT32)])
        objects = native.compile_with(CpuBackend(target, threads=1), graph).program.objects
        return len(re.findall(encoding, b"".join(objects), re.DOTALL))

    plain = generic_target(level, triple)
    assert count(replace(plain, features=f"+{feature}", byte_operand=left)) >= count(plain) + 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["resnet50.onnx", "mobilenet_v2.onnx", "minilm.onnx", "gpt2.onnx", "bilstm.pt", "dlrm.pt"]
)
def test_real_models_call_only_cpython(file):
    name, suffix = file.split(".")
    stem, session, graphs = exported.workload(name), Session(threads=2), []
    session.on_version = lambda table, arrays, _: graphs.append(table.trace(arrays)[0])
    with np.load(f"{stem}.npz") as saved:
        model_of(runner_for(read_source(f"{stem}.{suffix}"), session))(
            *(saved[key] for key in saved.files if key != "y")
        )
    for triple in "aarch64-unknown-linux-gnu", "arm64-apple-darwin", "x86_64-pc-windows-msvc":
        assert_calls_only_cpython(graphs[-1], generic_target("avx2", triple))


def test_a_call_into_a_runtime_library_is_refused_rather_than_linked():
    code = Code(module := Module(host_target()), [FLOAT32], FLOAT32)
    code.finish(code.intrinsic("sin", code.parameters[0]))
    code.define("sine")
    with pytest.raises(UnsupportedError, match="sinf"):
        linker.Library(linker.assemble(module), ["sine"])
