"""The types of operators' results, which an archive's code leaves unsaid. They inform readers and alias analysis.

Running a graph never depends on them.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.ir.types import (
    BOOLEAN,
    FLOAT,
    INT,
    NONE,
    STRING,
    TENSOR,
    DictType,
    ListType,
    NamedType,
    TensorType,
    Type,
)

_NAMES: dict[Type, str] = {
    INT: "Int IntImplicit len dim numel dtype layout __range_length __derive_index ord",
    FLOAT: "Float FloatImplicit",
    BOOLEAN: "Bool __is__ __isnot__ __not__ __contains__ is_floating_point is_contiguous is_grad_enabled is_cuda equal",
    STRING: "str format",
    NONE: "RaiseException Print warn set_grad_enabled",
    NamedType("Scalar"): "item ScalarImplicit",
    NamedType("Device"): "device",
    ListType(TENSOR): "chunk unsafe_chunk split split_with_sizes tensor_split unbind meshgrid broadcast_tensors",
}
_FIXED = {name: type for type, names in _NAMES.items() for name in names.split()}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_NUMBERS = ("add", "sub", "mul", "neg", "floordiv", "remainder", "min", "max", "abs", "__and__", "__or__")


def result_type(kind: str, operands: Sequence[Type]) -> Type:
    name = kind.partition("::")[2]
    match name, operands:
        case "split", [first, *_] if first == STRING:
            return ListType(STRING)
        case _ if name in _FIXED:
            return _FIXED[name]
        case "size" | "stride", _:
            return ListType(INT) if len(operands) == 1 else INT
        case "__getitem__" | "pop" | "min" | "max", [ListType(element) | DictType(_, element), *_]:
            return element
        case "append" | "_set_item" | "slice" | "add" | "add_" | "list" | "copy", [
            ListType() | DictType() as whole,
            *_,
        ]:
            return whole
    if operands and not any(isinstance(type, TensorType) for type in operands):
        if name in _COMPARISONS:
            return BOOLEAN
        if name in _ON_NUMBERS:
            return FLOAT if FLOAT in operands else operands[0]
        if name in ("div", "sqrt", "pow", "log", "exp", "floor", "ceil"):
            return INT if name in ("floor", "ceil") else FLOAT
    return TENSOR
