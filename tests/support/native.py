"""Running a function of tensors both as generated code and in the reference interpreter."""

from dataclasses import replace

import numpy as np

from fuseline import trace as t
from fuseline.cpu.backend import CpuBackend
from fuseline.passes.pipeline import run_passes
from fuseline.prims.interpreter import interpret
from fuseline.runtime import compiler
from fuseline.runtime.function import Version
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import row_major
from fuseline.target import generic_target, host_levels, host_target


def targets():
    """Every level that this CPU runs. Without AVX-512, its tiles and widths still run, split by LLVM."""
    found = {level: generic_target(level, host_target().triple) for level in host_levels()}
    if "avx512" not in found:
        found["avx512-shaped"] = replace(host_target(), vector_bytes=64, registers=32)
    return found


def trace(function, arrays, symbols=None):
    """`symbols` gives each input's axis names, as in `[("batch", None)]`."""
    symbols = symbols or [(None,) * array.ndim for array in arrays]
    examples = [t.Example(f"x{n}", *pair) for n, pair in enumerate(zip(arrays, symbols, strict=True))]
    return t.trace_function(lambda inputs: function(*inputs), examples)


def compile_with(backend, graph):
    backend.optimize(graph)
    return backend.generate(graph)


def optimize(graph, target=None, threads=2):
    run_passes(graph, CpuBackend(target or host_target(), threads))


class Compiled(Version):
    """A graph as one version, which can be called."""

    def __init__(self, graph, session):
        super().__init__(compiler.compile_graph(graph, session), session)

    def __call__(self, *arrays):
        results = self.entry(*map(row_major, arrays))
        assert results is not None, self.key.signature.failed_guard(arrays)
        return results


def compile_graph(graph, target=None, threads=2):
    session = Session(threads=threads)
    session.target = target or session.target
    return Compiled(graph.copy(), session), session.stats


def assert_close(actual, expected, tolerance=2e-5):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 1e-2 if expected.itemsize == 2 else tolerance
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_agrees(version, graph, arrays):
    results = version(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    for actual, expected in zip(results, interpret(graph, arrays), strict=True):
        assert_close(actual, expected)


def check(function, *calls, symbols=None, target=None):
    """Compile for the first call, then compare every call with the reference. Gives the statistics."""
    graph = trace(function, calls[0], symbols)
    version, stats = compile_graph(graph, target)
    for arrays in calls:
        assert_agrees(version, graph, arrays)
    return stats
