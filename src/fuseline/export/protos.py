"""A translated graph as protobuf messages: names, dimensions computed at run time, and control flow."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from fuseline.export.define import OMITTED, are_static, has_checks
from fuseline.ir import dims
from fuseline.ir.dims import Application, Dim, Symbol
from fuseline.ir.graph import NOWHERE, Block, Graph, Node, Value
from fuseline.ir.onnx_dtypes import code_of
from fuseline.ir.types import BOOL, INT64
from fuseline.prims.control import BIND, IF, LOOP
from fuseline.prims.define import Array
from fuseline.trace.folding import SMALL


class GraphWriter:
    """`weights` gains every constant by name. A dimension is written as an int64 vector of one element.

    A check that passes gives such a vector too, holding 0. So that no runtime prunes a check, those of a block are
    summed into an extra result of its branch or loop, and the graph's sum indexes every output.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.weights: dict[str, Array] = {}
        self._constants: dict[Hashable, str] = {}
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._counter = itertools.count(1)
        self._nodes: list[NodeProto] = []
        self._passed: list[str] = []  # The results of this block's checks.
        self._origin = NOWHERE
        self._computed: ChainMap[Hashable, str] = ChainMap()  # What this block or one around it has worked out.
        self._sources: ChainMap[Symbol, tuple[str, int, bool]] = ChainMap()  # A tensor, and its axis or element.

    def write(self, graph: Graph, output_names: Sequence[str]) -> GraphProto:
        for place, value in enumerate(graph.inputs):
            self._names[value] = self._fresh(value.name or f"input{place}")
        stems = ["output"] if len(graph.outputs) == 1 else [f"output{place}" for place in range(len(graph.outputs))]
        names = [self._fresh(name or stem) for stem, name in itertools.zip_longest(stems, output_names[: len(stems)])]
        self._bind_sizes(graph.inputs, [size for value in graph.inputs for size in value.shape])
        if has_checks(graph):
            self._write_checked(graph, names)
        else:
            self._write_block(graph, names)
        inputs = [_declare(self._names[value], value, named=True) for value in graph.inputs]
        outputs = [_declare(name, value, named=True) for name, value in zip(names, graph.outputs, strict=True)]
        return helper.make_graph(self._nodes, "main", inputs, outputs)

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._counter)}"
        self._taken.add(name)
        return name

    def _add(self, kind: str, inputs: Sequence[str], outputs: Sequence[str] = (), /, **attrs: Any) -> str:
        outputs = outputs or [self._fresh(kind)]
        node = helper.make_node(kind, inputs, outputs, self._fresh(f"{self._origin.scope or 'node'}/{kind}"))
        node.attribute.extend(_attribute(name, value) for name, value in attrs.items())
        node.doc_string = str(self._origin)
        self._nodes.append(node)
        return outputs[0]

    def _pure(self, kind: str, *inputs: str, **attrs: int) -> str:
        key = kind, inputs, tuple(attrs.items())
        if key not in self._computed:
            self._computed[key] = self._add(kind, inputs, **attrs)
        return self._computed[key]

    def _constant(self, array: Array, stem: str = "constant") -> str:
        content = array.tobytes() if array.size <= SMALL else (array.ctypes.data, array.strides)
        key = array.dtype, array.shape, content
        if key not in self._constants:
            self._constants[key] = self._fresh(stem)
            self.weights[self._constants[key]] = array
        return self._constants[key]

    def _write_block(self, block: Block, output_names: Sequence[str]) -> None:
        for value, name in zip(block.outputs, output_names, strict=True):
            node = value.node
            if node is not None and node.block is block and (node.blocks or node.kind.startswith("onnx::")):
                self._names.setdefault(value, name)
        for node in block.nodes:
            self._origin = node.origin
            self._write_node(node)
        for value, name in zip(block.outputs, output_names, strict=True):
            if self._names[value] != name:
                self._add("Identity", [self._names[value]], [name])

    def _write_checked(self, graph: Graph, output_names: Sequence[str]) -> None:
        """Each output is `x[None][0]`. An optimiser that knows the shapes would see through a Reshape or an Expand."""
        self._write_block(graph, results := [self._fresh("unchecked") for _ in output_names])
        self._origin = NOWHERE
        zero = self._pure("Reshape", self._sum_of_checks(), self._constant(np.zeros(0, INT64)))
        for result, name in zip(results, output_names, strict=True):
            if self.opset >= 13:
                stacked = self._add("Unsqueeze", [result, self._dim(0)])
            else:
                stacked = self._add("Unsqueeze", [result], axes=[0])
            self._add("Gather", [stacked, zero], [name])

    def _sum_of_checks(self) -> str:
        return functools.reduce(functools.partial(self._pure, "Add"), self._passed or [self._dim(0)])

    def _write_node(self, node: Node) -> None:
        inputs, attrs = [self._names[value] for value in node.inputs], dict(node.attrs)
        if node.kind == "fsl::constant":
            named = node.origin.operator.endswith("::Constant") and node.origin.scope
            self._names[node.output] = self._constant(attrs["value"], named or "constant")
        elif node.kind == "fsl::dims":
            self._names[node.output] = self._tensor_of(attrs["values"], attrs["shape"])
        elif node.kind == "fsl::check":
            self._check(node)
        elif node.kind == BIND:
            flat = inputs[0] if node.inputs[0].dtype == INT64 else self._pure("Cast", inputs[0], to=code_of(INT64))
            self._sources.update({symbol: (flat, place, False) for place, symbol in enumerate(attrs["symbols"])})
        else:
            kind, symbols = node.kind.split("::")[1], attrs.pop("symbols", ())
            for value in node.outputs:
                self._names[value] = self._names.get(value) or self._fresh(kind)
            for place in attrs.pop(OMITTED, ()):
                inputs.insert(place, "")
            if node.kind == IF:
                if_true, if_false = map(self._subgraph, node.blocks)
                kind, attrs = "If", {"then_branch": if_true, "else_branch": if_false}
            elif node.kind == LOOP:
                kind, attrs = "Loop", {"body": self._subgraph(node.blocks[0])}
            self._origin = node.origin
            outputs = [self._names[value] for value in node.outputs]
            if any(map(has_checks, node.blocks)):  # Their sum is the first result, which a loop carries.
                self._passed.append(self._fresh("passed"))
                outputs.insert(0, self._passed[-1])
                if node.kind == LOOP:
                    inputs.insert(2, self._dim(0))
            self._add(kind, inputs, outputs, **attrs)
            self._bind_sizes(node.outputs, symbols)

    @contextmanager
    def _inner_scope(self) -> Iterator[list[NodeProto]]:
        saved = self._nodes, self._passed, self._computed, self._sources
        self._nodes, self._passed = [], []
        self._computed, self._sources = self._computed.new_child(), self._sources.new_child()
        yield self._nodes
        self._nodes, self._passed, self._computed, self._sources = saved

    def _subgraph(self, block: Block) -> GraphProto:
        assert block.owner is not None
        self._names.update((value, self._fresh("carried")) for value in block.inputs)
        inputs = [_declare(self._names[value], value) for value in block.inputs]
        if is_loop := block.owner.kind == LOOP:
            inputs.insert(1, helper.make_tensor_value_info(self._fresh("proceed"), code_of(BOOL), []))
        names = [self._fresh("result") for _ in block.outputs]
        outputs = [_declare(name, value) for name, value in zip(names, block.outputs, strict=True)]
        with self._inner_scope() as nodes:
            self._bind_sizes(block.inputs, block.owner.attrs["symbols"])
            self._write_block(block, names)
            if any(map(has_checks, block.owner.blocks)):
                if is_loop:
                    self._passed.append(self._fresh("passed"))
                    inputs.insert(2, _declare_dim(self._passed[-1]))
                outputs.insert(is_loop, _declare_dim(self._add("Identity", [self._sum_of_checks()])))
        return helper.make_graph(nodes, self._fresh("block"), inputs, outputs)

    def _check(self, node: Node) -> None:
        """ONNX cannot raise, so a failed check reads past the end of a tensor, in a node named for the problem."""
        index = self._dim(1 - node.attrs["condition"])
        owner = node.block.owner if node.block else None
        if owner is not None and isinstance(node.attrs["condition"], int):
            # A runtime would fold a constant check, and fail even if the block never runs. So make it vary.
            varying = owner.inputs[0] if owner.kind == IF else owner.blocks[0].inputs[0]
            index = self._pure("Add", self._pure("Cast", self._names[varying], to=code_of(INT64)), index)
        self._passed.append(self._add("Gather", [self._dim(0), index]))
        self._nodes[-1].name = self._fresh(f"check: {node.attrs['message'].format(*node.attrs['values'])}")

    def _bind_sizes(self, values: Sequence[Value], symbols: Sequence[Dim]) -> None:
        for value in reversed(values):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Symbol) and size in symbols:
                    self._sources[size] = self._names[value], axis, True

    def _tensor_of(self, values: Sequence[Dim], shape: tuple[int, ...]) -> str:
        if are_static(*values):
            return self._constant(np.array(values, INT64).reshape(shape))
        vector = self._dim(values[0]) if len(values) == 1 else self._pure("Concat", *map(self._dim, values), axis=0)
        return vector if len(shape) == 1 else self._pure("Reshape", vector, self._constant(np.array(shape, INT64)))

    def _dim(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self._constant(np.array([dim], INT64))
        if isinstance(dim, Symbol):
            tensor, place, is_axis = self._sources[dim]
            vector = self._pure("Shape", tensor) if is_axis else self._pure("Reshape", tensor, self._dim(-1))
            return self._pure("Gather", vector, self._dim(place))
        if isinstance(dim, Application):
            return self._call(dim)
        terms = []
        for monomial, coefficient in dim.terms.items():
            factors: list[Dim] = [*monomial, coefficient] if coefficient != 1 or not monomial else list(monomial)
            terms.append(functools.reduce(functools.partial(self._pure, "Mul"), map(self._dim, factors)))
        return functools.reduce(functools.partial(self._pure, "Add"), terms)

    def _call(self, call: Application) -> str:
        if call.function == "//":
            return self._floor_divide(call.left, call.right)
        left, right = self._dim(call.left), self._dim(call.right)
        if call.function in ("<", "=="):
            truth = self._pure("Less" if call.function == "<" else "Equal", left, right)
            return self._pure("Cast", truth, to=code_of(INT64))
        if self.opset >= 12:
            return self._pure(call.function.title(), left, right)
        takes_left = self._pure("Less" if call.function == "min" else "Greater", left, right)
        return self._pure("Where", takes_left, left, right)

    def _floor_divide(self, a: Dim, b: Dim) -> str:
        """ONNX's division truncates, and may trap on zero."""
        by_zero, negative = dims.equal(b, 0), dims.less(b, 0)
        a, b = a * (1 - by_zero) * (1 - 2 * negative), b * (1 - 2 * negative) + by_zero
        return self._pure("Div", self._dim(a - dims.less(a, 0) * (b - 1)), self._dim(b))


def _declare_dim(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(INT64), [1])


def _declare(name: str, value: Value, named: bool = False) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) if named else None for size in value.shape]
    return helper.make_tensor_value_info(name, code_of(value.dtype), shape)


def _attribute(name: str, value: Any) -> AttributeProto:
    return helper.make_attribute(name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value)
