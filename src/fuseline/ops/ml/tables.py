"""A forest as the tables of `fsl::trees`, which `prims/trees.py` describes."""

from __future__ import annotations

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.types import INT32, INT64, UINT32, UINT64, DType
from fuseline.ops.ml.forest import Forest, levels_of
from fuseline.ops.ml.splits import Splits, keys_of, splits_of
from fuseline.prims.define import Array
from fuseline.prims.trees import COMBINERS, NO_WEIGHT
from fuseline.trace import Tensor


def totals_of(x: Tensor, forest: Forest, targets: int, combine: str) -> Tensor:
    """For each row of `x`, the weights of the leaves that it reaches, combined for each target."""
    if t.current().for_export:
        raise UnsupportedError("trees cannot be exported again. Use the ONNX file that they came from")
    least = forest.least_features
    t.require(dims.at_most(least, x.shape[1]), "it tests feature {}, but was given {} features", least - 1, x.shape[1])
    splits = splits_of(forest, x.dtype)
    levels = levels_of(splits.children, splits.is_branch)
    trees = _trees_of(splits, forest.roots, levels)
    held, pairs, roots = _lay_out(splits, forest.roots, trees, levels)
    branches = 1 + np.flatnonzero(splits.is_branch[held[1:]])
    tests, columns = np.unique(splits.tests[held[branches]], return_inverse=True)
    distances = pairs[held[branches]] - branches
    is_narrow = x.dtype.itemsize == 4 and max(len(tests), distances.max(initial=0)) < 2**16
    dtype = UINT32 if is_narrow else UINT64
    rows, weights, firsts = _leaf_weights(forest, len(trees), targets, combine, x.dtype)
    payloads = weights[:, 0].view(f"u{weights.itemsize}") if targets == 1 else np.arange(len(weights))
    nodes = np.zeros((len(held), 2), dtype)
    nodes[:, 0] = payloads[np.append(0, rows[held[1:]])]
    nodes[branches, 0] = splits.thresholds[held[branches]]
    nodes[branches, 1] = distances << 4 * dtype.itemsize | columns + 1
    is_shared = (trees[held[branches]] != np.searchsorted(roots, branches, "right") - 1).any()
    ends = np.searchsorted(branches, np.append(roots[1:], len(held)))
    depths, is_used = np.zeros(len(roots), INT64), splits.is_branch & (trees >= 0)
    np.maximum.at(depths, trees[is_used], levels[is_used] + 1)
    keys = keys_of(x, tests) if tests.size else t.full([x.shape[0], 1], 0, dtype)
    if targets == 1:
        weights, firsts = weights[:1], firsts[:1]
    indices = (t.constant(each, INT32) for each in (firsts, branches[:0] if is_shared else branches, ends))
    tables = t.constant(nodes), t.constant(roots, INT32), t.constant(weights), *indices
    return t.emit("trees", t.cast(keys, dtype), *tables, targets=targets, combine=combine, levels=int(depths.sum()))


def _trees_of(splits: Splits, roots: Array, levels: Array) -> Array:
    """The last tree that reaches each node, or -1."""
    trees, branches = np.full(len(levels), -1), np.flatnonzero(splits.is_branch)
    np.maximum.at(trees, roots, np.arange(len(roots)))
    branches = branches[np.argsort(levels[branches], kind="stable")]
    for level in np.split(branches, np.flatnonzero(np.diff(levels[branches])) + 1):
        np.maximum.at(trees, splits.children[level].ravel(), np.repeat(trees[level], 2))
    return trees


def _lay_out(splits: Splits, roots: Array, trees: Array, levels: Array) -> tuple[Array, Array, Array]:
    """The node in each slot, the first of the two slots for each branch's children, and the slot of each root.

    A node with several parents has a slot under each. Trees go in order, and each a level at a time, so that every
    link leads forwards and the levels that all rows visit share a few cache lines.
    """
    branches = np.flatnonzero(splits.is_branch & (trees >= 0))
    order = np.lexsort(
        (np.append(np.full(len(roots), -1), levels[branches]), np.append(range(len(roots)), trees[branches]))
    )
    sizes, starts = np.where(order < len(roots), 1, 2), np.empty(len(order), INT64)
    starts[order] = 1 + np.cumsum(sizes) - sizes
    held, pairs = np.zeros(1 + sizes.sum(), INT64), np.zeros(len(trees), INT64)
    held[starts[: len(roots)]], pairs[branches] = roots, starts[len(roots) :]
    held[pairs[branches, None] + np.arange(2)] = splits.children[branches]
    return held, pairs, starts[: len(roots)]


def _leaf_weights(forest: Forest, nodes: int, targets: int, combine: str, dtype: DType) -> tuple[Array, Array, Array]:
    """Each node's row of the weights, the weights, and each row's first target. Row 0 weighs nothing."""
    is_kept = forest.weights != NO_WEIGHT[combine]  # Without its zeros, a leaf of one class is one weight wide.
    leaves, places = np.unique(forest.leaves[is_kept], return_inverse=True)
    rows, places, weighed = np.zeros(nodes, INT64), places + 1, forest.targets[is_kept]
    rows[leaves] = 1 + np.arange(len(leaves))
    firsts = np.full(1 + len(leaves), targets)
    np.minimum.at(firsts, places, weighed)
    width = int((weighed - firsts[places]).max(initial=0)) + 1
    firsts = np.minimum(firsts, targets - width)
    weights = np.full((len(firsts), width), NO_WEIGHT[combine], dtype)
    with np.errstate(all="ignore"):
        COMBINERS[combine].at(weights, (places, weighed - firsts[places]), forest.weights[is_kept].astype(dtype))
    return rows, weights, firsts
