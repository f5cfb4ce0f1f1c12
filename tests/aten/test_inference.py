"""Inferred types and effects, against what PyTorch's tracer records."""

import pytest
import torch
import torch.nn.functional as F

from fuseline import ir
from fuseline.ir import registry
from fuseline.ir.effects import known_effects
from fuseline.ir.types import TensorType

pytestmark = pytest.mark.filterwarnings("ignore")

MATRIX = "Float(2, 3, strides=[1, 2], requires_grad=0, device=cpu)"


def last_node(inputs, *lines):
    return ir.parse("\n".join([f"graph({inputs}):", *lines, "return (%y)"])).nodes[-1]


def infer(node):
    return registry.operator_of(node).infer(node)


def stated(text):
    return [ir.parse(f"graph(%x : {text}):\n  return (%x)").inputs[0].type]


def test_types_are_those_that_eager_gives():
    def function(x, weight):
        y = F.max_pool2d(F.conv2d(x, weight, padding=1), 2).relu()
        rows = y.flatten(1).t()[1::2].unsqueeze(0).squeeze(0)
        mixed = torch.where(rows > 0, rows, rows.clamp(min=0) * 2).add_(1).softmax(0)
        return torch.cat([mixed, rows]).argmax(1), rows.mm(rows.t()).max(0), torch.rand_like(rows), rows.double()

    x = torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    traced = torch.jit.trace(function, (x, torch.randn(4, 3, 3, 3)), check_trace=False)
    nodes = [node for node in ir.parse(str(traced.graph)).nodes if node.kind.startswith("aten::")]
    assert len(nodes) > 15
    for node in nodes:
        assert infer(node) == [value.type for value in node.outputs], node.kind


@pytest.mark.parametrize(
    ("inputs", "operation", "expected"),
    [
        (f"%x : {MATRIX}, %s : float", "aten::mul(%x, %s)", MATRIX),
        ("%x : Long(2), %s : float", "aten::mul(%x, %s)", "Float(2)"),
        ("%x : Long(2), %s : int", "aten::clamp(%x, %s, %s)", "Long(2, requires_grad=0)"),
        ("%x : Float(2, requires_grad=1), %z : Float(2)", "aten::mul(%x, %z)", "Float(2, requires_grad=1)"),
        ("%x : Float(2, requires_grad=1)", "aten::detach(%x)", "Float(2, requires_grad=0)"),
        ("%x : Float(*, 3), %z : Float(4, 1)", "aten::mul(%x, %z)", "Float(4, 3)"),
        ("%x : Float(2), %a : Scalar?, %b : Scalar?", "aten::clamp(%x, %a, %b)", "Float(2)"),
        ("%x : Float(2), %s : float", "aten::leaky_relu(%x, %s)", "Float(2)"),
        ("%x : Float(2, 3), %w : Float(4, 3), %b : Tensor?", "aten::linear(%x, %w, %b)", "Float(2, 4, strides=[4, 1])"),
        ("%x : Float(*, 3)", "aten::t(%x)", "Float(3, *)"),
        ("%x : Float(2, 3), %d : int, %n : NoneType", "aten::softmax(%x, %d, %n)", "Float(2, 3, strides=[3, 1])"),
        (f"%x : {MATRIX}", "aten::nonzero(%x)", "Long(*, 2, requires_grad=0, device=cpu)"),
    ],
)
def test_what_the_inputs_do_not_settle_stays_unknown(inputs, operation, expected):
    assert infer(last_node(inputs, f"%y : Tensor = {operation}")) == stated(expected)


@pytest.mark.parametrize(
    ("inputs", "operation"),
    [
        ("%x : Tensor", "aten::relu(%x)"),
        ("%x : Float(2, 3), %d : int", "aten::unsqueeze(%x, %d)"),
        ("%x : Float(*, 3)", "aten::squeeze(%x)"),
        ("%x : Long(2), %s : Scalar", "aten::mul(%x, %s)"),
        ("%x : Long(2), %a : int?, %b : float?", "aten::clamp(%x, %a, %b)"),
        ("%a : int, %b : int", "aten::mul(%a, %b)"),
    ],
)
def test_nothing_is_inferred_from_too_little(inputs, operation):
    assert infer(last_node(inputs, f"%y : Tensor = {operation}")) in (None, [TensorType()])


@pytest.mark.parametrize(
    ("operation", "aliases", "writes"),
    [
        ("aten::add(%x, %x, %i)", (), ()),
        ("aten::add_(%x, %x, %i)", (0,), (0,)),
        ("aten::add(%x, %x, %i, %x)", (3,), (3,)),
        ("aten::max(%x, %x)", (), ()),
        ("aten::relu(%x, %x)", (1,), (1,)),
        ("aten::select(%x, %i, %i)", (0,), ()),
        ("aten::batch_norm(%x, %x, %x, %x, %x, %no, %f, %f, %no)", (), ()),
        ("aten::batch_norm(%x, %x, %x, %x, %x, %b, %f, %f, %no)", (3, 4), (3, 4)),
    ],
)
def test_effects_follow_the_overload(operation, aliases, writes):
    inputs = "%x : Tensor, %i : int, %f : float, %b : bool"
    effects = known_effects(last_node(inputs, "%no : bool = prim::Constant[value=0]()", f"%y : Tensor = {operation}"))
    assert (effects.aliases, effects.writes) == (aliases, writes)
