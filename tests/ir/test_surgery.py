import itertools
import random

import pytest
from support.script_graphs import behaviour, random_graph, values_of, without_groups

from fuseline import ir
from fuseline.errors import GraphError
from fuseline.ir import surgery


def load(body, inputs="%a : Float(2), %b : Float(2), %flag : bool"):
    graph = ir.parse(f"graph({inputs}):\n{body}")
    return graph, {value.name: node for node in graph.walk() for value in node.outputs}


def names(values):
    return [value.name for value in values]


def kinds(block):
    return [node.kind.partition("::")[2] for node in block.nodes]


CHAIN = """
%one : int = prim::Constant[value=1]()
%p : Float(2) = aten::mul(%a, %b)
%q : Float(2) = aten::add(%p, %a, %one)
%r : Float(2) = aten::relu(%q)
return (%r, %p)
"""


@pytest.mark.parametrize("order", ["rqp", "qpr", "pqr"])
def test_a_chain_becomes_one_group_from_either_end(order):
    graph, nodes = load(CHAIN)
    group = ir.wrap(nodes[order[0]])
    for name in order[1:]:
        assert ir.merge(nodes[name], group) is group
    graph.verify()
    assert list(graph.nodes) == [group]
    assert sorted(names(group.inputs)) == ["a", "b"] and names(group.subgraph.inputs) == names(group.inputs)
    assert sorted(names(group.outputs)) == ["p", "r"] and names(graph.outputs) == ["r", "p"]
    assert sorted(kinds(group.subgraph)) == ["Constant", "add", "mul", "relu"]
    assert ir.group_name(group) == "fused_mul_add_relu"


def test_own_inputs_come_before_those_that_blocks_close_over():
    graph, nodes = load(
        "%k : int = prim::Constant[value=2]()\n"
        "%r = prim::If(%flag)\nblock0():\n%m = aten::mul(%b, %k)\n-> (%m)\nblock1():\n-> (%a)\nreturn (%r, %k)"
    )
    assert names(ir.wrap(nodes["r"]).inputs) == ["flag", "b", "a"]
    assert kinds(graph) == ["Constant", "FusionGroup"]
    graph.verify()


def test_a_constant_is_cloned_once_and_merging_it_afterwards_changes_nothing():
    graph, nodes = load(
        "%k : int = prim::Constant[value=2]()\n%p = aten::mul(%a, %k)\n%q = aten::mul(%p, %k)\nreturn (%q)"
    )
    group = ir.wrap(nodes["q"])
    ir.merge(nodes["p"], group)
    ir.merge(nodes["k"], group)
    assert kinds(graph) == ["FusionGroup"] and kinds(group.subgraph) == ["Constant", "mul", "mul"]
    graph.verify()


def test_a_group_of_the_same_kind_dissolves_and_another_nests():
    for kind, inner in (("prim::FusionGroup", ["mul", "Constant", "add"]), ("my::npu", ["npu", "Constant", "add"])):
        graph, nodes = load(CHAIN)
        group = ir.merge(ir.wrap(nodes["p"], kind), ir.wrap(nodes["q"]))
        assert kinds(group.subgraph) == inner
        graph.verify()


def test_another_user_moves_behind_the_group():
    graph, nodes = load("%p = aten::neg(%a)\n%other = aten::relu(%p)\n%q = aten::tanh(%p)\nreturn (%q, %other)")
    ir.merge(nodes["p"], ir.wrap(nodes["q"]))
    assert kinds(graph) == ["FusionGroup", "relu"]
    graph.verify()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("%m = aten::relu(%p)", "a cycle through %m = aten::relu"),
        ("%m = prim::If(%flag)\nblock0():\n-> (%p)\nblock1():\n-> (%a)", "a cycle through %m = prim::If"),
        ("%m = aten::relu_(%b)", "a read would move across a write, at %m"),
        ("%m = my::unknown(%a)", "a read would move across a write"),
    ],
)
@pytest.mark.parametrize(("wrapped", "merged"), ["pq", "qp"])
def test_an_illegal_merge_is_refused_and_changes_nothing(middle, reason, wrapped, merged):
    graph, nodes = load(f"%p = aten::neg(%a)\n{middle}\n%q = aten::mul(%p, %m)\nreturn (%q)")
    group = ir.wrap(nodes[wrapped])
    before = str(graph)
    assert not ir.can_merge(nodes[merged], group)
    with pytest.raises(GraphError, match=reason):
        ir.merge(nodes[merged], group)
    assert str(graph) == before


def test_misuse_is_explained():
    graph, nodes = load(
        "%p = aten::neg(%a)\n%r = prim::If(%flag)\nblock0():\n%m = aten::neg(%p)\n-> (%m)\n"
        "block1():\n-> (%a)\nreturn (%r)"
    )
    stale = ir.AliasAnalysis(graph)
    with pytest.raises(GraphError, match="is not a group"):
        ir.unmerge(nodes["p"])
    group = ir.wrap(nodes["p"])
    with pytest.raises(GraphError, match="not in the same block"):
        ir.merge(nodes["m"], group)
    with pytest.raises(GraphError, match="the same node"):
        ir.merge(group, group)
    before = str(graph)
    with pytest.raises(GraphError, match="has not seen"):
        ir.merge(nodes["r"], group, stale)
    assert str(graph) == before


def test_a_primitive_sinks_to_its_group_without_a_look_at_the_nodes_between(monkeypatch):
    graph, nodes = load(
        "%w : Float(2) = fsl::constant[value=Float(2){1., 2.}]()\n%k : Float() = fsl::constant[value={3.}]()\n"
        "%p : Float(2) = fsl::mul(%a, %w)\n= fsl::bind[symbols=(n,)](%size)\n"
        "%q : Float(2) = fsl::add(%p, %k)\nreturn (%q)",
        "%a : Float(2), %size : Long()",
    )
    monkeypatch.delattr(surgery, "nodes_between")
    group = ir.merge(nodes["p"], ir.wrap(nodes["q"], "fsl::fused"))
    assert kinds(graph) == ["constant", "bind", "fused"] and names(group.inputs) == ["a", "w"]


def test_unmerging_a_group_that_returns_an_input_and_a_value_twice():
    graph, nodes = load(
        "%p, %q, %r = my::g_0(%a)\nreturn (%p, %q, %r)\n"
        "with my::g_0 = graph(%x):\n%y = aten::neg(%x)\nreturn (%y, %x, %y)"
    )
    ir.unmerge(nodes["p"])
    assert names(graph.outputs) == ["p", "a", "p"]
    graph.verify()


def test_a_long_name_is_cut_and_hashed():
    def name(last, length):
        _, nodes = load(f"%p = aten::softplus(%a)\n%q = aten::{last}(%p)\nreturn (%q)")
        return ir.group_name(ir.merge(nodes["p"], ir.wrap(nodes["q"])), length, "npu")

    assert name("sigmoid", 20) == "npu_softplus_sigmoid"
    assert name("sigmoid", 19) == "npu_softpl_66447084"  # The same in every process.
    assert name("sigmoid_", 19) != name("sigmoid", 19)
    assert [len(name("sigmoid", length)) for length in range(1, 20)] == list(range(1, 20))


def types_by_name(graph):
    return {value.name: value.type for value in values_of(graph) if value.name.startswith("v")}


def assert_answers_as_a_fresh_analysis(graph, aliases):
    fresh, values = ir.AliasAnalysis(graph), list(values_of(graph))
    assert list(map(aliases.has_writers, values)) == list(map(fresh.has_writers, values))
    for a, b in itertools.combinations(values, 2):
        assert aliases.may_alias(a, b) == fresh.may_alias(a, b), (a, b)
    for node, anchor in itertools.permutations(graph.nodes, 2):
        assert aliases.can_move_before(node, anchor) == fresh.can_move_before(node, anchor)


@pytest.mark.parametrize("seed", range(60))
def test_merging_and_unmerging_keep_results_types_and_the_analysis(seed):
    graph, choices = ir.parse(random_graph(seed)), random.Random(seed)
    expected, types = behaviour(graph), types_by_name(graph)
    aliases = ir.AliasAnalysis(graph) if seed % 3 else None
    for step in range(30):
        node = choices.choice(list(graph.walk()))
        groups = [other for other in node.block.nodes if other.subgraph and other is not node]
        if node.subgraph and choices.random() < 0.3:
            ir.unmerge(node, aliases)
        elif groups and choices.random() < 0.8:
            before = str(graph)
            try:
                ir.merge(node, choices.choice(groups), aliases)
            except GraphError:
                assert str(graph) == before
        elif not node.subgraph:
            ir.wrap(node, aliases=aliases)
        if step % 10 == 9:
            graph.verify()
            assert behaviour(graph) == expected
            assert str(ir.parse(str(graph))) == str(graph)
            if aliases:
                assert_answers_as_a_fresh_analysis(graph, aliases)
    assert types_by_name(without_groups(graph)) == types


@pytest.mark.parametrize("seed", range(30))
def test_partitions_hold_the_supported_nodes_and_keep_the_results(seed):
    graph, seen = ir.parse(random_graph(seed, size=20)), []
    expected = behaviour(graph)
    supported = {"aten::neg", "aten::mul", "aten::add", "aten::t", "aten::add_"}
    groups = ir.partition(graph, lambda node: node.kind in supported, seen.append, "my::npu")
    graph.verify()
    assert seen == groups == [node for node in graph.walk() if node.kind == "my::npu"]
    assert supported.isdisjoint(node.kind for node in graph.walk())
    assert {node.kind for group in groups for node in group.subgraph.nodes} <= supported | {"prim::Constant"}
    assert behaviour(graph) == expected
