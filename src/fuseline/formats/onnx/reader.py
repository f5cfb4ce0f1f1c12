"""An ONNX model as a source graph: `onnx::` nodes, with weights as constants and local functions inlined."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from google.protobuf.message import Message  # type: ignore[import-untyped]

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.onnx.messages import protos
from fuseline.formats.onnx.parsed import ParsedModel, domain_of, opsets_of
from fuseline.formats.onnx.tensors import TakenTensors, TensorReader
from fuseline.formats.source import MOST_NODES, Port, Source
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Block, Graph, Node, Origin, Value
from fuseline.ir.onnx_dtypes import code_of, dtype_of, is_narrow
from fuseline.ir.registry import NEWEST_OPSET, ONNX_DOMAINS, VERSION
from fuseline.ir.types import NONE, TENSOR, UINT8, DType, TensorType
from fuseline.ops.onnx.define import BLOCK_NAMES
from fuseline.prims.define import Array
from fuseline.structs import frozen

DEEPEST_NESTING = 32  # Of subgraphs and function calls together.
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every weight had to be listed as an input.
# Before this opset, these meant something else with the same attributes: a slope went along the channels, training was
# the default, and recurrent weights were not transposed. Other operators' old forms have attributes that are refused.
_FIRST_MODERN_OPSET = 7
_REDEFINED = {f"onnx::{name}" for name in ("PRelu", "BatchNormalization", "Dropout", "RNN", "GRU", "LSTM")}
_UNNAMED_SIZES = ("", "?", "-1", "None")


@frozen
class Namespace:
    """The block being filled, and the values, opsets and attributes that names refer to in it."""

    block: Block
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Those of the function call being inlined.
    prefix: str = ""
    depth: int = 0


def read_onnx(parsed: ParsedModel) -> Source:
    model = parsed.proto
    proto, graph = model.graph, Graph()
    weights = {tensor.name for tensor in proto.initializer} | {s.values.name for s in proto.sparse_initializer}
    inputs = tuple(_port(info) for info in proto.input if info.name not in weights)
    defaults = [info for info in proto.input if info.name in weights and model.ir_version >= _FIRST_IR_WITH_DEFAULTS]
    reader = GraphReader(TakenTensors(parsed.arrays), model.functions)
    # onnxruntime's optimiser does not always import its own domain.
    reader.read_graph(proto, inputs, Namespace(graph, {"com.microsoft": 1} | parsed.opsets))
    _declare_foreign_types(proto, graph)
    outputs = tuple(map(_port, proto.output))
    graph.outputs = [
        value if port.encoding is None else _view(value, UINT8, graph)
        for port, value in zip(outputs, graph.outputs, strict=True)
    ]
    overridable = tuple(port for port in map(_port, defaults) if port.encoding is None)
    return Source(graph, inputs, outputs, overridable, parsed.metadata(), parsed.external_files)


def read_function(
    function: protos.FunctionProto, present: Sequence[bool], attributes: Mapping[str, Any], opset: int
) -> Graph:
    """A function's body as a graph, with an input for each argument that is `present`."""
    graph, reader = Graph(), GraphReader(TensorReader(), ())
    arguments = [graph.add_input() if given else None for given in present]
    graph.outputs = reader.inline(function, arguments, attributes, Namespace(graph, {"onnx": opset}))
    return graph


def _require_text(*names: object) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if bytes in map(type, names):
        raise FormatError(f"it is corrupt: one of the names {names} is not UTF-8")


def _layer(proto: protos.NodeProto) -> str:
    """PyTorch's exporter lists the modules around a node, and then the node: `['', 'head', 'head.fc', 'linear']`."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and isinstance(entry.value, str):
            return "".join(entry.value.rsplit("'", 4)[-4:-3])
    return ""


def _port(info: protos.ValueInfoProto) -> Port:
    declared, containers, key = info.type, [], None
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        containers.append(kind.removesuffix("_type"))
        key = dtype_of(declared.map_type.key_type) if kind == "map_type" else key
        declared = declared.map_type.value_type if kind == "map_type" else getattr(declared, kind).elem_type
    tensor = declared.tensor_type
    sizes = tuple(
        (size.dim_value if size.dim_value >= 0 else None)
        if size.HasField("dim_value")
        else (None if size.dim_param in _UNNAMED_SIZES else size.dim_param)
        for size in tensor.shape.dim
    )
    _require_text(info.name, *sizes)
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    port = Port(info.name, dtype, sizes if tensor.HasField("shape") else None, tuple(containers), key=key)
    return replace(port, dtype=UINT8, encoding=dtype) if is_narrow(dtype) and not containers else port


def _declare_foreign_types(proto: protos.GraphProto, graph: Graph) -> None:
    """Only a custom operator's results keep the types that the file declares, since nothing else could tell them."""
    foreign = [node for node in graph.nodes if not node.kind.startswith(ONNX_DOMAINS)]
    declared = {info.name: info for info in (*proto.value_info, *proto.output, *proto.input)} if foreign else {}
    # A named size means what it does in an operand of the operator, or in an input of the model.
    for value in (*graph.inputs, *(value for node in foreign for value in (*node.inputs, *node.outputs))):
        port = _port(declared[value.name]) if value.name in declared else Port("")
        if port.shape is not None and not port.containers and port.encoding is None:
            value.type = TensorType(port.dtype, tuple(Symbol(n) if isinstance(n, str) else n for n in port.shape))


def _view(value: Value, dtype: DType, block: Block) -> Value:
    return block.append(Node("onnx::BitCast", [value], [TENSOR], {"to": code_of(dtype)})).output


class GraphReader:
    def __init__(self, tensors: TensorReader, functions: Iterable[protos.FunctionProto]) -> None:
        self.tensors = tensors
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in functions}
        self.inlined_sizes: dict[tuple[str, str, str], int] = {}

    def read_graph(self, proto: protos.GraphProto, inputs: Sequence[Port], scope: Namespace) -> None:
        if not scope.depth and self._size(proto.node, 0) > MOST_NODES:
            raise FormatError(f"it has more than the limit of {MOST_NODES:,} nodes")
        for port in inputs:
            value = scope.block.add_input(port.type, port.name)
            self._define(port.name, value if port.encoding is None else _view(value, port.encoding, scope.block), scope)
        weights = [(tensor.name, self.tensors.read(tensor)) for tensor in proto.initializer]
        weights += [(sparse.values.name, self.tensors.read_sparse(sparse)) for sparse in proto.sparse_initializer]
        given = {port.name for port in inputs}
        for name, array in weights:
            _require_text(name)
            if name not in given:
                scope.values[name] = self._constant(name, array, scope)
        self._read_nodes(proto.node, scope)
        scope.block.outputs = [self._look_up(info.name, "a graph's output", scope) for info in proto.output]

    def inline(
        self,
        function: protos.FunctionProto,
        arguments: Sequence[Value | None],
        attributes: Mapping[str, Any],
        outer: Namespace,
    ) -> list[Value]:
        if len(arguments) > len(function.input):
            raise FormatError(f"function '{function.name}' takes {len(function.input)} inputs, not {len(arguments)}")
        defaults = {attribute.name: self._attribute(attribute) for attribute in function.attribute_proto}
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        scope = Namespace(outer.block, opsets, ChainMap(), {**defaults, **attributes}, outer.prefix, outer.depth + 1)
        given = dict(zip(function.input, arguments, strict=False))
        for name in function.input:
            scope.values[name] = given.get(name) or self._absent(scope)
        self._read_nodes(function.node, scope)
        return [self._look_up(name, f"an output of function '{function.name}'", scope) for name in function.output]

    def _size(self, nodes: Iterable[protos.NodeProto], depth: int) -> int:
        """How many nodes there will be. It is found before any is made, since calls can multiply them."""
        if depth > DEEPEST_NESTING:
            raise FormatError(f"its subgraphs or functions are recursive, or nest more than {DEEPEST_NESTING} deep")
        total = 0
        for node in nodes:
            key = domain_of(node.domain), node.op_type, node.overload
            if key in self.functions and key not in self.inlined_sizes:
                self.inlined_sizes[key] = self._size(self.functions[key].node, depth + 1)
            total += 1 + self.inlined_sizes.get(key, 0) + sum(self._size(g.node, depth + 1) for g in _subgraphs(node))
        return total

    def _read_nodes(self, nodes: Sequence[protos.NodeProto], scope: Namespace) -> None:
        if scope.depth > DEEPEST_NESTING:
            raise FormatError(f"its subgraphs or functions nest more than {DEEPEST_NESTING} deep")
        for proto in _in_order(nodes, scope.values):
            names = _without_trailing_blanks(proto.output)
            results = self._read_node(proto, len(names), scope)
            for name, value in zip(names, results, strict=False):
                if name:
                    value.name = value.name or scope.prefix + name
                    self._define(name, value, scope)

    def _read_node(self, proto: protos.NodeProto, output_count: int, scope: Namespace) -> Sequence[Value]:
        _require_text(proto.op_type, proto.domain, proto.name, *proto.output, *(a.name for a in proto.attribute))
        domain = domain_of(proto.domain)
        node_name = scope.prefix + (proto.name or next(iter(proto.output), ""))
        origin = Origin(f"{domain}::{proto.op_type}", node_name, layer=_layer(proto))
        inputs = [
            self._look_up(name, origin, scope) if name else self._absent(scope)
            for name in _without_trailing_blanks(proto.input)
        ]
        attrs = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attrs[attribute.name] = self._attribute(attribute)
            elif attribute.ref_attr_name in scope.attributes:
                attrs[attribute.name] = scope.attributes[attribute.ref_attr_name]
        if function := self.functions.get((domain, proto.op_type, proto.overload)):
            return self.inline(function, inputs, attrs, replace(scope, prefix=f"{origin.scope}/"))
        if domain not in scope.opsets:
            raise FormatError(f"{origin} is from a domain for which the model imports no opset")
        if origin.operator in _REDEFINED and scope.opsets[domain] < _FIRST_MODERN_OPSET:
            raise UnsupportedError(
                f"{origin} is from opset {scope.opsets[domain]}, in which it had another meaning. "
                f"Export the model again for opset {_FIRST_MODERN_OPSET} or later"
            )
        if VERSION in attrs:  # QLinearSoftmax has an attribute of this name.
            attrs[f"own_{VERSION}"] = attrs.pop(VERSION)
        graphs = {name: attrs.pop(name) for name, value in list(attrs.items()) if isinstance(value, Message)}
        node = Node(origin.operator, inputs, [TENSOR] * output_count, attrs | {VERSION: scope.opsets[domain]}, origin)
        names = sorted(graphs, key=lambda name: name != "then_branch")
        if names and names not in (["then_branch", "else_branch"], ["body"]):
            node.attrs[BLOCK_NAMES] = tuple(names)
        for name in names:
            inner = replace(scope, block=node.add_block(), values=scope.values.new_child(), depth=scope.depth + 1)
            # A body's declared types are often stale, and a carried value may change shape.
            self.read_graph(graphs[name], [Port(info.name) for info in graphs[name].input], inner)
        if "body" in graphs and node.kind in ("onnx::Loop", "onnx::Scan"):
            _declare_stacks(node, graphs["body"])
        return scope.block.append(node).outputs

    def _attribute(self, attribute: protos.AttributeProto) -> Any:
        match attribute.type:
            case protos.AttributeProto.INT:
                return attribute.i
            case protos.AttributeProto.FLOAT:
                return attribute.f
            case protos.AttributeProto.STRING:
                return attribute.s.decode(errors="surrogateescape")
            case protos.AttributeProto.INTS:
                return tuple(attribute.ints)
            case protos.AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case protos.AttributeProto.STRINGS:
                return tuple(text.decode(errors="surrogateescape") for text in attribute.strings)
            case protos.AttributeProto.TENSOR:
                return self.tensors.read(attribute.t)
            case protos.AttributeProto.TENSORS:
                return tuple(map(self.tensors.read, attribute.tensors))
            case protos.AttributeProto.SPARSE_TENSOR:
                return self.tensors.read_sparse(attribute.sparse_tensor)
            case protos.AttributeProto.GRAPH:
                return attribute.g
            case protos.AttributeProto.TYPE_PROTO:
                return attribute.tp.SerializeToString().hex()
        raise FormatError(f"attribute '{attribute.name}' has a type, number {attribute.type}, that no operator takes")

    def _constant(self, name: str, array: Array, scope: Namespace) -> Value:
        attrs = {"value": array, VERSION: scope.opsets.get("onnx", NEWEST_OPSET)}
        node = Node("onnx::Constant", (), (), attrs, Origin("onnx::Constant", name))
        return scope.block.append(node).add_output(TensorType(array.dtype, array.shape), name)

    def _absent(self, scope: Namespace) -> Value:
        """An optional input that is left out is ONNX's own empty optional, which lowers to None."""
        return scope.block.append(Node("onnx::Optional", (), [NONE])).output

    def _define(self, name: str, value: Value, scope: Namespace) -> None:
        if name in scope.values.maps[0]:
            raise FormatError(f"'{name}' is defined twice")
        scope.values[name] = value

    def _look_up(self, name: str, user: object, scope: Namespace) -> Value:
        try:
            return scope.values[name]
        except KeyError:
            raise FormatError(f"{user} uses '{name}', which no input, weight or node defines") from None


def _declare_stacks(node: Node, body: protos.GraphProto) -> None:
    """Give the stacked results their declared types, which the host needs if the loop makes no iteration."""
    is_loop = node.kind == "onnx::Loop"
    carried = max(len(node.inputs) - (2 if is_loop else node.attrs.get("num_scan_inputs", 0)), 0)
    for value, info in zip(node.outputs[carried:], body.output[carried + is_loop :], strict=False):
        row = _port(info)
        value.type = replace(row, shape=None if row.shape is None else (None, *row.shape)).type


def _without_trailing_blanks(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _subgraphs(node: protos.NodeProto) -> list[protos.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == protos.AttributeProto.GRAPH]


def _names_used(node: protos.NodeProto) -> set[str]:
    used = set(node.input)
    for graph in _subgraphs(node):
        inner = {info.name for info in graph.output}.union(*map(_names_used, graph.node))
        inner -= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        used |= inner.difference(*(inner_node.output for inner_node in graph.node))
    return used - {""}


def _in_order(nodes: Sequence[protos.NodeProto], defined: Container[str]) -> Sequence[protos.NodeProto]:
    """The standard asks for producers before their users, but onnxruntime does not, so some files are unsorted."""
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name not in defined}
    needs = [{producers[name] for name in _names_used(node) if name in producers} for node in nodes]
    if all(other < place for place, needed in enumerate(needs) for other in needed):
        return nodes
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()]
    except graphlib.CycleError as error:
        names = [f"'{nodes[place].name or nodes[place].output[0]}'" for place in error.args[1][:10]]
        raise FormatError(f"its graph has a cycle, through {' -> '.join(names)}") from None
