"""Checks that parsing, rewriting and printing take time linear in a graph's size.

    python benchmarks/large_graph.py

Exits with 1 if 50,000 nodes take more than 15 times as long as 5,000.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable

from fuseline import ir
from fuseline.ir import op

SMALL, LARGE, LIMIT = 5_000, 50_000, 15
TYPE = "Float(8, 16, strides=[16, 1], requires_grad=0, device=cpu)"
RULE = ir.Rule(lambda x, y: op.aten.relu(op.aten.mul(x, y)), lambda x, y: op.my.mul_relu(x, y))


def chain(size: int) -> list[str]:
    """Each match follows the last."""
    lines = [f"%r0 : {TYPE} = aten::neg(%x)"]
    for i in range(1, size // 2):
        lines += [f"%m{i} : {TYPE} = aten::mul(%r{i - 1}, %x)", f"%r{i} : {TYPE} = aten::relu(%m{i}) # net.py:{i}:0"]
    return lines


def spread(size: int) -> list[str]:
    """Each match spans half the graph, and reads an input that is written."""
    products = [f"%m{i} : {TYPE} = aten::mul(%x, %x)" for i in range(size // 2)]
    return ["%w = aten::neg_(%x)", *products, *(f"%r{i} : {TYPE} = aten::relu(%m{i})" for i in range(size // 2))]


def seconds(shape: Callable[[int], list[str]], size: int) -> float:
    text = "\n".join([f"graph(%x : {TYPE}):", *shape(size), f"return (%r{size // 2 - 1})"])
    gc.collect()
    start = time.process_time()
    graph = ir.parse(text)
    count = ir.rewrite(graph, RULE)
    printed = str(graph)
    elapsed = time.process_time() - start
    assert printed.count("my::mul_relu") == count >= size // 2 - 1
    return elapsed


def main() -> int:
    ratios = []
    for shape in (chain, spread):
        small, large = (min(seconds(shape, size) for _ in range(3)) for size in (SMALL, LARGE))
        ratios.append(large / small)
        print(
            f"{shape.__name__:8}{SMALL:,} nodes {small:.2f} s   {LARGE:,} nodes {large:.2f} s   ratio {ratios[-1]:.1f}"
        )
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
