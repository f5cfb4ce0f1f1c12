"""How an aten operator is declared, and how a call finds its overload. In-place and `out=` forms are made here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims, registry
from fuseline.ir.dims import Shape
from fuseline.ir.graph import Node
from fuseline.ir.registry import split_keywords
from fuseline.ir.types import TensorType
from fuseline.ops.aten import dtypes, layouts
from fuseline.ops.aten.arguments import Parameters, is_complex, is_tensor
from fuseline.trace import Tensor, views
from fuseline.trace.views import Number, TorchTensor, map_tensors, tensors_in

Definition = TypeVar("Definition", bound=Callable[..., Any])

_AUGMENTED = ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")
_OUTS = (("out",), ("values", "indices"), ("max", "max_values"), ("min", "min_indices"), ("min", "max"))


@dataclass
class Overload:
    """One function of an operator, and what `aten` declares of it.

    layout: the strides of its new tensors.
    view: its results may share memory with the argument at `source`. Other results never do.
    writes: the positions of the arguments that the function itself writes.
    ordered: it draws random numbers, or raises depending on data.
    only_if: a flag without which it neither writes nor is ordered.
    linear: it takes complex tensors, by treating real and imaginary parts apart.
    differentiable: its floating-point results require a gradient where an argument does.
    stand_ins: arguments that cannot affect its results' types, each with a value to infer those with.
    scratch_from: the first of the results that only the backward pass reads, whose sizes depend on PyTorch's kernel.
    """

    function: Callable[..., Any]
    layout: layouts.Layout | layouts.ByArguments = layouts.contiguous
    view: bool = False
    source: int = 0
    writes: tuple[int, ...] = ()
    ordered: bool = False
    only_if: str = ""
    linear: bool = False
    differentiable: bool = True
    stand_ins: Mapping[str, Any] = field(default_factory=dict)
    scratch_from: int | None = None

    @functools.cached_property
    def signature(self) -> Parameters:
        return Parameters(self.function)

    def accepts(self, bound: dict[str, Any]) -> bool:
        if self.signature.promoted(bound) and not tensors_in(list(bound.values())):
            return False  # Arithmetic on numbers alone has the same names, and gives numbers.
        if self.signature.accepts(bound):
            return True
        return self.linear and bound.get("dtype") is None and self.signature.accepts(_parts(bound, 0))

    def is_inert(self, node: Node | None) -> bool:
        """Whether `node` gives a constant false for the flag that this overload's effects depend on."""
        if node is None or not self.only_if:
            return False
        bound = self.signature.bind(*split_keywords(node, node.inputs)) or {}
        source = bound[self.only_if].node if self.only_if in bound else None
        return source is not None and source.kind == "prim::Constant" and not source.attrs.get("value")

    def run(self, bound: dict[str, Any]) -> Any:
        operands = tensors_in(list(bound.values()))
        if self.linear and not self.signature.accepts(bound):
            real, imaginary = (self.signature.call(self.function, _parts(bound, part)) for part in (0, 1))
            return views.copy(views.from_parts(real, imaginary), self._strides(real.shape, operands, bound))
        if self.layout is layouts.elementwise and isinstance(bound.get("other"), (int, float, Number)):
            operands.append(views.wrap(t.constant(0)))  # PyTorch broadcasts it, which moves axes of size 1.
        shared = set() if self.view or self.writes else {x.base for x in operands}

        def own(y: Tensor) -> TorchTensor:
            # A complex result is a `TorchTensor` whether or not the function chose its strides.
            is_placed = not (is_complex(y) and self.layout in (layouts.elementwise, layouts.led_by_second))
            if isinstance(y, TorchTensor) and y.base not in shared and is_placed:
                return y
            return views.inherit_ones(views.copy(y, self._strides(y.shape, operands, bound)), operands)

        return map_tensors(self.signature.call(self.function, bound), own)

    def _strides(self, shape: Shape, operands: Sequence[TorchTensor], bound: Mapping[str, Any]) -> Shape:
        layout = self.layout
        return (
            layout.rule(shape, operands, bound) if isinstance(layout, layouts.ByArguments) else layout(shape, operands)
        )


def _parts(bound: dict[str, Any], part: int) -> dict[str, Any]:
    """The real or the imaginary part of each argument that holds elements."""
    parts = dict(bound)
    for name in bound.keys() - {"index", "indices", "mask", "repeats"}:
        parts[name] = map_tensors(bound[name], lambda x: views.wrap(views.parts(x)[part]))
    return parts | {"value": 0} if part and "value" in parts else parts


@dataclass
class Call:
    """Arguments that have found their overload."""

    overload: Overload
    bound: dict[str, Any]
    outs: list[TorchTensor]


class AtenOperator:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.overloads: list[Overload] = []
        self.in_place = kind.endswith(_AUGMENTED) or (kind.endswith("_") and not kind.endswith("__"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.resolve([_adopt(x) for x in args], {name: _adopt(x) for name, x in kwargs.items()}))

    def resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any], stand_in: bool = False) -> Call:
        readings = [(args, kwargs, list[Any]())]
        for names in _OUTS:
            if all(is_tensor(kwargs.get(name)) for name in names):
                readings.append((args, {k: v for k, v in kwargs.items() if k not in names}, [kwargs[k] for k in names]))
        for count in (1, 2):
            if len(args) > count and not self.in_place and all(map(is_tensor, args[-count:])):
                readings.append((args[:-count], kwargs, list(args[-count:])))
        for positional, named, outs in readings:
            for overload in self.overloads:
                bound = overload.signature.bind(positional, named)
                if bound is not None and stand_in:
                    bound.update((name, value) for name, value in overload.stand_ins.items() if name in bound)
                if bound is not None and overload.accepts(bound):
                    return Call(overload, bound, outs)
        given = [*map(_describe, args), *(f"{name}={_describe(value)}" for name, value in kwargs.items())]
        raise UnsupportedError(f"{self.kind} is not supported with arguments ({', '.join(given)})")

    def run(self, call: Call) -> Any:
        result = call.overload.run(call.bound)
        if self.in_place and not call.overload.writes:
            target = call.bound[call.overload.signature.names[0]]
            if not is_tensor(target):
                raise UnsupportedError(f"{self.kind} is not supported on a number")
            if call.overload.view:
                target.become(result)
            else:
                _store(target, t.assume_shape(Tensor(result.value), target.shape + result.pair), result)
            return target
        if not call.outs:
            return result
        results = tensors_in(result)
        if len(results) != len(call.outs):
            raise UnsupportedError(f"{self.kind} is not supported with {len(call.outs)} more tensors")
        for out, y in zip(call.outs, results, strict=True):
            if out.shape != y.shape:
                _resize(out, y)
            _store(out, y.content, y)
        return call.outs[0] if len(call.outs) == 1 else tuple(call.outs)

    def effects(self, node: Node | None = None) -> registry.Effects:
        active = [overload for overload in self.overloads if not overload.is_inert(node)]
        writes = {position for overload in active for position in overload.writes}
        writes |= {0} if self.in_place else set()
        writes |= self._out_positions(node) if node else set()
        aliases = writes | {overload.source for overload in self.overloads if overload.view}
        ordered = any(overload.ordered for overload in active)
        keeps_types = self.in_place and not any(overload.view or overload.writes for overload in self.overloads)
        return registry.Effects(tuple(sorted(aliases)), tuple(sorted(writes)), ordered, keeps_types=keeps_types)

    def _out_positions(self, node: Node) -> set[int]:
        """A node's last inputs are its `out` tensors unless some overload takes a tensor there."""
        _, named = split_keywords(node, range(len(node.inputs)))
        if named:
            outs = next((names for names in _OUTS if named.keys() >= set(names)), ())
            return {named[name] for name in outs if isinstance(node.inputs[named[name]].type, TensorType)}
        tensors = [isinstance(value.type, TensorType) for value in node.inputs]
        first = len(tensors) - len(node.outputs)
        if self.in_place or first < 1 or not all(tensors[first:]):
            return set()
        if any(overload.signature.takes_tensors(tensors) for overload in self.overloads):
            return set()
        return set(range(first, len(tensors)))


def _adopt(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return [_adopt(item) for item in x]
    return views.as_torch(x) if isinstance(x, Tensor) and not isinstance(x, Number) else x


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else repr(x)


def _store(target: TorchTensor, content: Tensor, result: TorchTensor) -> None:
    if dtypes.category(result.dtype) > dtypes.category(target.dtype):
        raise OperandError(f"a result of {result.dtype} cannot be stored in a tensor of {target.dtype}")
    target.write(dtypes.convert(views.wrap(content, None, is_complex(result)), target.dtype))


def _resize(out: TorchTensor, result: TorchTensor) -> None:
    if out.rank == result.rank and all(map(t.holds, map(dims.equal, out.shape, result.shape))):
        return
    if out.base.initial.value.node is None:
        raise UnsupportedError("an `out` tensor that is an input must already have the result's shape")
    out.become(views.copy(dtypes.convert(result, out.dtype), result.strides))


_OPERATORS: dict[str, AtenOperator] = {}


def aten(*names: str, **declared: Any) -> Callable[[Definition], Definition]:
    """Add a function as an overload of each name. `declared` are the fields of `Overload`.

    Its parameters are the schema's, in order and by name, though the first may have any name. Overloads are tried in
    the order of their declaration. A name such as `add_` or `__iand__` stores the result in the first argument.
    """

    def declare(function: Definition) -> Definition:
        overload = Overload(function, **declared)
        for name in names:
            kind = name if "::" in name else f"aten::{name}"
            operator = _OPERATORS.setdefault(kind, AtenOperator(kind))
            operator.overloads.append(overload)
        return function

    return declare


def pointwise(*names: str, **declared: Any) -> Callable[[Definition], Definition]:
    return aten(*names, layout=layouts.elementwise, **declared)


def operators() -> Mapping[str, AtenOperator]:
    return _OPERATORS
