"""A custom operator as a call from native code. That needs its results' types, and without those the host calls it."""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.call_sites import CallSite, read_only
from fuseline.ir.custom import Operators
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import Item, ScriptObject, like, map_leaves
from fuseline.ir.types import NATIVE_DTYPES, TENSOR, TensorType, Type
from fuseline.lower.control import is_tensor
from fuseline.lower.guards import is_midway_guard
from fuseline.lower.stated_sizes import actual_size
from fuseline.prims.control import CALL
from fuseline.trace import numbers, strides, views

Recipe = Callable[[Sequence[Item]], Item]  # Makes an operand from the arrays that native code passes.


def stated_type(result: Value, env: Mapping[Value, Item]) -> Type:
    """The type that a custom operator's result must have in this call. One that a guard is about to test may differ."""
    stated = TENSOR if any(is_midway_guard(use.node) for use in result.uses) else result.type
    if not isinstance(stated, TensorType) or stated.shape is None:
        return stated
    return TensorType(stated.dtype, tuple(actual_size(size, env) for size in stated.shape))


def is_complete(type: Type) -> bool:
    if not isinstance(type, TensorType) or type.dtype is None or type.shape is None:
        return False
    return type.dtype in NATIVE_DTYPES and None not in type.shape


def outline(args: Sequence[Item], size: Callable[[Dim], int | None] = dims.hint) -> str:
    """Operands with a dtype and a shape for each tensor, as they are in this call."""

    def summary(leaf: Item) -> Item:
        if isinstance(leaf, np.ndarray) or is_tensor(leaf):
            return leaf.dtype.num, *(size(n) if isinstance(n, Expr) else n for n in leaf.shape)
        return size(leaf) if isinstance(leaf, Expr) else leaf

    return str(map_leaves(args, summary))


def lower_call(
    operators: Operators, node: Node, args: Sequence[Item], env: Mapping[Value, Item], is_functional: bool
) -> list[t.Tensor]:
    operator, (first_operands, types) = operators.of(node), operators.first_calls.get(node, ("", ()))
    if first_operands and first_operands == outline(args):
        outline(args, t.specialize)  # Those types hold only for operands of these sizes.
    else:
        types = [stated_type(value, env) for value in node.outputs]
    if not all(map(is_complete, types)):
        raise UnsupportedError(f"the types of the results of {operator.name} are not known before it runs")
    passed: list[t.Tensor] = []
    if operator.is_native:
        views.map_tensors(args, passed.append)
    recipes = [] if operator.is_native else [_recipe(item, passed) for item in args]
    if not all(x.dtype in NATIVE_DTYPES for x in passed):
        raise UnsupportedError(f"native code cannot pass complex tensors to {operator.name}")
    call = t.current().insert(CALL, [x.value for x in passed], types, {})
    call.attrs["name"], call.attrs["site"] = (
        operator.name,
        replace(
            CallSite.of(operator, node),
            operands=lambda arrays: [recipe(arrays) for recipe in recipes],
            inputs=[(x.dtype, x.rank) for x in passed],
            outputs=[(value.dtype, len(value.shape)) for value in call.outputs],
        ),
    )
    results = list(map(t.Tensor, call.outputs))
    if is_functional:
        return results
    orders = [stated_order(value, {**env, value: x}) for value, x in zip(node.outputs, results, strict=True)]
    return [
        views.wrap(x, strides.dense(x.shape, order) if order and len(order) == x.rank else None)
        for x, order in zip(results, orders, strict=True)
    ]


def stated_order(result: Value, env: Mapping[Value, Item]) -> list[int] | None:
    """A result's axes from the slowest to the fastest, which decides which later reshapes are views."""
    stated = [actual_size(stride, env) for stride in getattr(result.type, "strides", None) or ()]
    layout = tuple(stride for stride in stated if stride is not None and stride != 0)
    return strides.memory_order(layout) if layout and len(layout) == len(stated) else None


def _recipe(item: Item, passed: list[t.Tensor]) -> Recipe:
    """A weight goes to a Python operator as it is. All that is known only at run time joins `passed`."""
    if isinstance(item, (list, tuple)):
        empty, parts = like(item, [None] * len(item)), [_recipe(member, passed) for member in item]
        return lambda arrays: like(empty, [part(arrays) for part in parts])
    if isinstance(item, (dict, ScriptObject)):
        raise UnsupportedError(f"native code cannot pass a {type(item).__name__} to a custom operator")
    place = len(passed)
    if is_tensor(item) and (not item.is_constant or item.dtype not in NATIVE_DTYPES):
        passed.append(item)
        return python.itemgetter(place)
    if isinstance(item, (Expr, views.Number)):
        passed.append(numbers.to_tensor(item, numbers.dtype_of(item)))
        return lambda arrays: arrays[place].item()
    constant = read_only(np.asarray(item.array, order="C")) if is_tensor(item) else item
    return lambda arrays: constant
