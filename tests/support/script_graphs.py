"""Random TorchScript graphs as IR text, and PyTorch's own interpreter to run them with."""

import itertools
import random

import torch

from fuseline import ir
from fuseline.ir.types import TENSOR, TensorType

HEADER = """\
graph(%a : Tensor, %b : Tensor, %flag : bool):
%zero : int = prim::Constant[value=0]()
%one : int = prim::Constant[value=1]()
%three : int = prim::Constant[value=3]()
%yes : bool = prim::Constant[value=1]()
%square : int[] = prim::Constant[value=[2, 2]]()
"""
PURE = ["aten::neg({x})", "aten::tanh({x})", "aten::mul({x}, {y})", "aten::add({x}, {y}, %one)"]
VIEWS = ["aten::t({x})", "aten::reshape({x}, %square)", "aten::slice({x}, %zero, %zero, %three, %one)"]
WRITES = ["aten::add_({x}, %one, %one)", "aten::neg_({x})", "aten::mul_({x}, %three)"]
TYPES = ["Tensor", "Double(2, 2)", "Double(*, *, device=cpu)"]


class Generator:
    def __init__(self, seed, operators):
        self.random = random.Random(seed)
        self.operators = operators
        self.names = (f"%v{number}" for number in itertools.count())
        self.lines = []

    def define(self, expression, type=None):
        name = next(self.names)
        self.lines.append(f"{name} : {type or self.random.choice(TYPES)} = {expression}")
        return name

    def pick(self, values):
        return self.random.choice(values[-self.random.choice((2, len(values))) :])

    def block(self, tensors, lists, size, depth):
        tensors, lists = list(tensors), list(lists)
        for _ in range(size):
            x, y, chance = self.pick(tensors), self.pick(tensors), self.random.random()
            if chance < 0.16 and depth < 2:
                tensors.append((self.branch if chance < 0.08 else self.loop)(tensors, lists, depth + 1))
            elif chance < 0.22:
                lists.append(self.define(f"prim::ListConstruct({x})", "Tensor[]"))
            elif chance < 0.30 and lists:
                index = self.define("prim::Constant[value=-1]()", "int")
                tensors.append(self.define(f"aten::__getitem__({self.pick(lists)}, {index})"))
            elif chance < 0.38 and lists and WRITES[0] in self.operators:
                lists.append(self.define(f"aten::append({self.pick(lists)}, {x})", "Tensor[]"))
            else:
                tensors.append(self.define(self.random.choice(self.operators).format(x=x, y=y)))
        return tensors

    def branch(self, tensors, lists, depth):
        result = self.define("prim::If(%flag)")
        for number in range(2):
            self.lines.append(f"block{number}():")
            self.lines.append(f"-> ({self.pick(self.block(tensors, lists, self.random.randrange(4), depth))})")
        return result

    def loop(self, tensors, lists, depth):
        result, carried = self.define(f"prim::Loop(%three, %yes, {self.pick(tensors)})"), next(self.names)
        self.lines.append(f"block0({next(self.names)} : int, {carried} : Tensor):")
        inner = self.block([*tensors, carried], lists, self.random.randrange(4), depth)
        self.lines.append(f"-> (%yes, {self.pick(inner)})")
        return result


def random_graph(seed, operators=PURE + VIEWS + WRITES, size=12, results=3):
    """Every tensor is 2 by 2. The graph returns its last few, or with `results=None` all that are outside blocks."""
    generator = Generator(seed, operators)
    tensors = generator.block(["%a", "%b"], [], size, 0)
    returned = ", ".join(tensors[-results:] if results else tensors)
    return str(ir.parse(HEADER + "\n".join(generator.lines) + f"\nreturn ({returned})"))  # PyTorch needs indents.


def without_groups(graph):
    graph = graph.copy()
    while groups := [node for node in graph.walk() if node.subgraph]:
        for group in groups:
            ir.unmerge(group)
    return graph


def run(graph, flag, shared):
    """The graph's results, followed by its two inputs as it leaves them."""
    a = torch.tensor([[0.5, -1.0], [0.25, 2.0]], dtype=torch.float64)
    b = a if shared else a.t().contiguous() * 0.75 + 0.1
    results = torch._C._jit_interpret_graph(torch._C.parse_ir(str(without_groups(graph))), (a, b, flag))
    return [*(results if isinstance(results, tuple) else [results]), a, b]


def behaviour(graph):
    """All that a caller can see of the graph, down both branches, with its inputs apart and aliased."""
    calls = itertools.product((False, True), repeat=2)
    return [tensor.numpy().tobytes() for flag, shared in calls for tensor in run(graph, flag, shared)]


def values_of(block):
    """Every value, those inside blocks and groups too."""
    yield from block.inputs
    for node in block.nodes:
        yield from node.outputs
        for body in node.bodies:
            yield from values_of(body)


def guard_every_use(graph):
    for node in (*graph.nodes, graph.end):
        for position, value in enumerate(node.inputs):
            if isinstance(value.type, TensorType) and value.type != TENSOR:
                node.set_input(position, ir.Node("prim::Guard", [value], [value.type]).insert_before(node).output)
