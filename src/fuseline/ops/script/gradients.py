"""The operators of TorchScript's gradient graphs. A gradient that autograd leaves undefined is None."""

from __future__ import annotations

from fuseline.ir.objects import Item
from fuseline.ops.script.define import aten, script

script("prim::AutogradZero")(lambda: None)
script("prim::AutogradAnyNonZero")(lambda *gradients: any(x is not None for x in gradients))
script("prim::AutogradAllNonZero")(lambda *gradients: all(x is not None for x in gradients))
script("prim::AutogradAllZero")(lambda *gradients: all(x is None for x in gradients))


@script("prim::AutogradAdd", computes=True)
def add_gradients(a: Item, b: Item) -> Item:
    return b if a is None else a if b is None else aten("add", a, b)
