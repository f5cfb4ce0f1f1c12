"""The toolkit on the graphs of the benchmark's workloads."""

import sys
from pathlib import Path

import pytest
import torch
from support.script_graphs import guard_every_use

from fuseline import ir
from fuseline.ir.rules import parse_rules
from fuseline.ir.types import TensorType
from fuseline.passes.guards import eliminate_guards

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import workloads  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", params=list(workloads.WORKLOADS))
def module(request):
    module, inputs = workloads.build(request.param)
    module.requires_grad_(False)
    if request.param == "custom_lstm":
        return torch.jit.script(module)
    return torch.jit.trace(module, inputs, check_trace=False)


@pytest.fixture(scope="module")
def text(module):
    return str(module.inlined_graph)


def test_round_trip(text):
    graph = ir.parse(text)
    graph.verify()
    printed = str(graph)
    assert str(ir.parse(printed)) == printed
    for ours, theirs in zip(printed.splitlines(), text.splitlines(), strict=True):
        assert ours == theirs or "prim::Constant[" in theirs  # A float is printed with fewer digits.


def test_rewriting_keeps_every_type(text):
    graph = ir.parse(text)
    types = {value.name: value.type for node in graph.walk() if node.kind != "prim::Constant" for value in node.outputs}
    rules = parse_rules((ROOT / "tests/passes/conv_to_conv2d.rule.ir").read_text(encoding="utf-8"), "conv")
    assert ir.rewrite(graph, rules) == text.count("aten::_convolution(")
    assert types.items() <= {value.name: value.type for node in graph.walk() for value in node.outputs}.items()


def test_partitioning_and_unmerging_keep_every_node(text):
    graph = ir.parse(text)
    nodes = {node for node in graph.walk() if node.kind != "prim::Constant"}
    for group in ir.partition(graph, lambda node: node.kind.startswith("aten::")):
        ir.unmerge(group)
    graph.verify()
    assert nodes <= set(graph.walk())


def test_only_inputs_and_weights_stay_guarded(module, text):
    if not isinstance(module, torch.jit.TopLevelTracedModule):
        pytest.skip("a scripted graph states no types to guard")
    graph = ir.parse(text)
    held = {graph.inputs[0]: module}
    for node in graph.nodes:
        if node.kind == "prim::GetAttr":
            x = held[node.output] = getattr(held[node.inputs[0]], node.attrs["name"])
            if isinstance(x, torch.Tensor):
                node.output.type = TensorType(x.numpy().dtype, tuple(x.shape), x.stride(), False, "cpu")
    guard_every_use(graph)
    eliminate_guards(graph)
    guarded = [node.inputs[0] for node in graph.walk() if node.kind == "prim::Guard"]
    assert [value.node.kind for value in guarded if value.node and value not in held] == []
