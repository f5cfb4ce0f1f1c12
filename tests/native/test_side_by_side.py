"""Loops that run side by side."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import native
from support.seeded import normal

from fuseline import trace as t
from fuseline.cancellation import Cancellation
from fuseline.errors import CancelledError, RunError
from fuseline.ops.composites.recurrent import lstm
from fuseline.runtime import compiler
from fuseline.runtime.function import Version
from fuseline.runtime.session import Session
from fuseline.target import host_target


def pairs_in(graph, threads=2, target=None):
    native.optimize(optimized := graph.copy(), target, threads)
    optimized.verify()
    return str(optimized).count("beside=")


def bidirectional(hidden, layers=2):
    shapes = (4 * hidden, 2 * hidden), (4 * hidden, hidden), (4 * hidden,), (4 * hidden,)
    weights = [[[normal(*shape) / 8 for shape in shapes] for _ in range(2)] for _ in range(layers)]

    def model(x):
        start, last = t.full([x.shape[1], hidden], 0, x.dtype), []
        for layer in weights:
            outputs = []
            for reverse, arrays in enumerate(layer):
                y, *states = lstm(x, start, start, *map(t.constant, arrays), reverse=bool(reverse))
                outputs.append(t.tanh(y))  # It stands between the two loops, and must move.
                last += states
            x = t.concat(outputs, 2)
        return [x, *last]

    return model


@pytest.mark.parametrize(("l2_kilobytes", "pairs"), [(32, 1), (64, 0), (128, 1)])
def test_threads_share_each_step_where_only_then_its_weights_stay_in_the_cache(l2_kilobytes, pairs):
    graph = native.trace(bidirectional(64, layers=1), [normal(7, 1, 128)])
    assert pairs_in(graph, target=replace(host_target(), l2_bytes=l2_kilobytes << 10)) == pairs


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_both_directions_of_each_layer_are_right_at_any_size(threads):
    graph = native.trace(bidirectional(24), [normal(7, 3, 48)], [("time", "batch", None)])
    assert pairs_in(graph, threads) == 2 * (threads > 1)
    version, _ = native.compile_graph(graph, threads=threads)
    for sizes in (7, 3), (2, 2), (60, 2), (3, 400), (5, 2):  # 400 rows are shared among five threads, step by step.
        native.assert_agrees(version, graph, [normal(*sizes, 48)])


@pytest.mark.parametrize("threads", [1, 7])
def test_stored_code_runs_on_other_threads(threads):
    graph = native.trace(bidirectional(96, layers=1), arrays := [normal(9, 8, 192)])
    version = Version(compiler.compile_graph(graph.copy(), Session(threads=2)), Session(threads=threads))
    native.assert_agrees(version.entry, graph, arrays)


def test_callers_that_come_together_get_the_same_bits():
    x = normal(40, 2, 48)
    version, _ = native.compile_graph(native.trace(bidirectional(24), [x]))
    expected = version(x)[0]
    with ThreadPoolExecutor(4) as callers:
        assert all(np.array_equal(y[0], expected) for y in callers.map(version, [x] * 200))


def iterated(start, limit, step):
    return t.loop(limit, None, [start], lambda iteration, carried: (None, [step(iteration, carried[0])], []))[0][0]


def test_a_loop_that_needs_the_other_or_is_unlike_it_follows_it():
    def squash(start, limit=9):
        return iterated(start, limit, lambda _, x: t.tanh(x + 1))

    x = normal(5, 8)
    assert pairs_in(native.trace(lambda x: [squash(x), squash(-x)], [x])) == 1
    assert pairs_in(native.trace(lambda x: [squash(squash(x) * 2)], [x])) == 0
    assert pairs_in(native.trace(lambda x: [squash(x), squash(-x, 90)], [x])) == 0
    assert pairs_in(native.trace(lambda x: [squash(x), squash(t.narrow(x, 0, 0, 2))], [x])) == 0


def test_loops_whose_steps_read_unequally_much_are_not_paired():
    def averaged(table):
        return iterated(table[:, :1], 9, lambda _, y: t.reduce(t.tanh(y * table), "add", [1], keepdims=True))

    assert pairs_in(native.trace(lambda *tables: list(map(averaged, tables)), [normal(4, 16), normal(4, 16)])) == 1
    assert pairs_in(native.trace(lambda *tables: list(map(averaged, tables)), [normal(4, 16), normal(4, 900)])) == 0


def test_a_task_keeps_an_input_that_only_it_needs():
    def model(x):
        doubled, tripled = t.exp(x) * 2, t.exp(x * 3)
        first = iterated(x, 3000, lambda _, y: t.tanh(y) * 0.5 + doubled)
        return [first, iterated(-x, 3000, lambda _, y: t.tanh(y) * 0.25 + tripled)]

    graph = native.trace(model, arrays := [normal(4, 50)])
    assert pairs_in(graph) == 1
    native.assert_agrees(native.compile_graph(graph)[0], graph, arrays)


def test_a_pair_inside_a_loop():
    def step(_, x):
        return iterated(x, 20, lambda _, y: t.tanh(y + 1)) - iterated(x * 2, 20, lambda _, y: t.tanh(y - x))

    graph = native.trace(lambda x: [iterated(x, 6, step)], arrays := [normal(30, 40)])
    assert pairs_in(graph) == 1
    native.assert_agrees(native.compile_graph(graph)[0], graph, arrays)


@pytest.mark.parametrize("faulty", [0, 1])
def test_either_task_reports_its_error_and_the_next_call_works(faulty):
    def model(table, *ids):
        def total(ids):
            return iterated(table[0], 500, lambda i, y: y + t.gather(table, [t.gather(ids, [i])]))

        return list(map(total, ids))

    arrays = [normal(6, 300), np.zeros(500, np.int64), np.ones(500, np.int64)]
    graph = native.trace(model, arrays)
    assert pairs_in(graph) == 1
    version, spoiled = native.compile_graph(graph)[0], [array.copy() for array in arrays]
    spoiled[1 + faulty][400] = 77
    with pytest.raises(RunError, match="index 77 is out of range for an axis of size 6"):
        version(*spoiled)
    spoiled[1][499], spoiled[2][0] = 77, 99
    with pytest.raises(RunError, match="index 77"):
        version(*spoiled)
    native.assert_agrees(version, graph, arrays)


def test_endless_tasks_can_be_cancelled():
    graph = native.trace(lambda x: [iterated(y, None, lambda _, z: t.tanh(z)) for y in (x, -x)], [x := normal(99)])
    assert pairs_in(graph) == 1
    version, cancellation = native.compile_graph(graph)[0], Cancellation()
    threading.Timer(0.05, cancellation.set, [True]).start()
    with pytest.raises(CancelledError), cancellation:
        version(x)
