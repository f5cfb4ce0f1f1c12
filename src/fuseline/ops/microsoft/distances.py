"""What skl2onnx writes for nearest neighbours and Gaussian processes, with its option `optim="cdist"`."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ops.microsoft.define import microsoft
from fuseline.trace import Tensor


@microsoft("CDist", metric=["euclidean", "sqeuclidean"])
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise OperandError(f"it takes two matrices, not ranks {a.rank} and {b.rank}")
    differences = a[:, None] - t.assume_shape(b, [b.shape[0], a.shape[1]])
    squares = t.reduce(differences * differences, "add", [2])
    return t.sqrt(squares) if metric == "euclidean" else squares
