"""What shares a kernel, what does not, and what shares memory."""

import pytest
from support import native
from support.native import optimize
from support.seeded import normal

from fuseline import trace as t
from fuseline.cpu.backend import CpuBackend
from fuseline.ops.composites.activations import gelu
from fuseline.ops.composites.normalization import layer_norm
from fuseline.passes.fuse import MOST_NODES
from fuseline.passes.memory import plan_memory
from fuseline.target import host_target


def optimized(function, *arrays):
    graph = native.trace(function, arrays)
    optimize(graph)
    graph.verify()
    return graph


def groups(function, *arrays):
    native.check(function, arrays)
    subgraphs = [node.subgraph for node in optimized(function, *arrays).walk() if node.subgraph]
    return [[node.kind[5:] for node in graph.nodes if node.kind != "fsl::constant"] for graph in subgraphs]


def test_bias_activation_and_residual_join_their_product():
    weight, bias = normal(24, 24), normal(24)
    found = groups(lambda x: [gelu(x @ t.constant(weight) + t.constant(bias), approximate=False) + x], normal(7, 24))
    assert found == [["matmul", "add", "gelu", "add"]]


def test_an_operand_that_widens_the_result_stays_out_of_the_epilogue():
    weight = normal(6, 5)
    assert groups(lambda x, y: [x @ t.constant(weight) + y], normal(4, 6), normal(3, 4, 5)) == [["matmul"], ["add"]]


def test_layer_norm_is_one_kernel_with_the_sum_before_it():
    assert len(groups(lambda x, y: [layer_norm(x + y, axis=1, epsilon=1e-5)], normal(5, 40), normal(5, 40))) == 1


def test_work_is_not_repeated_under_a_broadcast():
    assert groups(lambda x, y: [t.exp(x) * y], normal(40), normal(30, 40)) == [["exp"], ["mul"]]


def test_views_cost_no_kernel():
    assert len(groups(lambda x: [t.tanh(t.transpose(t.reshape(x, [6, 20]), [1, 0])[2:9])], normal(120))) == 1


def test_convolutions_stay_channels_last_between_layers():
    first, second, ones = normal(40, 9, 3, 3), normal(40, 40, 3, 3), [1, 1]

    def net(x):
        y = t.maximum(t.conv(x, t.constant(first), ones, ones, ones, ones), 0)
        y = t.reduce(t.windows(t.pad(y, [0, 0, 1, 1], [0] * 4), [2, 3], [2, 2], [2, 2], ones), "max", [4, 5])
        return [t.conv(y, t.constant(second), ones, ones, ones, ones) + y]

    assert ["transpose" in kinds for kinds in groups(net, normal(1, 9, 8, 8))] == [True, False, False, False, True]


def test_a_long_chain_is_cut_into_groups_that_share_code():
    def chain(x):
        for _ in range(10 * MOST_NODES):
            x = t.tanh(x)
        return [x]

    compiled = native.compile_with(CpuBackend(host_target(), threads=1), native.trace(chain, [normal(9)]))
    assert (len(compiled.launches), compiled.program.kernels, len(compiled.plan.arena)) == (10, 1, 2)


@pytest.mark.parametrize(("trips", "hoisted"), [(6, True), (2, False)])
def test_a_product_of_each_row_leaves_a_loop_that_visits_them_all(trips, hoisted):
    weight = normal(8, 8)

    def recur(xs, state):
        def step(i, carried):
            return None, [t.tanh(t.gather(xs, [i]) @ t.constant(weight) + carried[0])], []

        return t.loop(trips, None, [state], step)[0]

    assert (groups(recur, normal(6, 3, 8), normal(3, 8))[0][-1] == "matmul") == hoisted


@pytest.mark.parametrize("base_is_read_later", [False, True])
def test_an_update_is_in_place_unless_the_old_value_is_needed(base_is_read_later):
    def function(x, row):
        base = t.exp(x)
        updated = t.update_slice(base, row, [1, 0], [1, 1])
        return [t.scan(updated - base if base_is_read_later else updated, "add", 0)]

    native.check(function, arrays := [normal(4, 9), normal(1, 9)])
    assert len(plan_memory(optimized(function, *arrays)).arena) == 1 + base_is_read_later
