"""A tree ensemble, as tables. Every test is "is this column's key above the threshold?", on unsigned integers.

keys: (rows, columns), uint32 or uint64. Column 0 is all zeros.
nodes: (slots, 2) in the dtype of `keys`: a threshold and a link. The link's low half is a column. Its high half is the
    distance on to the next slot, which is one more where the key is above the threshold. A leaf's link is 0, so it
    leads to itself, and its threshold is free to hold a row of `weights`. With one target it holds the weight's own
    bits. Slot 0 is a leaf that changes no total.
roots: (trees,) int32, each tree's first slot.
weights: (leaves, width). A leaf weighs `width` neighbouring targets, from its entry in `firsts`, which is int32.
branches, ends: int32. The slots that are not leaves, in order, and where each tree's end in that list. `branches` is
    empty if trees share any.

Each row's weights are combined in the order of the trees. For "min" and "max", NaN stands for no weight.
`levels` is the sum of the trees' depths, for a kernel to judge its cost by. No kernel checks the tables.
"""

from __future__ import annotations

import numpy as np

from fuseline.ir.graph import Value
from fuseline.ir.types import INT64, UINT32, UINT64, TensorType
from fuseline.prims.define import Array, common_dtype, expect, primitive

TREES = "fsl::trees"
COMBINERS: dict[str, np.ufunc] = {"add": np.add, "min": np.fmin, "max": np.fmax}
NO_WEIGHT = {"add": 0.0, "min": np.nan, "max": np.nan}


def _trees_type(
    keys: Value, nodes: Value, roots: Value, weights: Value, *_: Value, targets: int, combine: str, levels: int
) -> TensorType:
    expect(common_dtype(keys, nodes) in (UINT32, UINT64), "keys must be uint32 or uint64")
    expect(combine in COMBINERS, f"cannot combine weights by '{combine}'")
    return TensorType(weights.dtype, (keys.shape[0], targets))


@primitive("trees", _trees_type)
def trees(
    keys: Array,
    nodes: Array,
    roots: Array,
    weights: Array,
    firsts: Array,
    branches: Array,
    ends: Array,
    *,
    targets: int,
    combine: str,
    levels: int,
) -> Array:
    (thresholds, links), half, rows = nodes.T, 4 * nodes.itemsize, np.arange(len(keys))[:, None]
    columns, distances = (links & (2**half - 1)).astype(INT64), (links >> half).astype(INT64)
    slots = np.tile(roots.astype(INT64), (len(keys), 1))
    while links[slots].any():
        slots += distances[slots] + (keys[rows, columns[slots]] > thresholds[slots])
    totals = np.full((len(keys), targets), NO_WEIGHT[combine], weights.dtype)
    for leaves in thresholds[slots].T:
        if targets == 1:
            found, places = leaves.astype(f"u{weights.itemsize}").view(weights.dtype)[:, None], np.zeros(1, INT64)
        else:
            found, places = weights[leaves], firsts[leaves, None] + np.arange(weights.shape[1])
        totals[rows, places] = COMBINERS[combine](totals[rows, places], found)
    return totals
