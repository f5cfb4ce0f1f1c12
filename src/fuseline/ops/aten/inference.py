"""An operator's result types, found by tracing its function on a node's input types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fuseline.errors import FuselineError, OperandError
from fuseline.ir import dims, registry
from fuseline.ir.constants import is_constant
from fuseline.ir.dims import Dim, Expr, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.registry import split_keywords
from fuseline.ir.types import (
    BOOL,
    FLOAT,
    FLOAT64,
    INT,
    NONE,
    TENSOR,
    DType,
    ListType,
    NamedType,
    OptionalType,
    TensorType,
    Type,
)
from fuseline.ops.aten import define, dtypes, layouts
from fuseline.trace import Tensor, Trace, views
from fuseline.trace.views import PART_OF, Number, TorchTensor

_COMPLEX = NamedType("complex")
_MOST_TRACES = 64
_UNKNOWN = object()  # No annotation but `Ignored` accepts it.
_MOVES = {"aten::cpu": "cpu", "aten::cuda": None}


class _Scratch:
    """Stands in for a node's inputs, with a symbol or a run-time value for whatever their types leave open."""

    def __init__(self) -> None:
        self.trace = Trace(Graph())
        self.types: list[TensorType] = []
        self.owners: dict[object, TensorType] = {}  # By base.
        self.devices: list[str | None] = []
        self.given: set[Symbol] = set()
        self.exact = True  # Whether every size and stride is known, as the results' strides need.

    def argument(self, value: Value, type: Type) -> Any:
        kind, name = value.node.kind if value.node else "", getattr(type, "name", "")
        if isinstance(type, TensorType):
            return self._tensor(type)
        if isinstance(type, ListType) and _may_be_written(value):
            return _UNKNOWN
        if name == "Device":
            self.devices.append(value.node.attrs.get("value") if value.node and kind == "prim::Constant" else None)
        if value.node is not None and kind == "prim::ListConstruct":
            return [self.argument(item, item.type) for item in value.node.inputs]
        if value.node is not None and kind == "prim::Constant":
            return _literal(value.node.attrs.get("value"), name)
        if name == "int":
            return self.trace.symbol("argument", -(2**63), 2**63 - 1)
        if name in ("float", "bool"):
            return Number(self._input(FLOAT64 if name == "float" else BOOL, ()))
        if isinstance(value.type, OptionalType) and isinstance(value.type.element, TensorType):
            self.types.append(TENSOR)  # It may require a gradient.
        return {"NoneType": None, "Device": "cpu", "complex": 1j}.get(name, _UNKNOWN)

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
        tensor = views.wrap(Tensor(content), strides if len(strides) == len(shape) else None, paired)
        self.owners[tensor.base] = stated
        return tensor

    def type_of(self, result: Any, call: define.Call, written: bool) -> Any:
        if isinstance(result, list):
            return [self.type_of(item, call, written) for item in result]
        if not isinstance(result, TorchTensor):
            return None
        overload = call.overload
        plain = overload.layout is layouts.contiguous and not (overload.view or written)
        strides = (
            self._stated(result.strides) if plain or (self.exact and layouts.is_certain(overload.layout)) else (None,)
        )
        sources = self.types
        if overload.view:  # The other tensor of `view_as` or `type_as` passes no gradient on.
            sources = [self.owners.get(result.base, self.types[0])]
        gradients = {stated.requires_grad for stated in sources}
        requires_grad = True if True in gradients else None if None in gradients else False
        if dtypes.category(result.dtype) < 2 or not overload.differentiable:
            requires_grad = self.types[0].requires_grad if written else False
        known = None not in strides
        if overload.layout is layouts.own:
            mask = self.owners.get(getattr(call.bound.get("attn_mask"), "base", None))  # Its gradient changes kernels.
            known &= self._device(call) == "cpu" and (mask is None or mask.requires_grad is False)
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
        if call.overload.view and len({stated.device for stated in self.types}) > 1:
            return None  # A cast may move its tensor to the other's device.
        if stated - {None}:
            return next(iter(stated - {None})) if len(stated - {None}) == 1 else None
        return None if stated else "cpu"


def _literal(value: Any, type_name: str) -> Any:
    if type_name in ("bool", "float"):
        return bool(value) if type_name == "bool" else float(value)
    if isinstance(value, (list, tuple)):
        return [item if isinstance(item, (int, float)) else _UNKNOWN for item in value]
    return value


def _is_float(x: Any) -> bool:
    return isinstance(x, Number) and x.dtype == FLOAT64


def _may_be_written(container: Value) -> bool:
    for user, position in container.uses:
        if user.kind not in ("prim::ListUnpack", "aten::len", "aten::__getitem__"):
            operator = define.operators().get(user.kind)
            if operator is None or (operator.in_place and position == 0):
                return True
    return False


def _alternatives(type: Type) -> list[Type]:
    if isinstance(type, OptionalType):
        return [NONE, *_alternatives(type.element)]
    return [INT, FLOAT, _COMPLEX] if type == NamedType("Scalar") else [type]


def _traced_types(node: Node) -> list[Any] | None:
    """The results' types, where they are the same whatever each optional or `Scalar` input turns out to be."""
    operator = define.operators().get(node.kind)
    choices = [[value.type] if is_constant(value.node) else _alternatives(value.type) for value in node.inputs]
    if operator is None or math.prod(map(len, choices)) > _MOST_TRACES:
        return None
    outcomes = []
    for types in itertools.product(*choices):
        try:
            outcomes.append(_trace(operator, node, types))
        except OperandError:  # PyTorch refuses these arguments too, so they give no result to have a type.
            continue
        except FuselineError:
            if _COMPLEX not in types:  # Where no overload takes a complex number, neither does PyTorch's, as a rule.
                return None
    return outcomes[0] if outcomes and all(outcome == outcomes[0] for outcome in outcomes) else None


def _trace(operator: define.AtenOperator, node: Node, types: Sequence[Type]) -> list[Any]:
    scratch = _Scratch()
    with scratch.trace:
        args, kwargs = split_keywords(node, list(map(scratch.argument, node.inputs, types)))
        call = operator.resolve(args, node.attrs if node.kind.startswith("prim::") else kwargs, stand_in=True)
        if call.overload.layout is layouts.elementwise:  # There a float's value never affects a type.
            call.bound.update((name, 0.5) for name, x in call.bound.items() if _is_float(x))
        result = operator.run(call)
    written = operator.in_place or bool(call.outs)
    if node.kind in _MOVES:
        scratch.devices.append(_MOVES[node.kind])
    types = [scratch.type_of(item, call, written) for item in (result if isinstance(result, tuple) else [result])]
    for place in range(len(types))[call.overload.scratch_from or len(types) :]:
        types[place] = TensorType(requires_grad=False, device=types[place].device)
    return types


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
