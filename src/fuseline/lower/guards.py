"""`prim::Guard`, on the host and under a trace. Besides its result's type, it may test these attributes.

- `form`: the structure of a value that is no tensor, with a type for each tensor and number in it.
- `assumes`: conditions on the symbols in its own type and in those of earlier guards.
- `midway`: the type was seen in one run, and not inferred. The host tests it, so that the call can start again.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fuseline import trace as t
from fuseline.errors import InputError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Expr, Symbol
from fuseline.ir.effects import GUARD
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import Item, members
from fuseline.ir.types import BOOL, BOOLEAN, FLOAT, INT, NamedType, TensorType, Type
from fuseline.lower.stated_sizes import actual_size
from fuseline.trace.views import Number, strides_of

FORM, ASSUMES, MIDWAY = "form", "assumes", "midway"
ANYTHING = NamedType("Any")


class MidwayGuardFailed(InputError):
    """Nothing with an effect has run yet."""


def is_midway_guard(node: Node) -> bool:
    return node.kind == GUARD and bool(node.attrs.get(MIDWAY))


def run_guard(node: Node, x: Item, env: Mapping[Value, Item], sees_strides: bool) -> Item:
    if isinstance(x, t.Tensor) and is_midway_guard(node):
        raise UnsupportedError("a guard in the middle of a graph runs on the host")
    if (condition := passes(node, x, env, sees_strides)) == 1:
        return x
    wanted = node.attrs.get(FORM, node.output.type)
    message = f"{node.inputs[0]} fails its guard: it must be {wanted if isinstance(wanted, Type) else repr(wanted)}"
    message += "".join(f", with {assumed}" for assumed in node.attrs.get(ASSUMES, ()))
    actual, details = _describe(x, wanted, sees_strides)
    if not isinstance(x, t.Tensor) or not details:
        raise (MidwayGuardFailed if is_midway_guard(node) else InputError)(
            f"{message}, but is {actual.format(*details)}"
        )
    t.require(condition, message.replace("{", "{{").replace("}", "}}") + f", but is {actual}", *details)
    return x


def passes(node: Node, x: Item, env: Mapping[Value, Item], sees_strides: bool) -> Dim:
    """The condition under which `x` passes the guard `node`. In a functional graph, no guard `sees_strides`."""
    wanted, sees_strides = node.output.type, sees_strides and not is_midway_guard(node)
    if FORM in node.attrs:
        condition = _has_form(x, node.attrs[FORM], env, sees_strides)
    elif isinstance(wanted, TensorType) and (x is None or _is_tensor(x)):
        condition = _has_type(x, wanted, env, sees_strides)
    else:
        condition = 1
    for assumed in node.attrs.get(ASSUMES, ()) if condition != 0 else ():
        actual = actual_size(assumed, {**env, node.output: x})
        condition *= 0 if actual is None else _settled(actual)
    return condition


def _settled(condition: Dim) -> Dim:
    """Under a trace, each part that holds becomes a guard of its own. Their product would be hard to simplify."""
    return 1 if t.holds(condition) else condition


def _is_tensor(x: Item) -> bool:
    return isinstance(x, (np.ndarray, t.Tensor)) and not isinstance(x, Number)


def _has_type(x: Item, wanted: TensorType, env: Mapping[Value, Item], sees_strides: bool) -> Dim:
    if x is None:
        return int(wanted.undefined is not False and wanted.dtype is None and wanted.shape is None)
    if wanted.undefined or wanted.requires_grad or wanted.device not in (None, "cpu"):
        return 0
    if (wanted.dtype is not None and wanted.dtype != x.dtype) or (
        wanted.shape is not None and len(wanted.shape) != len(x.shape)
    ):
        return 0
    pairs = [*zip(wanted.shape or (), x.shape, strict=False)]
    bounds = ((size, stated.interval[1]) for stated, size in pairs if isinstance(stated, Symbol))
    limits = [dims.at_most(size, int(bound)) for size, bound in bounds if bound < LARGEST_SIZE]
    if wanted.strides and sees_strides and 0 not in x.shape:
        strides = zip(wanted.strides, strides_of(x), x.shape, strict=False)
        pairs += [(stated, stride) for stated, stride, size in strides if size != 1]
    known = ((actual_size(stated, env), actual) for stated, actual in pairs)
    equal = (dims.equal(expected, actual) for expected, actual in known if expected is not None)
    return dims.product(map(_settled, (*equal, *limits)))


def _has_form(x: Item, form: Item, env: Mapping[Value, Item], sees_strides: bool) -> Dim:
    if isinstance(form, TensorType):
        return _has_type(x, form, env, sees_strides) if _is_tensor(x) else 0
    if isinstance(form, Type):
        return int(form in (ANYTHING, number_type(x)))
    if not isinstance(form, (list, tuple, dict)):
        return int(type(x) is type(form) and x == form)
    if isinstance(form, dict):
        is_alike = isinstance(x, dict) and list(x) == list(form)
    else:
        is_alike = isinstance(x, list if isinstance(form, list) else tuple) and len(x) == len(form)
    pairs = zip(members(x), members(form), strict=True)
    return dims.product(_has_form(item, wanted, env, sees_strides) for item, wanted in pairs) if is_alike else 0


def number_type(x: Item) -> Type | None:
    if isinstance(x, Number):
        return BOOLEAN if x.dtype == BOOL else FLOAT
    return INT if isinstance(x, Expr) else {bool: BOOLEAN, int: INT, float: FLOAT}.get(type(x))


def _describe(x: Item, wanted: Item, sees_strides: bool) -> tuple[str, list[dims.Shape]]:
    """Text with braces, and what fills them."""
    if not _is_tensor(x):
        return "None" if x is None else f"another {type(x).__name__}", []
    text, details = f"{x.dtype} of shape {{}}", [tuple(x.shape)]
    if getattr(wanted, "strides", None) and sees_strides:
        text += " with strides {}"
        details.append(tuple(strides_of(x)))
    if getattr(wanted, "requires_grad", None):
        text += ", and never requires a gradient"
    return text + ", on the CPU" * (getattr(wanted, "device", None) not in (None, "cpu")), details
