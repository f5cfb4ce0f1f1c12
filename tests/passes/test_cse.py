import numpy as np
from support.rewriting import count_kinds, normal, rewritten, traced

from fuseline import trace as t
from fuseline.passes.cse import merge_duplicates
from fuseline.trace.tensor import emit

X, Y = normal(4), normal(4, seed=1)


def merged(function, *arrays):
    return count_kinds(rewritten([merge_duplicates], function, *arrays))


def test_equal_chains_merge():
    assert merged(lambda x: (t.exp(x * 2), t.exp(x * 2), x * 3), X) == {"mul": 2, "exp": 1}


def test_operands_commute_only_where_the_operator_does():
    assert merged(lambda x, y: (x + y, y + x, x - y, y - x, x + x), X, Y) == {"add": 2, "sub": 2}


def test_constants_differ_by_sign_dtype_and_shape():
    arrays = [np.float32(0), np.float32(-0.0), np.int32(0), np.zeros(1, "f"), np.float32(0)]
    assert len(rewritten([merge_duplicates], lambda: [t.constant(x) for x in arrays]).nodes) == 4


def test_large_constants_merge_only_if_they_are_the_same_memory():
    weight = normal(200, 200)
    arrays = [weight, weight[:], weight.T, weight.copy()]
    assert len(rewritten([merge_duplicates], lambda: [t.constant(x) for x in arrays]).nodes) == 3


def test_a_block_reuses_what_came_before_it_but_lends_nothing():
    def function(x, flag):
        return t.exp(x), *t.cond(flag, lambda: [t.exp(x), t.sin(x)], lambda: [t.exp(x), t.sin(x)]), t.sin(x)

    assert merged(function, X, np.array(False)) == {"if": 1, "exp": 1, "sin": 3}


def test_random_draws_stay_apart():
    graph = traced(lambda: [emit("entropy"), emit("entropy")])
    merge_duplicates(graph)
    assert count_kinds(graph) == {"entropy": 2}
