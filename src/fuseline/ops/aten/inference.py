"""An operator's result types, found by tracing its function on a node's input types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline.errors import FuselineError
from fuseline.ir import dims, registry
from fuseline.ir.dims import Dim, Expr, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import BOOL, FLOAT64, TENSOR, DType, ListType, TensorType, Type
from fuseline.ops.aten import define, dtypes, layouts
from fuseline.ops.aten.arguments import split_keywords
from fuseline.trace import Tensor, Trace, views
from fuseline.trace.views import PART_OF, Number, TorchTensor

_UNKNOWN = object()  # No annotation but `Ignored` accepts it.


class _Scratch:
    """Stands in for a node's inputs, with a symbol or a run-time value for whatever their types leave open."""

    def __init__(self) -> None:
        self.trace = Trace(Graph())
        self.types: list[TensorType] = []
        self.devices: list[str | None] = []
        self.given: set[Symbol] = set()
        self.exact = True  # Whether every size and stride is known, as the results' strides need.

    def argument(self, value: Value) -> Any:
        kind, name = value.node.kind if value.node else "", getattr(value.type, "name", "")
        if isinstance(value.type, TensorType):
            return self._tensor(value.type)
        if isinstance(value.type, ListType) and _may_be_written(value):
            return _UNKNOWN
        if name == "Device":
            self.devices.append(value.node.attrs.get("value") if value.node and kind == "prim::Constant" else None)
        if value.node is not None and kind == "prim::ListConstruct":
            return [self.argument(item) for item in value.node.inputs]
        if value.node is not None and kind == "prim::Constant":
            return _literal(value.node.attrs.get("value"), name)
        if name == "int":
            return self.trace.symbol("argument", -(2**63), 2**63 - 1)
        if name in ("float", "bool"):
            return Number(self._input(FLOAT64 if name == "float" else BOOL, ()))
        return None if name == "NoneType" else "cpu" if name == "Device" else _UNKNOWN

    def _input(self, dtype: DType, shape: tuple[Dim, ...]) -> Value:
        return self.trace.graph.add_input(TensorType(dtype, shape))

    def _tensor(self, stated: TensorType) -> Any:
        self.types.append(stated)
        if stated.dtype is None or stated.shape is None:
            return _UNKNOWN
        self.given.update(symbol for size in stated.shape if size is not None for symbol in dims.symbols_of(size))
        shape = tuple(self.trace.symbol("unstated") if size is None else size for size in stated.shape)
        strides = [stride for stride in stated.strides or () if stride is not None]
        self.exact &= len(strides) == len(shape) and None not in stated.shape
        paired = stated.dtype in PART_OF
        content = self._input(PART_OF[stated.dtype], (*shape, 2)) if paired else self._input(stated.dtype, shape)
        return views.wrap(Tensor(content), strides if len(strides) == len(shape) else None, paired)

    def type_of(self, result: Any, call: define.Call, written: bool) -> Any:
        if isinstance(result, list):
            return [self.type_of(item, call, written) for item in result]
        if not isinstance(result, TorchTensor):
            return None
        overload = call.overload
        plain = overload.layout is layouts.contiguous and not (overload.view or written)
        strides = (
            self._stated(result.strides)
            if plain or (self.exact and overload.layout is not layouts.unspecified)
            else (None,)
        )
        gradients = {stated.requires_grad for stated in self.types}
        requires_grad = True if True in gradients else None if None in gradients else False
        if dtypes.category(result.dtype) < 2 or not overload.differentiable:
            requires_grad = self.types[0].requires_grad if written else False
        known = None not in strides
        return TensorType(
            result.dtype, self._stated(result.shape), strides if known else None, requires_grad, self._device(call)
        )

    def _stated(self, sizes: Sequence[Dim]) -> tuple[Dim | None, ...]:
        return tuple(None if isinstance(size, Expr) and size.symbols - self.given else size for size in sizes)

    def _device(self, call: define.Call) -> str | None:
        if self.devices:
            return self.devices[0]
        # A tensor of rank 0 on the CPU may meet tensors on any device. The others must agree, so one settles it.
        stated = {stated.device for stated in self.types if stated.shape or stated.device != "cpu"}
        if stated - {None}:
            return next(iter(stated - {None})) if len(stated - {None}) == 1 else None
        return None if stated else "cpu"


def _literal(value: Any, type_name: str) -> Any:
    if type_name in ("bool", "float"):
        return bool(value) if type_name == "bool" else float(value)
    if isinstance(value, (list, tuple)):
        return [item if isinstance(item, (int, float)) else _UNKNOWN for item in value]
    return value


def _may_be_written(container: Value) -> bool:
    for user, position in container.uses:
        if user.kind not in ("prim::ListUnpack", "aten::len", "aten::__getitem__"):
            operator = define.operators().get(user.kind)
            if operator is None or (operator.in_place and position == 0):
                return True
    return False


def _traced_types(node: Node) -> list[Any] | None:
    operator, scratch = define.operators().get(node.kind), _Scratch()
    if operator is None:
        return None
    try:
        with scratch.trace:
            args, kwargs = split_keywords(node, [scratch.argument(value) for value in node.inputs])
            call = operator.resolve(args, node.attrs if node.kind.startswith("prim::") else kwargs, stand_in=True)
            result = operator.run(call)
    except FuselineError:
        return None
    written = operator.in_place or bool(call.outs)
    return [scratch.type_of(item, call, written) for item in (result if isinstance(result, tuple) else [result])]


def infer(node: Node) -> Sequence[Type] | None:
    """The types that eager PyTorch would give the results of `node`, with None in each field that is not settled."""
    found = _traced_types(node)
    if found is None or len(found) != len(node.outputs):
        return None
    types: list[Type] = []
    for result, value in zip(found, node.outputs, strict=True):
        if isinstance(result, list):
            result = ListType(TENSOR) if any(result) else None
        types.append(result or value.type)
    return types


def element_types(node: Node) -> list[TensorType] | None:
    """The type of each member of the `Tensor[]` that `node` gives."""
    found = _traced_types(node)
    return found[0] if found and isinstance(found[0], list) and None not in found[0] else None


def register_all() -> None:
    for kind, operator in define.operators().items():
        registry.register(
            registry.Operator(
                kind, 0, operator.effects(), infer, lower=operator, refine=operator.effects, members=element_types
            )
        )
