import numpy as np
from support.rewriting import count_kinds, normal, rewritten

from fuseline import trace as t
from fuseline.passes.dead_code import remove_dead_code

X, FLAG = normal(4), np.array(True)


def cleaned(function, *arrays):
    return rewritten([remove_dead_code], function, *arrays)


def only(graph, kind):
    (node,) = (node for node in graph.walk() if node.kind == kind)
    return node


def test_an_unused_chain_goes():
    assert count_kinds(cleaned(lambda x: [t.exp(t.sin(x)), -x][1], X)) == {"neg": 1}


def test_a_check_stays_with_all_that_it_needs():
    def function(x):
        t.require_all(x < 100, "too large")
        return x

    assert count_kinds(cleaned(function, X)).keys() >= {"lt", "reduce", "bind", "check"}


def test_a_branch_loses_its_unused_result():
    graph = cleaned(lambda x, flag: t.cond(flag, lambda: [t.exp(x), -x], lambda: [t.sin(x), x])[1], X, FLAG)
    assert count_kinds(graph) == {"if": 1, "neg": 1}
    assert len(only(graph, "fsl::if").outputs) == 1


def test_an_unused_branch_goes_unless_it_holds_a_check():
    def function(x, flag, checked):
        def branch():
            if checked:
                t.require_all(x < 100, "too large")
            return [t.exp(x)]

        t.cond(flag, branch, lambda: [x])
        return x

    assert not count_kinds(cleaned(lambda x, flag: function(x, flag, False), X, FLAG))
    kinds = count_kinds(cleaned(lambda x, flag: function(x, flag, True), X, FLAG))
    assert (kinds["if"], kinds["check"], kinds["exp"]) == (1, 1, 0)


def test_a_result_that_only_binds_a_size_stays():
    graph = cleaned(lambda x, flag: t.iota(t.cond(flag, lambda: [x[:2]], lambda: [x])[0].size), X, FLAG)
    assert len(only(graph, "fsl::if").outputs) == 1


def test_a_loop_keeps_only_the_carried_values_that_a_result_needs():
    def body(_, carried):
        idle, step, total = carried
        return None, [t.sin(idle), step * 2, total + step], [t.exp(total), -total]

    def function(x):
        carried, rows = t.loop(3, None, [x, x, x], body)
        return carried[2], rows[1]

    graph = cleaned(function, X)
    assert count_kinds(graph) == {"loop": 1, "mul": 1, "add": 1, "neg": 1}
    assert len(only(graph, "fsl::loop").outputs) == 3
