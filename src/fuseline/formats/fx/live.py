"""A `torch.fx.GraphModule` of aten operators as a source graph. Importing this imports PyTorch."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuseline.errors import UnsupportedError
from fuseline.formats.fx.builder import ANY, FxBuilder, Subgraph
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.objects import CPU, Item
from fuseline.ir.types import INT, TENSOR, TensorType, Type
from fuseline.ops.aten.dtypes import SCALAR_TYPES
from fuseline.prims.define import Array

_CODES: dict[Any, int] = {
    **{getattr(torch, dtype.name): code for code, dtype in SCALAR_TYPES.items()},
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def _code(option: Any) -> int:
    if option not in _CODES:
        raise UnsupportedError(f"{option} is not supported")
    return _CODES[option]


def _size(size: Any) -> Dim | None:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else Symbol(str(expression)) if expression.is_symbol else None


def _declared_type(example: Any) -> Type:
    if not isinstance(example, torch.Tensor):
        return INT if isinstance(example, torch.SymInt) else ANY
    if example.device.type != "cpu":
        raise UnsupportedError(f"Fuseline runs on the CPU, but a tensor is on {example.device}")
    _code(example.layout)
    return TensorType(SCALAR_TYPES[_code(example.dtype)], tuple(map(_size, example.shape)))


def _target_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


class Converter:
    """`weight` gives the array to compile in for a tensor that the graph holds."""

    def __init__(self, weight: Callable[[torch.Tensor], Array]) -> None:
        self.builder = FxBuilder()
        self._weight = weight

    def convert(self, module: Any, constants: Mapping[int, torch.Tensor]) -> tuple[list[int], list[Item]]:
        """The indices of the placeholders that became inputs, and the results. `constants` are keyed by index.

        A size that is passed beside its tensor is read from the tensor instead, so that the two are known to be equal.
        """
        builder, nodes = self.builder, module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in nodes]
        operands: dict[int, Item] = {place: builder.value(self._weight(x)) for place, x in constants.items()}
        axes = {
            str(size): (place, axis)
            for place, example in enumerate(examples)
            for axis, size in enumerate(getattr(example, "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        sizes = {
            place: axes[str(x)] for place, x in enumerate(examples) if isinstance(x, torch.SymInt) and str(x) in axes
        }
        places = [place for place in range(len(nodes)) if place not in operands and place not in sizes]
        for place in places:
            operands[place] = builder.graph.add_input(_declared_type(examples[place]), nodes[place].name)
        for place, (tensor, axis) in sizes.items():
            operands[place] = builder.node("aten::size", [operands[tensor], axis], [INT]).output
        return places, list(self._inline(module, [operands[place] for place in range(len(nodes))]))

    def _inline(self, module: Any, operands: Sequence[Item]) -> Sequence[Item]:
        values: dict[Any, Item] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = self._operand(operator.attrgetter(node.target)(module), values)
                values[node] = held if isinstance(held, Subgraph) else self.builder.value(held)
            elif node.op == "call_function":
                values[node] = self._call(node, values)
            elif node.op == "output":
                results = self._operand(node.args[0], values)
                return results if isinstance(results, list) else [results]
            elif node.op != "placeholder":
                raise UnsupportedError(f"the graph has a {node.op} node, but only operators are supported")
        return []

    def _call(self, node: Any, values: Mapping[Any, Item]) -> Item:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        self.builder.scope, self.builder.location = node.name, "{}:{}:0".format(*frames[-1]) if frames else ""
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        self.builder.layer = "".join(paths[-1:]).partition(".")[2]  # A capture holds the user's module in a wrapper.
        args, kwargs = self._operand(node.args, values), {k: self._operand(x, values) for k, x in node.kwargs.items()}
        type = TENSOR if isinstance(node.meta.get("val"), torch.Tensor) else ANY
        return self.builder.call(_target_name(node.target), args, kwargs, type)

    def _operand(self, x: Any, values: Mapping[Any, Item]) -> Item:
        if isinstance(x, torch.fx.Node):
            return values[x]
        if isinstance(x, (list, tuple)):
            return [self._operand(item, values) for item in x]
        if isinstance(x, torch.Tensor):
            return self._weight(x)
        if isinstance(x, torch.fx.GraphModule):
            return Subgraph(functools.partial(self._inline, x))
        if isinstance(x, (torch.dtype, torch.layout, torch.memory_format)):
            return _code(x)
        return CPU if isinstance(x, torch.device) else x
