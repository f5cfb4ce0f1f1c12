"""A custom operator that the host calls, because its results' types or its operands do not suit native code."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline.cpu.launch.callouts import call_c
from fuseline.errors import UnsupportedError
from fuseline.ir.call_sites import CallSite, read_only
from fuseline.ir.custom import Operators
from fuseline.ir.graph import Node
from fuseline.ir.objects import Item, map_leaves
from fuseline.ir.types import NATIVE_DTYPES, TENSOR, TensorType, Type
from fuseline.lower.custom import is_complete, outline, stated_type
from fuseline.lower.evaluator import Env
from fuseline.lower.guards import is_midway_guard
from fuseline.lower.state import State
from fuseline.runtime.tensors import row_major, to_arrays

_MOST_REMEMBERED = 256


class CustomCall:
    """Where the graph states no type, a result keeps the one that it first had for operands of the same types."""

    def __init__(self, operators: Operators, node: Node, state: State) -> None:
        self._operators = operators
        self._site, self._node, self._state = CallSite.of(operators.of(node), node), node, state
        self._first_types = dict([first]) if (first := operators.first_calls.get(node)) else {}
        uses = [use for value in node.outputs for use in value.uses]
        # An exported program takes several results apart by indexing one value.
        self._is_whole = len(node.outputs) == 1 and (
            not isinstance(node.output.type, TensorType) or any(use.node.kind == "aten::__getitem__" for use in uses)
        )
        self._is_untyped = all(value.type == TENSOR for value in node.outputs) and not any(
            is_midway_guard(use.node) for use in uses
        )

    def run(self, args: list[Item], env: Env) -> Sequence[Item]:
        site, types = self._site, [stated_type(value, env) for value in self._node.outputs]
        if site.operator.is_native:
            return self._run_c(args, types)
        key = outline(args) if self._is_untyped else ""
        returned = site.call_python(map_leaves(args, self._lend))
        if self._is_whole:
            return [map_leaves(to_arrays(returned), _own)]
        results = list(map(self._checked, site.as_results(returned, len(types)), self._first_types.get(key, types)))
        if key and key not in self._first_types:
            if len(self._first_types) >= _MOST_REMEMBERED:
                self._first_types = {}
            self._first_types[key] = [TensorType(x.dtype, x.shape) for x in results]
            self._operators.first_calls.setdefault(self._node, (key, self._first_types[key]))
        return results

    def _lend(self, leaf: Item) -> Item:
        if not isinstance(leaf, np.ndarray):
            return leaf
        is_weight = leaf.flags.c_contiguous and (self._state.is_constant(leaf) or not leaf.flags.writeable)
        return read_only(leaf) if is_weight else leaf.copy()

    def _checked(self, result: Item, wanted: Type) -> Item:
        if not isinstance(wanted, TensorType):
            return map_leaves(to_arrays(result), _own)
        return self._site.as_array(result, wanted.dtype, wanted.shape).copy()

    def _run_c(self, args: list[Item], types: Sequence[Type]) -> Sequence[Item]:
        leaves: list[Item] = []
        map_leaves(args, leaves.append)
        inputs = [row_major(leaf) for leaf in leaves if isinstance(leaf, np.ndarray)]
        if not all(map(is_complete, types)):
            raise UnsupportedError(
                f"{self._site.label} is a C function, which gets its outputs ready made, so the graph must state the "
                "dtype and sizes of each. In an ONNX file, add them to value_info"
            )
        if odd := [x.dtype for x in inputs if x.dtype not in NATIVE_DTYPES]:
            raise UnsupportedError(f"{self._site.label} is a C function, which cannot take a tensor of {odd[0]}")
        outputs = [np.empty(type.shape, type.dtype) for type in types]  # type: ignore[attr-defined]
        call_c(self._site, inputs, outputs)
        return outputs


def _own(leaf: Item) -> Item:
    """The operator may give its own buffer, which it uses again."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
