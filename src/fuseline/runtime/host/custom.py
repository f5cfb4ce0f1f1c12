"""A custom operator that the host calls, because its results' types or its operands do not suit native code."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline.cpu.launch.callouts import call_c
from fuseline.errors import UnsupportedError
from fuseline.ir.call_sites import CallSite, read_only
from fuseline.ir.custom import Operators
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import Item, map_leaves
from fuseline.ir.types import NATIVE_DTYPES, TENSOR, ListType, OptionalType, TensorType, TupleType, Type
from fuseline.lower.custom import is_complete, outline, stated_order, stated_type
from fuseline.lower.evaluator import Env
from fuseline.lower.guards import ANYTHING, is_midway_guard
from fuseline.lower.state import State
from fuseline.runtime.tensors import row_major, to_arrays

_MOST_REMEMBERED = 256
# PyTorch's files do not say how many results an unknown operator has. They have one `Tensor`, which these take apart.
_TAKE_SEQUENCES = ("aten::__getitem__", "prim::ListUnpack", "prim::TupleUnpack", "aten::cat", "aten::stack")


class CustomCall:
    """Where the graph states no type, a result keeps the one that it first had for operands of the same types."""

    def __init__(self, operators: Operators, node: Node, state: State, is_functional: bool) -> None:
        self._operators, self._is_functional = operators, is_functional
        self._site, self._node, self._state = CallSite.of(operators.of(node), node), node, state
        self._first_types = dict([first]) if (first := operators.first_calls.get(node)) else {}
        uses = [use for value in node.outputs for use in value.uses]
        self._is_taken_apart = any(use.node.kind in _TAKE_SEQUENCES for use in uses)
        self._is_untyped = all(value.type == TENSOR for value in node.outputs) and not any(
            is_midway_guard(use.node) for use in uses
        )

    def run(self, args: list[Item], env: Env) -> Sequence[Item]:
        site, types = self._site, [stated_type(value, env) for value in self._node.outputs]
        results = self._run_c(args, types) if site.operator.is_native else self._run_python(args, types)
        if self._is_functional:
            return results
        return [_laid_out(x, value, env) for x, value in zip(results, self._node.outputs, strict=True)]

    def _run_python(self, args: list[Item], types: Sequence[Type]) -> Sequence[Item]:
        key = outline(args) if self._is_untyped else ""
        returned = self._site.call_python(map_leaves(args, self._lend))
        if len(types) == 1 and self._is_one_result(returned):
            return [map_leaves(to_arrays(returned), _own)]
        given = self._site.as_results(returned, len(types))
        results = list(map(self._checked, given, self._first_types.get(key, types)))
        if key and key not in self._first_types and all(isinstance(x, np.ndarray) for x in results):
            if len(self._first_types) >= _MOST_REMEMBERED:
                self._first_types = {}
            self._first_types[key] = [TensorType(x.dtype, x.shape) for x in results]
            self._operators.first_calls.setdefault(self._node, (key, self._first_types[key]))
        return results

    def _is_one_result(self, returned: Item) -> bool:
        """Whether it is the value of the node's only output, which is no tensor, and not a tuple with that value."""
        stated = self._node.output.type
        if isinstance(stated, TensorType) and not self._is_taken_apart:
            return self._is_untyped and isinstance(returned, list) and len(returned) != 1
        return not _has_extra_level(returned, ListType(TENSOR) if isinstance(stated, TensorType) else stated)

    def _lend(self, leaf: Item) -> Item:
        if not isinstance(leaf, np.ndarray):
            return leaf
        is_weight = leaf.flags.c_contiguous and (self._state.is_constant(leaf) or not leaf.flags.writeable)
        return read_only(leaf) if is_weight else leaf.copy()

    def _checked(self, result: Item, wanted: Type) -> Item:
        may_be_anything = self._is_untyped and wanted == TENSOR and not self._is_functional  # As PyTorch's files say.
        if not isinstance(wanted, TensorType) or (may_be_anything and type(result) in (bool, int, float, list, tuple)):
            return map_leaves(to_arrays(result), _own)
        return self._site.as_array(result, wanted.dtype, wanted.shape).copy()

    def _run_c(self, args: list[Item], types: Sequence[Type]) -> Sequence[Item]:
        leaves: list[Item] = []
        map_leaves(args, leaves.append)
        inputs = [row_major(leaf) for leaf in leaves if isinstance(leaf, np.ndarray)]
        if not all(map(is_complete, types)):
            raise UnsupportedError(
                f"{self._site.label} is a C function, which gets its outputs ready made, so the graph must state the "
                "dtype and sizes of each. Set each result's `type` in a pass, or add them to an ONNX file's value_info"
            )
        if odd := [x.dtype for x in inputs if x.dtype not in NATIVE_DTYPES]:
            raise UnsupportedError(f"{self._site.label} is a C function, which cannot take a tensor of {odd[0]}")
        outputs = [np.empty(type.shape, type.dtype) for type in types]  # type: ignore[attr-defined]
        call_c(self._site, inputs, outputs)
        return outputs


def _has_extra_level(item: Item, stated: Type) -> bool:
    """Whether it is a sequence of one that the type does not account for, as `[3]` is for an `int`."""
    if not isinstance(item, (list, tuple)) or len(item) != 1 or stated == ANYTHING:
        return False
    if isinstance(stated, OptionalType):
        return _has_extra_level(item, stated.element)
    members: Sequence[Type] = (stated.element,) if isinstance(stated, ListType) else getattr(stated, "elements", ())
    if len(members) != 1:
        return True
    is_nested = isinstance(item[0], (list, tuple))
    return _has_extra_level(item[0], members[0]) if isinstance(members[0], (ListType, TupleType)) else is_nested


def _laid_out(x: Item, stated: Value, env: Env) -> Item:
    order = stated_order(stated, {**env, stated: x}) if isinstance(x, np.ndarray) else None
    if order is None or len(order) != x.ndim or order == sorted(order):
        return x
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def _own(leaf: Item) -> Item:
    """The operator may give its own buffer, which it uses again."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
