"""What the model's author would call a kernel, and several such names in one line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fuseline.inspect.profile import flops_of
from fuseline.ir.graph import Graph, Node, Origin, Value
from fuseline.ir.types import TensorType

# What exporters make up: node_Conv_789, onnx::MatMul_1234, val_12, p2o.Add.3.
_MADE_UP = re.compile(r"^(node_|onnx::|_v_).*|p2o|pd_op")
_WORD = re.compile(r"[^\W\d_]{2,}")  # One letter, as in t12, says nothing.
_EMPTY_WORDS = {"node", "op", "val", "input", "output", "const", "constant", "initializer", "quant"}
_PARAMETER = re.compile(r"(^|[._/])(weights?|bias|kernel|gamma|beta|running_mean|running_var|[wb])([._:]\w*)?$", re.I)
_HANDS_ON = {f"onnx::{name}" for name in ("DequantizeLinear", "QuantizeLinear", "Transpose", "Cast", "Identity")}
_CENTRAL = re.compile("reduce|winograd|softmax|norm|sort|scan")
_SEGMENT = re.compile(r"(?:\{.*?\}|[^./])+[./]?|[./]")
_NUMBER = re.compile(r"(\d+)")
_MOST_CHOICES, _MOST_LETTERS = 6, 72


class LayerNames:
    """A node's name is the first of these that says more than a type and a number: its module's path, its own name,
    and the name of its largest weight.
    """

    def __init__(self, source: Graph) -> None:
        self._by_weight = {
            node.origin: name for node in source.walk() if node.origin.scope and (name := _weight_name(node))
        }

    def layer_of(self, kernel: Node) -> str:
        """Empty if none of its nodes has a name. A kernel of several products spans their layers."""
        nodes = _by_importance(kernel)
        products = [node for node in nodes if kernel.subgraph and flops_of(node)]
        if names := [name for node in products if (name := self._name(node.origin))]:
            return _factored(list(dict.fromkeys((names[0], names[-1]))), " to ")
        return next(filter(None, (self._name(node.origin) for node in nodes)), "")

    def node_of(self, kernel: Node) -> str:
        """For a kernel in no named layer: what to search the model for."""
        origin = next((node.origin for node in _by_importance(kernel)), kernel.origin)
        operator = origin.operator.rpartition("::")[2] or "copy"
        return origin.scope if operator.lower() in origin.scope.lower() else f"{operator} {origin.scope}".rstrip()

    def _name(self, origin: Origin) -> str:
        by_weight = self._by_weight.get(origin, "")
        # PyTorch's exporter folds a batch norm into a convolution, and labels the result as the norm.
        are_siblings = by_weight and origin.layer and by_weight.rpartition(".")[0] == origin.layer.rpartition(".")[0]
        if are_siblings and "Conv" in origin.operator:
            return by_weight
        return origin.layer or (origin.scope if _says_more(origin.scope, origin.operator) else by_weight)


def _by_importance(kernel: Node) -> list[Node]:
    """Products first, then reductions and transforms, and then the rest from the last."""
    nodes = kernel.subgraph.nodes if kernel.subgraph else [kernel]
    nodes = [node for node in nodes if node.origin.operator and node.kind != "fsl::constant"]
    products = [node for node in nodes if kernel.subgraph and flops_of(node)]
    central = [node for node in nodes if _CENTRAL.search(node.kind)]
    return list(dict.fromkeys((*products, *central, *reversed(nodes))))


def _says_more(name: str, operator: str) -> bool:
    rest = _MADE_UP.sub("", name).lower().replace(operator.rpartition("::")[2].lower().strip("_"), "")
    return bool(set(_WORD.findall(rest)) - _EMPTY_WORDS)


def _weight_name(node: Node) -> str:
    weights = sorted(filter(None, map(_weight, node.inputs)), reverse=True)
    names = (_PARAMETER.sub("", name) for _, name in weights)
    return next((name for name in names if _says_more(name, node.kind)), "")


def _weight(value: Value) -> tuple[int, str] | None:
    """The rank and name of the initializer behind a value. Single numbers, shapes and axes belong to no layer."""
    while value.node and value.node.kind in _HANDS_ON and value.node.inputs:
        value = value.node.inputs[0]
    type = value.type
    if not value.node or value.node.kind != "onnx::Constant" or not isinstance(type, TensorType):
        return None
    return (len(type.shape), value.name) if type.shape and type.shape != (1,) and type.dtype != "int64" else None


def _factored(names: Sequence[str], between: str) -> str:
    """`block.query.dense` and `block.key.dense` give `block.{query,key}.dense`."""
    rests, start, end = [_SEGMENT.findall(name) for name in names], "", ""
    while min(map(len, rests)) > 1 and len({rest[0] for rest in rests}) == 1:
        start, rests = start + rests[0][0], [rest[1:] for rest in rests]
    while min(map(len, rests)) > 1 and len({(rest[-2][-1], rest[-1]) for rest in rests}) == 1:
        end, rests = rests[0][-2][-1] + rests[0][-1] + end, [[*rest[:-2], rest[-2][:-1]] for rest in rests]
    middles = between.join(map("".join, rests))
    return f"{start}{{{middles}}}{end}" if len(names) > 1 and len(start + end) > 1 else between.join(names)


def abbreviate(names: Iterable[str]) -> str:
    """Names that differ only in their numbers are written once: `layer.{0-5}.query`. What will not fit is counted."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        parts = _NUMBER.split(name)
        alike[tuple(parts[::2])].append(parts)
    groups = sorted(alike.values(), key=len, reverse=True)
    patterns = ["".join(map(_choices, zip(*group, strict=True))) for group in groups[:_MOST_CHOICES]]
    while len(patterns) > 1 and len(_factored(patterns, ",")) > _MOST_LETTERS:
        patterns.pop()
    rest = sum(map(len, groups[len(patterns) :]))
    return _factored(patterns, ",") + (f" and {rest} more" if rest else "")


def _choices(parts: tuple[str, ...]) -> str:
    numbers = sorted(set(parts), key=lambda digits: (len(digits), digits))
    if len(numbers) == 1:
        return parts[0]
    if len(numbers) > 2 and len(numbers[-1]) < 10 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
        return f"{{{numbers[0]}-{numbers[-1]}}}"
    return f"{{{','.join(numbers[:_MOST_CHOICES])}{',...' * (len(numbers) > _MOST_CHOICES)}}}"
