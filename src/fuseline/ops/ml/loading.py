"""What is done to these operators when a model is loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuseline.errors import FormatError, OperandError
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, INT32, TensorType
from fuseline.ops.ml.define import BUILDERS
from fuseline.ops.ml.numbering import number_strings
from fuseline.ops.ml.trees import Ensemble
from fuseline.ops.strings.define import ML, built, function_of, runs_on_host

_KEEP_SHAPES = {
    "onnx::Identity",
    "onnx::Cast",
    *(ML + name for name in ("Scaler", "Imputer", "Normalizer", "Binarizer")),
}
_LONG = 1024


def prepare(nodes: Iterable[Node]) -> None:
    """Number the nodes' strings, and refuse any whose attributes are malformed."""
    for node in nodes:
        try:
            number_strings(node)
            if node.kind.startswith(f"{ML}TreeEnsemble"):
                node.attrs.update({name: _compact(value) for name, value in node.attrs.items()})
            if runs_on_host(node, has_strings=False):
                function_of(node)
            elif node.kind in BUILDERS:
                _check_width(node, built(BUILDERS[node.kind], node))
        except (
            OperandError,
            TypeError,
            ValueError,
        ) as error:  # The last two are for attributes of the wrong name or type.
            raise FormatError(f"{node.origin or node.kind} is malformed: {error}") from None


def _compact(value: Any) -> Any:
    """A long list of numbers as an array, which takes an eighth of the memory and is saved without being spelt out."""
    if type(value) is not tuple or len(value) < _LONG or type(value[0]) not in (int, float):
        return value
    array = np.array(value)
    with np.errstate(over="ignore"):
        narrow = array.astype(FLOAT32 if array.dtype.kind == "f" else INT32)
    return narrow if np.array_equal(array, narrow, equal_nan=True) else array


def _check_width(node: Node, function: Callable[..., Any]) -> None:
    """Where the model does not declare how many features its trees get, the first call checks that."""
    if not isinstance(function, Ensemble) or not node.inputs:
        return
    x = node.inputs[0]
    while x.node and x.node.kind in _KEEP_SHAPES and x.node.inputs:
        x = x.node.inputs[0]
    width = x.type.shape[-1] if isinstance(x.type, TensorType) and x.type.shape else None
    if isinstance(width, int) and width < function.forest.least_features:
        raise OperandError(
            f"it tests feature {function.forest.least_features - 1}, but '{x.name}' has {width} features"
        )
