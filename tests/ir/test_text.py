import collections
import enum
import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuseline import ir
from fuseline.errors import FormatError, GraphError
from fuseline.ir import dims
from fuseline.ir.constants import Opaque, same_attribute
from fuseline.ir.graph import Origin
from fuseline.ir.types import BFLOAT16, FLOAT32, NATIVE_DTYPES, TensorType

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

SAMPLE = """\
graph(%self : __torch__.Net,
      %x.1 : Float(2, *, requires_grad=0, device=cuda:0),
      %rest : (int, Tensor)[]?):
  %n : int = prim::Constant[value=-3](), scope: __module.a/__module.a.b # my model.py:9:0
  %yes : bool = prim::Constant[value=1]()
  %w : Half(4, 4, strides=[1, 4]) = prim::Constant[value=<Tensor>]()
  %7 : Tensor, %z : FloatTensor(device=cpu) = my::thing[mode="a#b", scale=2., axes=[0, 1]](%x.1, %w)
  %y : Tensor = prim::Loop(%n, %yes, %7) # <string>:3:4
    block0(%i : int, %h : Tensor):
       = prim::Print(%h)
      %g : Tensor = prim::FusionGroup_0(%h)
      -> (%yes, %g)
  %u : Tensor[Undefined] = prim::FusionGroup_1(%y)
  return (%u, %z)
with prim::FusionGroup_0 = graph(%a : Tensor):
  %b : Tensor = prim::FusionGroup_0(%a)
  return (%b)
with prim::FusionGroup_0 = graph(%c : Tensor):
  %d : Tensor = aten::relu(%c)
  return (%d)
with prim::FusionGroup_1 = graph(%a : Tensor):
  return (%a)
"""


def round_trip(text):
    graph = ir.parse(text)
    printed = str(graph)
    assert str(ir.parse(printed)) == printed
    return graph


def test_text_is_printed_as_it_was_written():
    graph = ir.parse(SAMPLE)
    assert str(graph) == SAMPLE
    assert graph.inputs[1].type == TensorType(FLOAT32, (2, None), None, False, "cuda:0")
    assert graph.nodes[0].origin == Origin("prim::Constant", "__module.a/__module.a.b", "my model.py:9:0")
    assert graph.nodes[1].attrs["value"] is True
    assert graph.nodes[-1].kind == "prim::FusionGroup"
    graph.verify()


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "   "),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("  ", "\t"),
        lambda text: re.sub(r"(?m)^ +", "", text),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace("\n", "\n# CHECK: a.py:1:2\n"),
        str.rstrip,
    ],
)
def test_pasted_text_reads_the_same(paste):
    assert str(ir.parse(paste(SAMPLE))) == SAMPLE


@pytest.mark.parametrize(
    ("line", "column", "reason"),
    [
        ("%y = aten::neg(%z)", 16, "%z is not defined"),
        ("%x = aten::neg(%x)", 1, "%x is defined twice"),
        ("%y = aten::neg(%x", 18, "expected ',' or '\\)'"),
        ("%y = neg(%x)", 6, "expected an operator"),
        ("%y : Flaot(2) = aten::neg(%x)", 6, "did you mean 'Float'"),
        ("%y : Float(2, strides=[1, 1]) = aten::neg(%x)", 11, "1 sizes but 2 strides"),
        ("%y : Float(-1) = aten::neg(%x)", 12, "cannot be negative"),
        ("%y : Float(2, grad=1) = aten::neg(%x)", 15, "no 'grad'"),
        ('%y : str = prim::Constant[value="open]()', 33, "a string that ends"),
        ("%y : int = prim::Constant[value=]()", 33, "an attribute's value"),
        ("%y = my::op[w=Float(3){1., 2.}]()", 15, "do not fit"),
    ],
)
def test_an_error_points_at_the_fault(line, column, reason):
    with pytest.raises(FormatError, match=f"^line 2, column {column}: .*{reason}") as caught:
        ir.parse(f"graph(%x):\n{line}\nreturn (%y)")
    assert str(caught.value).splitlines()[1:] == [line, " " * (column - 1) + "^"]


def test_a_value_does_not_outlive_its_block():
    with pytest.raises(FormatError, match="%g is defined in a block"):
        ir.parse(SAMPLE.replace("return (%u, %z)", "return (%g)"))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(SAMPLE)), st.integers(0, 6), st.text("%()[]{}<>,:=-*.'\"#\\ \n019ejx", max_size=3))
def test_damaged_text_is_refused_or_round_trips(start, length, inserted):
    try:
        printed = str(ir.parse(SAMPLE[:start] + inserted + SAMPLE[start + length :]))
    except FormatError as error:
        assert re.match(r"line \d+, column \d+: ", str(error))
    else:
        assert str(ir.parse(printed)) == printed


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    first: torch.Tensor
    second: int = 3


def increment(x):
    return x + 1


@torch.jit.ignore
def left_to_python(x: torch.Tensor) -> torch.Tensor:
    return x


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.colour, self.tensors, self.root = {"a": 1}, Colour.RED, [torch.ones(2)], 1 - 2j
        self.mixed, self.flags, self.words = (1, "x", 2.5, torch.ones(2)), [True, False], ['a"é\n']

    def forward(self, x, either: int | str, maybe: list[tuple[int, torch.Tensor]] | None, anything: Any):
        future = torch.jit.fork(increment, x)
        with torch.no_grad():
            print("a # b", x)
        if isinstance(either, int):
            x = left_to_python(x) + either
        numbers = x, float("inf"), 1e-5, -0.0, 1e20, self.root, torch.jit.annotate(dict[str, list[float]], {})
        pair = Pair(torch.jit.wait(future), 2)
        return pair, numbers, self.table, self.colour, self.tensors, self.mixed, self.flags, self.words, x.size()


def assert_same_structure(ours, theirs):
    assert [value.name for value in ours.inputs] == [value.debugName() for value in theirs.inputs()]
    assert [value.name for value in ours.outputs] == [value.debugName() for value in theirs.outputs()]
    for node, other in zip(ours.nodes, theirs.nodes(), strict=True):
        assert node.kind == other.kind()
        assert [value.name for value in node.inputs] == [value.debugName() for value in other.inputs()]
        for value, expected in zip(node.outputs, other.outputs(), strict=True):
            assert value.name == expected.debugName()
            if expected.isCompleteTensor():
                assert list(value.type.shape) == expected.type().sizes()
                assert list(value.type.strides or ()) == expected.type().strides()
        for block, expected in zip(node.blocks, other.blocks(), strict=True):
            assert_same_structure(block, expected)


@pytest.mark.parametrize("freeze", [False, True])
def test_whatever_a_scripted_module_prints(freeze):
    module = torch.jit.script(Everything().eval())
    theirs = (torch.jit.freeze(module) if freeze else module).inlined_graph
    graph = round_trip(str(theirs))
    assert_same_structure(graph, theirs)
    if freeze:
        constants = [node.attrs.get("value") for node in graph.nodes if node.kind == "prim::Constant"]
        for expected in (['a"é\n'], 1 - 2j, {"a": 1}, [True, False], float("inf"), 1e-5):
            assert any(same_attribute(constant, expected) for constant in constants), expected


def test_a_traced_module_is_printed_as_pytorch_prints_it():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(4, 2))
    text = str(torch.jit.trace(module, torch.ones(1, 3, 3, 3)).inlined_graph)
    assert str(ir.parse(text)) == text


@pytest.mark.parametrize("capture", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(2))])
def test_submodules_may_have_any_name(capture):
    layers = collections.OrderedDict((name, torch.nn.Linear(2, 2)) for name in ("fc-1", "last layer", "é", "a/b"))
    module = capture(torch.nn.Sequential(layers).eval())
    for theirs in (module.inlined_graph, torch.jit.freeze(module).graph):
        assert_same_structure(round_trip(str(theirs)), theirs)


def traced_constant(tensor):
    graph = round_trip(str(torch.jit.trace(lambda x: (x + 1, tensor.clone()), torch.ones(1), check_trace=False).graph))
    return graph.outputs[0].node.inputs[1].node.inputs[0].node.attrs["value"]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2),
        torch.tensor([[1.5]]),
        torch.tensor(1j),
        torch.tensor([True, False]),
        torch.tensor([float("nan"), -float("inf")]),
        torch.tensor([1e-9, -1e9], dtype=torch.float64),
        torch.arange(4.0).reshape(2, 2) * 1e-6,
        torch.arange(8.0).reshape(2, 2, 2) * 100.25,
        torch.arange(10.0).reshape(1, 10) * -100.25,
        torch.zeros(0, 3),
    ],
    ids=str,
)
def test_small_tensor_constants_keep_their_elements(tensor):
    np.testing.assert_allclose(traced_constant(tensor), tensor.numpy(), rtol=1e-6, strict=True)


@pytest.mark.parametrize("tensor", [torch.ones(11), torch.tensor([1j, 2]), torch.tensor([2**62 + 1, 1])], ids=str)
def test_a_constant_that_the_text_does_not_give_is_not_made_up(tensor):
    assert isinstance(traced_constant(tensor), Opaque)


symbols = st.sampled_from(
    [dims.Symbol("n"), dims.Symbol("m", 1, 512), dims.Symbol("k", -9, 9), dims.Symbol("batch size"), dims.Symbol("inf")]
)
operations = st.sampled_from([lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, *dims.FUNCTIONS.values()])
expressions = st.recursive(
    symbols | st.integers(-9, 9),
    lambda inner: st.builds(lambda f, a, b: f(a, b), operations, inner, inner),
    max_leaves=6,
)
dtypes = st.sampled_from(sorted(NATIVE_DTYPES, key=str))
arrays = st.builds(
    lambda dtype, shape, seed: np.asarray(np.random.default_rng(seed).random(shape) * 100).astype(dtype),
    dtypes,
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(0, 9),
)
attributes = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | dtypes | expressions | arrays,
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(attributes, expressions.filter(lambda size: not isinstance(size, int)), st.text(min_size=1))
def test_a_primitive_round_trips(attribute, size, name):
    graph = ir.Graph()
    node = graph.append(ir.Node("fsl::any", (), [TensorType(BFLOAT16, (size, 2))], {"it": attribute}))
    node.output.name = name
    (parsed,) = round_trip(str(graph)).nodes
    assert same_attribute(parsed.attrs["it"], attribute) and type(parsed.attrs["it"]) is type(attribute)
    assert (parsed.output.name, parsed.output.type) == (name, node.output.type)


def test_the_printer_makes_names_distinct():
    graph = ir.Graph()
    graph.outputs = [graph.add_input(name=name) for name in ("", "x", "x", "0", "x.1")]
    assert [value.name for value in ir.parse(str(graph)).outputs] == ["1", "x", "x.2", "0", "x.1"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("%y : Float(3) = fsl::neg(%x)", r"has the type Float\(3\), but the operator gives Float\(2\)"),
        ("%y : Float(2) = fsl::not(%x)", "does not take float32"),
        ("%y : Float(2) = fsl::transpose(%x)", "axes"),
        ("%y = fsl::neg(%c)", "complete tensor type"),
        ("%y = prim::If(%c)\nblock0():\n-> (%x)\nblock1():\n-> ()", "expected 1 results of block1, but found 0"),
        ("%y = prim::Loop(%c, %c)\nblock0(%i : int):\n-> (%c)", "expected 3 inputs"),
    ],
)
def test_the_verifier_names_the_node_and_the_fault(body, reason):
    with pytest.raises(GraphError, match=f"%y = .*{reason}"):
        ir.parse(f"graph(%x : Float(2), %c : bool):\n{body}\nreturn (%y)").verify()


def test_the_verifier_finds_a_use_before_its_definition():
    graph = ir.parse("graph(%x):\n%y = my::f(%x)\n%z = my::g(%y)\nreturn (%z)")
    graph.nodes[1].insert_before(graph.nodes[0])
    with pytest.raises(GraphError, match="uses %y, which is not defined before it"):
        graph.verify()


def test_older_spellings_of_a_tensor_type_are_read():
    graph = ir.parse("graph(%x : Float(2:3, 3:1, requires_grad=0), %y : Float(2!, 3)):\nreturn ()")
    assert str(graph).startswith("graph(%x : Float(2, 3, strides=[3, 1], requires_grad=0),\n      %y : Float(2, 3))")
