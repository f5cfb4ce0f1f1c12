import itertools

import pytest
import torch
from support.script_graphs import behaviour, random_graph, run, values_of

from fuseline import ir
from fuseline.errors import GraphError


def analyse(body, inputs="%x : Tensor, %y : Tensor, %flag : bool, %n : int"):
    fresh = "%a = aten::neg(%x)\n%b = aten::neg(%x)\n%c = aten::neg(%x)"
    graph = ir.parse(f"graph({inputs}):\n{fresh}\n{body}" + ("" if "return" in body else "\nreturn ()"))
    return ir.AliasAnalysis(graph), {value.name: value for value in reversed(list(values_of(graph)))}


@pytest.mark.parametrize(
    ("body", "aliased", "written"),
    [
        ("%r = aten::relu(%a)", "", ""),
        ("%v = aten::t(%a)\n%r = aten::t(%v)", "a", ""),
        ("%v = aten::t(%a)\n%r = aten::relu_(%v)", "a", "a"),
        ("%r = aten::add_(%a, %b, %n)", "a", "a"),
        ("%r = aten::add(%a, %b, %n, %c)", "c", "c"),
        ("%r = aten::relu_(%y)", "xy", "xy"),
        ("%r = my::unknown(%a, %b)", "ab", "ab"),
        ("%l = prim::ListConstruct(%a, %b)\n%r = aten::__getitem__(%l, %n)", "ab", ""),
        ("%l = prim::ListConstruct(%a)\n%m : Tensor[] = aten::append(%l, %b)\n%r = aten::pop(%l, %n)", "ab", ""),
        ("%l = prim::ListConstruct(%a)\n%m : Tensor[] = aten::add(%l, %l)\n%r = prim::ListUnpack(%m)", "a", ""),
        ("%l = prim::ListConstruct(%a)\n%t = prim::TupleConstruct(%l)\n%r : int = my::unknown(%t)", "", "a"),
        ("%l : Tensor[] = aten::chunk(%a, %n, %n)\n%p, %r = prim::ListUnpack(%l)\n%w = aten::relu_(%p)", "a", "a"),
        ("%r = prim::If(%flag)\nblock0():\n-> (%a)\nblock1():\n%w = aten::relu_(%c)\n-> (%b)", "ab", "c"),
        ("%r, %s = prim::Loop(%n, %flag, %a, %b)\nblock0(%i : int, %p, %q):\n-> (%flag, %q, %c)", "abc", ""),
        (
            "%r = my::group_0(%a, %b)\nreturn ()\nwith my::group_0 = graph(%p, %q):\n%w = aten::relu_(%q)\nreturn (%p)",
            "a",
            "b",
        ),
    ],
)
def test_what_a_result_aliases_and_what_is_written(body, aliased, written):
    aliases, values = analyse(body)
    assert "".join(name for name in "abcxy" if aliases.may_alias(values["r"], values[name])) == aliased
    assert "".join(name for name in "abcxy" if aliases.has_writers(values[name])) == written
    assert not aliases.may_alias(values["a"], values["b"])


def test_a_tensor_stored_in_a_module_comes_back_out():
    body = '= prim::SetAttr[name="h"](%self, %a)\n%r = prim::GetAttr[name="h"](%self)\n%w = aten::relu_(%r)'
    aliases, values = analyse(body, "%self : __torch__.Net, %x : Tensor")
    assert [aliases.has_writers(values[name]) for name in "abx"] == [True, False, True]


def test_a_value_with_very_many_sources_keeps_them_all():
    sources = [f"%s{number}" for number in range(200)]
    body = "\n".join(f"{name} = aten::neg(%x)" for name in sources)
    aliases, values = analyse(f"{body}\n%r = my::unknown({', '.join(sources)})")
    assert all(
        aliases.may_alias(values["r"], values[name[1:]]) and aliases.has_writers(values[name[1:]]) for name in sources
    )
    assert not aliases.has_writers(values["a"])


def test_a_read_does_not_cross_a_write_and_a_use_does_not_cross_its_definition():
    aliases, values = analyse("%v = aten::t(%a)\n%r = aten::neg(%v)\n%s = aten::neg(%b)\n%w = aten::relu_(%a)")
    v, r, s, w = (values[name].node for name in "vrsw")
    assert aliases.can_move_after(s, w) and aliases.can_move_before(w, s) and aliases.can_move_after(r, s)
    assert not aliases.can_move_after(r, w) and not aliases.can_move_before(w, r)
    assert not aliases.can_move_before(r, v) and not aliases.can_move_after(v, r)


def test_random_draws_keep_their_order():
    options = "%none, %none, %none, %none, %none"
    aliases, values = analyse(
        f"%none = prim::Constant()\n%p = aten::rand_like(%a, {options})\n%q = aten::rand_like(%b, {options})"
    )
    assert not aliases.can_move_after(values["p"].node, values["q"].node)


def test_nothing_rises_above_a_check_and_no_write_sinks_below_it():
    check = "= prim::If(%flag)\nblock0():\n= prim::RaiseException(%n)\n-> ()\nblock1():\n-> ()"
    aliases, values = analyse(f"%w = aten::relu_(%y)\n%p = aten::neg(%a)\n{check}\n%q = aten::neg(%b)")
    w, p, q = (values[name].node for name in "wpq")
    assert aliases.can_move_after(p, q)
    assert not aliases.can_move_before(q, p) and not aliases.can_move_after(w, q)


def test_a_value_from_elsewhere_is_refused():
    aliases, _ = analyse("")
    with pytest.raises(GraphError, match="has not seen %a"):
        aliases.has_writers(analyse("")[1]["a"])


@pytest.mark.parametrize("seed", range(60))
def test_running_the_graph_bears_out_every_denial(seed):
    """This covers the pairs on which PyTorch's alias_db is less bold, with all the others."""
    graph = ir.parse(random_graph(seed, results=None))
    aliases = ir.AliasAnalysis(graph)
    for flag, shared in itertools.product((False, True), repeat=2):
        results = list(zip(graph.outputs, run(graph, flag, shared), strict=False))
        for (a, x), (b, y) in itertools.combinations(results, 2):
            assert aliases.may_alias(a, b) or x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr()
        # The inputs are made without writes, so any version but the first is the graph's doing.
        assert all(aliases.has_writers(value) or not tensor._version for value, tensor in results)


# PyTorch forgets that a loop may run no iterations, and so return its initial values.
@pytest.mark.parametrize("seed", [seed for seed in range(80) if "Loop" not in random_graph(seed)])
def test_it_is_as_bold_as_pytorch(seed):
    text = random_graph(seed, results=None)
    graph, theirs = ir.parse(text), torch._C.parse_ir(text)
    aliases, database = ir.AliasAnalysis(graph), theirs.alias_db()
    pairs = list(zip(graph.outputs, theirs.outputs(), strict=True))
    for (a, x), (b, y) in itertools.combinations(pairs, 2):
        assert not aliases.may_alias(a, b) or database.may_contain_alias(x, y)


@pytest.mark.parametrize("seed", range(30))
def test_every_move_that_it_allows_keeps_the_results(seed):
    graph = ir.parse(random_graph(seed, size=8))
    aliases, expected = ir.AliasAnalysis(graph), behaviour(graph)
    nodes = [node for node in graph.walk() if node.kind != "prim::Constant"]
    for node, anchor in itertools.permutations(nodes, 2):
        if node.next is not anchor and aliases.can_move_before(node, anchor):
            node.insert_before(anchor)
            graph.verify()
            assert behaviour(graph) == expected
