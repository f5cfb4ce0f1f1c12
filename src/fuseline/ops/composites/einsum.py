"""Einstein summation, as a chain of batched matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.trace import Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[str]


def _labels(term: str, unnamed: int) -> list[str]:
    """An axis under the ellipsis is labelled by its distance from the ellipsis's end, so that these broadcast."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise OperandError(f"'{term}' is not a term of an einsum equation: use letters and at most one '...'")
    return [*match[1], *(map(str, range(unnamed, 0, -1)) if match[2] else ()), *match[3]]


def parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise OperandError(f"'{equation}' has {len(terms)} terms, but there are {len(operands)} operands")
    given = []
    for term, x in zip(terms, operands, strict=True):
        given.append(_labels(term, x.rank - len(term.replace("...", ""))))
        if len(given[-1]) != x.rank:
            raise OperandError(f"the term '{term}' does not fit a tensor of rank {x.rank}")
    every = set[str]().union(*given)
    once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
    wanted = _labels(right if arrow else "..." + "".join(once), sum(map(str.isdigit, every)))
    if len(set(wanted)) < len(wanted) or not every >= set(wanted):
        raise OperandError(f"the result of '{equation}' repeats a label, or has one that no operand has")
    return given, wanted


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """NumPy's `einsum`, for operands of one dtype. They are multiplied from left to right."""
    given, wanted = parse(equation, operands)
    factors = list(map(_take_diagonals, operands, given))
    sizes: dict[str, Dim] = {}
    for x, labels in factors:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = t.broadcast_shapes((sizes.get(label, 1),), (size,))
    factors = [_Labelled(t.broadcast_to(x, [sizes[label] for label in labels]), labels) for x, labels in factors]
    result, *rest = factors
    while rest:
        factor = rest.pop(0)
        result = _contract(result, factor, {*wanted, *(label for later in rest for label in later.labels)}, sizes)
    x, labels = _sum_others(result, set(wanted))
    return t.transpose(x, [labels.index(label) for label in wanted])


def _take_diagonals(x: Tensor, labels: list[str]) -> _Labelled:
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        others = [axis for axis in range(x.rank) if axis not in (first, second)]
        size, kept = x.shape[first], [x.shape[axis] for axis in others]
        square = t.assume_shape(t.transpose(x, [*others, first, second]), [*kept, size, size])
        x = t.strided_slice(t.reshape(square, [*kept, size * size]), {len(kept): (0, size + 1, size)})
        labels = [*(labels[axis] for axis in others), repeated]
    return _Labelled(x, labels)


def _sum_others(factor: _Labelled, kept: set[str]) -> _Labelled:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    return _Labelled(t.reduce(factor.tensor, "add", axes), [label for label in factor.labels if label in kept])


def _contract(a: _Labelled, b: _Labelled, kept: set[str], sizes: dict[str, Dim]) -> _Labelled:
    a, b = _sum_others(a, kept | set(b.labels)), _sum_others(b, kept | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def as_matrices(factor: _Labelled, *groups: list[str]) -> Tensor:
        order = [factor.labels.index(label) for group in (batch, *groups) for label in group]
        merged = [dims.product(sizes[label] for label in group) for group in groups]
        return t.reshape(t.transpose(factor.tensor, order), [*(sizes[label] for label in batch), *merged])

    left, right = as_matrices(a, rows, depth), as_matrices(b, depth, columns)
    labels = batch + rows + columns
    return _Labelled(t.reshape(left @ right if depth else left * right, [sizes[label] for label in labels]), labels)
