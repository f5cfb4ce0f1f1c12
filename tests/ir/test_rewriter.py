import numpy as np
import pytest
import torch
from support.script_graphs import PURE, VIEWS, WRITES, behaviour, random_graph

from fuseline import ir
from fuseline.errors import FormatError, GraphError
from fuseline.ir import Rule, op
from fuseline.ir.types import FLOAT32, TensorType
from fuseline.prims.interpreter import interpret


def load(body, inputs="%a : Float(2, 3), %b : Float(2, 3)"):
    return ir.parse(f"graph({inputs}):\n{body}")


def kinds(graph):
    graph.verify()
    return [node.kind.partition("::")[2] for node in graph.walk()]


FUSE = Rule(lambda x, y: op.aten.relu(op.aten.mul(x, y)), lambda x, y: op.my.mul_relu(x, y))
DOUBLE_NEGATION = Rule(lambda x: op.aten.neg(op.aten.neg(x)), lambda x: x)


def test_a_replacement_keeps_the_type_name_and_origin_and_its_inner_values_are_inferred():
    stated = "Float(2, 3, strides=[3, 1], requires_grad=0, device=cpu)"
    graph = load(f"%y : {stated} = my::swish(%a), scope: net # net.py:4:0\nreturn (%y)")
    assert ir.rewrite(graph, Rule(lambda x: op.my.swish(x), lambda x: op.aten.mul(x, op.aten.sigmoid(x)))) == 1
    assert str(graph).splitlines()[2:4] == [
        "  %0 : Float(2, 3) = aten::sigmoid(%a), scope: net # net.py:4:0",
        f"  %y : {stated} = aten::mul(%a, %0), scope: net # net.py:4:0",
    ]


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        (lambda x: op.aten.t(x), r"%y = aten::neg has the type Float\(2, 3\), but its replacement has .* Float\(3, 2"),
        (lambda x: op.aten.gt(x, 0), "Bool"),
        (lambda x: op.fsl.add(x, op.fsl.transpose(x, axes=(1, 0))), "do not broadcast"),
        (lambda x: (op.aten.relu(x), x), "must return 1 value"),
        (lambda match: op.aten.relu(match.root.output), "uses %y, which it replaces"),
    ],
)
def test_a_bad_replacement_names_its_rule_and_changes_nothing(replacement, reason):
    graph = load("%y : Float(2, 3) = aten::neg(%a)\nreturn (%y)")
    before = str(graph)
    with pytest.raises(GraphError, match=f"rule 'careless': .*{reason}"):
        ir.rewrite(graph, Rule(lambda x: op.aten.neg(x), replacement, name="careless"))
    graph.verify()
    assert str(graph) == before


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        ("graph(%x):\nreturn (%x)", lambda x: x, "must return results of its own operators"),
        (lambda x, y: (op.aten.neg(x), op.aten.neg(y)), lambda x, y: (x, y), "must be connected"),
        (lambda x: op.aten.neg(x), lambda x, z: x, "captures no 'z'"),
        (lambda x: op.aten.neg(x), "graph(%p, %q):\nreturn (%p)", "1 inputs, but the replacement 2"),
        (lambda x, y: op.aten.neg(x), "graph(%x, %y):\nreturn (%y)", "no operator of the pattern takes %y"),
        (lambda x, y: op.aten.neg(x), lambda x, y: y, "captures no 'y'"),
    ],
)
def test_a_malformed_rule_is_refused_when_it_is_made(pattern, replacement, reason):
    with pytest.raises(GraphError, match=f"rule 'bad': .*{reason}"):
        Rule(pattern, replacement, name="bad")


@pytest.mark.parametrize(
    ("middle", "fires"),
    [
        ("%m = aten::neg(%a)", True),
        ("%m = aten::neg(%p)", False),
        ("%m = aten::relu_(%b)", False),
        ("%v = aten::t(%a)\n%m = aten::relu_(%v)", False),
        ("%m = my::unknown(%a)", False),
        ("%c = aten::neg(%a)\n%m = aten::relu_(%c)", True),
    ],
)
def test_it_declines_for_another_use_or_a_write_between(middle, fires):
    graph = load(f"%p = aten::mul(%a, %a)\n{middle}\n%q = aten::relu(%p)\nreturn (%q, %m)")
    assert ir.rewrite(graph, FUSE) == fires
    assert kinds(graph)[-1] == ("mul_relu" if fires else "relu")


def test_an_unknown_operator_that_replaced_pure_ones_does_not_block_the_next_match():
    graph = load(
        "%p = aten::mul(%a, %b)\n%q = aten::mul(%a, %a)\n%r = aten::relu(%p)\n%s = aten::relu(%q)\nreturn (%r, %s)"
    )
    assert ir.rewrite(graph, FUSE) == 2


def test_a_write_that_a_rule_makes_is_respected_by_later_matches():
    graph = load("%p = aten::mul(%a, %a)\n%t = aten::tanh(%a)\n%q = aten::relu(%p)\nreturn (%q, %t)")
    ir.rewrite(graph, [FUSE, Rule(lambda x: op.aten.tanh(x), lambda x: op.aten.tanh_(x))])
    assert kinds(graph) == ["mul", "tanh_", "relu"]


def test_a_fresh_result_does_not_become_an_alias_of_memory_that_is_written():
    graph = load("%p = aten::neg(%a)\n%q = aten::neg(%p)\n%r = aten::relu_(%q)\nreturn (%r)")
    assert ir.rewrite(graph, DOUBLE_NEGATION) == 0


def test_nor_does_one_that_only_might_have_been_an_alias():
    body = "block0(%i : int, %h):\n%p = aten::neg(%h)\n%q = aten::neg(%p)\n-> (%go, %q)"
    graph = load(f"%r = prim::Loop(%n, %go, %a)\n{body}\n%w = aten::relu_(%r)\nreturn (%w)", "%a, %n : int, %go : bool")
    assert ir.rewrite(graph, DOUBLE_NEGATION) == 0


def test_a_view_of_written_memory_may_become_that_memory():
    graph = load("%p = aten::t(%a)\n%q = aten::t(%p)\n%r = aten::relu_(%q)\nreturn (%r)")
    assert ir.rewrite(graph, Rule(lambda x: op.aten.t(op.aten.t(x)), lambda x: x)) == 1


def test_writes_match_only_in_the_order_of_the_pattern():
    pattern = "graph(%x):\n%w = aten::relu_(%x)\n%y = aten::neg(%x)\nreturn (%y)"
    rule = Rule(pattern, "graph(%x):\n%y = my::relu_neg_(%x)\nreturn (%y)")
    assert ir.rewrite(load("%w = aten::relu_(%a)\n%y = aten::neg(%a)\nreturn (%y)"), rule) == 1
    assert ir.rewrite(load("%y = aten::neg(%a)\n%w = aten::relu_(%a)\nreturn (%y)"), rule) == 0


def test_a_graph_traced_under_no_grad_contradicts_nothing():
    inputs, result = "%a : Float(2, requires_grad=1)", "%y : Float(2, requires_grad=0)"
    graph = load(f"{result} = aten::neg(%a)\nreturn (%y)", inputs)
    ir.rewrite(graph, Rule(lambda x: op.aten.neg(x), lambda x: op.aten.mul(x, -1)))
    assert kinds(graph) == ["Constant", "mul"] and f"{result} = aten::mul" in str(graph)
    with pytest.raises(GraphError, match="requires_grad=1"):
        ir.rewrite(
            load(f"{result} = aten::detach(%a)\nreturn (%y)", inputs), Rule(lambda x: op.aten.detach(x), lambda x: x)
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nor_does_what_a_trace_records_after_a_convolution():
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.ReLU())
    graph = ir.parse(str(torch.jit.trace(module, torch.ones(1, 1, 2, 2)).inlined_graph))
    stated = graph.outputs[0].type
    assert ir.rewrite(graph, Rule(lambda x: op.aten.relu(x), lambda x: op.aten.clamp_min(x, 0))) == 1
    assert kinds(graph)[-1] == "clamp_min" and graph.outputs[0].type == stated


def test_a_shared_rule_leaves_the_inner_node():
    graph = load("%p = aten::neg(%a)\n%q = aten::neg(%p)\nreturn (%q, %p)")
    assert ir.rewrite(graph, DOUBLE_NEGATION) == 0
    assert ir.rewrite(graph, Rule(lambda x: op.aten.neg(op.aten.neg(x)), lambda x: x, shared=True)) == 1
    assert kinds(graph) == ["neg"] and graph.outputs[0] is graph.inputs[0]


def test_a_shared_rule_does_not_look_through_a_value_that_was_written_since():
    graph = load("%p = aten::neg(%a)\n%w = aten::relu_(%p)\n%q = aten::neg(%p)\nreturn (%q)")
    assert ir.rewrite(graph, Rule(lambda x: op.aten.neg(op.aten.neg(x)), lambda x: op.aten.clone(x), shared=True)) == 0


def test_an_inner_value_that_is_also_captured_counts_as_used():
    graph = load("%p = aten::neg(%a)\n%q = aten::mul(%p, %p)\nreturn (%q)")
    assert ir.rewrite(graph, Rule(lambda x, y: op.aten.mul(op.aten.neg(x), y), lambda x, y: op.my.f(x, y))) == 0


@pytest.mark.parametrize(("value", "fires"), [("1", True), ("2", False), ("1.", False)])
def test_a_constant_must_match_and_may_lie_outside_the_block_and_have_other_uses(value, fires):
    pattern = "graph(%x, %y):\n%k = prim::Constant[value=1]()\n%z = aten::add(%x, %y, %k)\nreturn (%z)"
    graph = load(
        f"%k = prim::Constant[value={value}]()\n"
        "%r = prim::If(%flag)\nblock0():\n%z = aten::add(%a, %a, %k)\n-> (%z)\nblock1():\n-> (%a)\nreturn (%r, %k)",
        "%a, %flag : bool",
    )
    ir.rewrite(graph, Rule(pattern, lambda x, y: op.my.sum(x, y)))
    assert kinds(graph) == ["Constant", "If", "sum" if fires else "add"]


@pytest.mark.parametrize(
    ("attributes", "fires"), [("[k=1]", True), ("[k=2]", False), ("", False), ("[k=1, j=1]", False)]
)
def test_the_attributes_of_a_text_pattern_must_match(attributes, fires):
    rule = Rule("graph(%x):\n%y = my::f[k=1](%x)\nreturn (%y)", lambda x: op.my.g(x))
    assert ir.rewrite(load(f"%y = my::f{attributes}(%a)\nreturn (%y)"), rule) == fires


def test_a_condition_sees_the_captures_or_the_match():
    for condition in (
        lambda y: y.name == "b",
        lambda m: m["y"].name == "b",
        lambda x, match: match.root.inputs[1] is not x,
    ):
        graph = load("%p = aten::mul(%a, %a)\n%q = aten::mul(%a, %b)\nreturn (%p, %q)")
        ir.rewrite(graph, Rule(lambda x, y: op.aten.mul(x, y), lambda x, y: op.my.mul(x, y), condition))
        assert [node.kind for node in graph.nodes] == ["aten::mul", "my::mul"]


@pytest.mark.parametrize(("middle", "fires"), [("aten::neg(%b)", True), ("aten::neg(%c)", False)])
def test_several_results_go_where_the_last_node_stood(middle, fires):
    graph = load(f"%c = aten::cos(%a)\n%m = {middle}\n%s = aten::sin(%a)\nreturn (%s, %c, %m)")
    rule = Rule(lambda x: (op.aten.sin(x), op.aten.cos(x)), lambda x: op.my.sincos(x, _outputs=2))
    assert ir.rewrite(graph, rule) == fires
    assert kinds(graph) == (["neg", "sincos"] if fires else ["cos", "neg", "sin"])
    assert [value.name for value in graph.outputs] == ["s", "c", "m"]


def chain(kind, length):
    return load("\n".join(f"%v{i + 1} = {kind}(%v{i})" for i in range(length)) + f"\nreturn (%v{length})", "%v0")


def test_overlapping_matches_once_and_to_a_fixed_point():
    rule = Rule(lambda x: op.aten.relu(op.aten.relu(x)), lambda x: op.aten.relu(x))
    assert ir.rewrite(chain("aten::relu", 5), rule) == 2
    assert ir.rewrite(chain("aten::relu", 5), rule, repeat=True) == 4


def test_repeating_returns_to_a_match_whose_other_use_has_gone():
    graph = load("%p = aten::mul(%a, %b)\n%q = aten::relu(%p)\n%r = aten::type_as(%a, %p)\nreturn (%q, %r)")
    assert ir.rewrite(graph, [FUSE, Rule(lambda x, y: op.aten.type_as(x, y), lambda x: x)], repeat=True) == 2


def test_rules_that_undo_each_other_are_an_error():
    with pytest.raises(GraphError, match="undo each other"):
        ir.rewrite(chain("my::f", 1), Rule(lambda x: op.my.f(x), lambda x: op.my.f(x)), repeat=True)


def test_a_long_graph_needs_no_recursion():
    graph = chain("aten::neg", 5001)
    assert ir.rewrite(graph, DOUBLE_NEGATION) == 2500
    assert kinds(ir.parse(str(graph))) == ["neg"]


def test_attributes_are_captured_and_computed_with():
    graph = load(
        "%p : Float(3, 4, 2) = fsl::transpose[axes=(1, 2, 0)](%a)\n"
        "%q : Float(4, 3, 2) = fsl::transpose[axes=(1, 0, 2)](%p)\nreturn (%q)",
        "%a : Float(2, 3, 4)",
    )
    rule = Rule(
        lambda x, inner, outer: op.fsl.transpose(op.fsl.transpose(x, axes=inner), axes=outer),
        lambda x, inner, outer: op.fsl.transpose(x, axes=tuple(inner[axis] for axis in outer)),
    )
    assert ir.rewrite(graph, rule) == 1
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(interpret(graph, [x])[0], x.transpose(1, 2, 0).transpose(1, 0, 2))


@pytest.mark.parametrize(("number", "fires"), [(0.7071068, True), (0.7072, False)])
def test_commutative_operands_literals_and_a_shared_subpattern(number, fires):
    def pattern(x):
        scaled = op.fsl.mul(x, 0.5**0.5)
        return op.fsl.add(op.fsl.neg(scaled), scaled)

    graph = load(
        f"%k : Float(1) = fsl::constant[value={{{number}}}]()\n%p : Float(2, 3) = fsl::mul(%k, %a)\n"
        "%n : Float(2, 3) = fsl::neg(%p)\n%q : Float(2, 3) = fsl::add(%p, %n)\nreturn (%q)"
    )
    assert ir.rewrite(graph, Rule(pattern, lambda x: op.fsl.mul(x, 0))) == fires
    assert kinds(graph) == (["constant", "mul"] if fires else ["constant", "mul", "neg", "add"])


def test_a_replacement_may_insert_nodes_itself_or_decline():
    def replace(match):
        node = ir.Node("fsl::abs", [match["x"]], [TensorType(FLOAT32, (2, 3))]).insert_before(match.anchor)
        return node.output if match["x"].name == "b" else None

    graph = load("%p : Float(2, 3) = fsl::neg(%a)\n%q : Float(2, 3) = fsl::neg(%b)\nreturn (%p, %q)")
    assert ir.rewrite(graph, Rule(lambda x: op.fsl.neg(x), replace)) == 1
    assert kinds(graph) == ["neg", "abs"]


TEXT_RULES = [
    ("%p = aten::neg(%x)\n%z = aten::neg(%p)", "%z = aten::abs(%x)", "%x"),
    ("%p = aten::neg(%x)\n%z = aten::tanh(%p)", "%p = aten::tanh(%x)\n%z = aten::neg(%p)", "%x"),
    ("%p = aten::neg(%x)\n%z = aten::mul(%p, %y)", "%p = aten::mul(%x, %y)\n%z = aten::neg(%p)", "%x, %y"),
    ("%z = aten::mul(%x, %x)", "%z = aten::square(%x)", "%x"),
    ("%p = aten::mul(%x, %y)\n%z = aten::add(%p, %w, %k)", "%z = my::fma(%x, %y, %w, %k)", "%x, %y, %w, %k"),
]


def expressions(block, known):
    """What each result is computed from, whatever the order and the names of the nodes."""
    known.update((value, value.name) for value in block.inputs)
    for node in block.nodes:
        parts = [known[value] for value in node.inputs], [expressions(inner, known) for inner in node.blocks]
        known.update((value, hash(repr((node.kind, node.attrs, parts)))) for value in node.outputs)
    return [known[value] for value in block.outputs]


def summary(graph):
    """PyTorch puts a replacement after its last input, even in an outer block, so places are not compared."""
    known = {}
    return expressions(graph, known), sorted(known[value] for node in graph.walk() for value in node.outputs)


@pytest.mark.parametrize("rule", TEXT_RULES, ids=lambda rule: rule[1].rpartition("::")[2])
def test_rewrites_agree_with_pytorch(rule):
    pattern, replacement = (f"graph({rule[2]}):\n{body}\nreturn (%z)".replace("\n", "\n  ") for body in rule[:2])
    fired = 0
    for seed in range(60):
        text = random_graph(seed, PURE, size=25)
        graph, theirs = ir.parse(text), torch._C.parse_ir(text)
        fired += ir.rewrite(graph, Rule(pattern, replacement))
        torch._C._jit_pass_custom_pattern_based_rewrite_graph(pattern, replacement, theirs)
        assert summary(graph) == summary(ir.parse(str(theirs))), seed
    assert fired >= 5


def test_true_rules_keep_the_results_of_graphs_that_write():
    rules = [
        DOUBLE_NEGATION,
        Rule(lambda x: op.aten.neg(op.aten.t(x)), lambda x: op.aten.t(op.aten.neg(x))),
        Rule(lambda x, y: op.aten.mul(op.aten.neg(x), y), lambda x, y: op.aten.neg(op.aten.mul(x, y)), shared=True),
    ]
    fired = 0
    for seed in range(100):
        graph = ir.parse(random_graph(seed, [*PURE, *VIEWS, *WRITES, *["aten::neg({x})"] * 6], size=20))
        expected = behaviour(graph)
        fired += ir.rewrite(graph, rules, repeat=True)
        graph.verify()
        assert behaviour(graph) == expected, seed
    assert fired >= 20


def test_sizes_and_list_members_in_a_replacement_get_types():
    graph = ir.parse("graph(%x : Float(2, 4)):\n%y : Float(2, 2) = my::half(%x)\nreturn (%y)")
    replacement = """graph(%x):
      %one = prim::Constant[value=1]()
      %two = prim::Constant[value=2]()
      %parts = aten::chunk(%x, %two, %one)
      %left, %right = prim::ListUnpack(%parts)
      %width = aten::size(%left, %one)
      %sizes = prim::ListConstruct(%width, %two)
      %y = aten::reshape(%right, %sizes)
      return (%y)"""
    assert ir.rewrite(graph, ir.Rule(lambda x: op.my.half(x), replacement)) == 1
    for line in ": Float(2, 2) = prim::ListUnpack(", ": int = aten::size(", ": int[] = prim::ListConstruct(":
        assert line in str(graph)


def test_a_mistaken_argument_is_explained():
    text = "graph(%x):\n%y = aten::neg(%x)\nreturn (%y)"
    with pytest.raises(GraphError, match=r"not str; use ir\.parse"):
        ir.rewrite(text, [])
    with pytest.raises(GraphError, match="takes rules"):
        ir.rewrite(ir.parse(text), [(text, text)])
    with pytest.raises(FormatError, match="the replacement of rule 'mine', line 2, column 16"):
        ir.Rule(text, text.replace("neg(%x)", "neg(%z)"), name="mine")
