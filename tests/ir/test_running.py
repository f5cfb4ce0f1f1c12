"""IR text as a model."""

import numpy as np
import pytest

import fuseline
from fuseline import ir

TEXT = """graph(%x : Tensor):
  %checked : Float(2, 3, strides=[3, 1], requires_grad=0, device=cpu) = prim::Guard(%x)
  %gate : Tensor = aten::relu(%checked)
  %y : Tensor = aten::mul(%gate, %checked)
  return (%y)
"""
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("wrong", [X[:1], X.astype(np.float64), np.asfortranarray(X)])
def test_a_guard_refuses_a_call_after_others_have_passed(wrong):
    model = fuseline.load(TEXT.encode())
    np.testing.assert_array_equal(model(X), np.maximum(X, 0) * X)
    with pytest.raises(fuseline.FuselineError, match="%x fails its guard"):
        model(wrong)


def test_a_partitioned_graph_still_runs():
    graph = ir.parse(TEXT)
    assert len(ir.partition(graph, lambda node: node.kind.startswith("aten::"), kind="npu::Partition")) == 1
    np.testing.assert_array_equal(fuseline.load(str(graph).encode())(X), np.maximum(X, 0) * X)
