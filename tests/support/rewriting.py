"""Check a graph pass against the reference interpreter."""

from collections import Counter

import numpy as np

from fuseline import trace as t
from fuseline.prims.elementwise import widen
from fuseline.prims.interpreter import interpret


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def traced(function, *arrays, symbols=None):
    """The graph of `function`. `symbols` maps a size to the name that makes it dynamic."""

    def flat(inputs):
        results = function(*inputs)
        return results if isinstance(results, (tuple, list)) else [results]

    names = symbols or {}
    return t.trace_function(flat, [t.Example(f"x{n}", x, tuple(map(names.get, x.shape))) for n, x in enumerate(arrays)])


def count_kinds(graph):
    return Counter(node.kind.removeprefix("fsl::") for node in graph.walk() if node.kind != "fsl::constant")


def rewritten(passes, function, *arrays, symbols=None, tolerance=0):
    """The graph of `function` after `passes`, each of which must leave it valid and its results the same."""
    graph = traced(function, *arrays, symbols=symbols)
    expected = interpret(graph, arrays)
    types = [value.type for value in graph.outputs]
    for run in passes:
        run(graph)
        graph.verify()
        assert [value.type for value in graph.outputs] == types
        for actual, wanted in zip(map(widen, interpret(graph, arrays)), map(widen, expected), strict=True):
            if tolerance:
                np.testing.assert_allclose(actual, wanted, tolerance, tolerance)
            else:
                np.testing.assert_array_equal(actual, wanted)
            zeros = (wanted == 0) & (actual == 0) & (tolerance == 0)
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(wanted[zeros]))
    return graph
