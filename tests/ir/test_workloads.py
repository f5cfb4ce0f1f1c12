"""The toolkit on the graphs of the benchmark's workloads."""

import sys
from pathlib import Path

import pytest
import torch

from fuseline import ir
from fuseline.ir.rules import parse_rules

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import workloads  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", params=list(workloads.WORKLOADS))
def text(request):
    module, inputs = workloads.build(request.param)
    with torch.no_grad():
        if request.param == "custom_lstm":
            return str(torch.jit.script(module).inlined_graph)
        return str(torch.jit.trace(module, inputs, check_trace=False).inlined_graph)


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
