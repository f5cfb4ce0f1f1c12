"""Every kind of test in a forest, restated as one: is a key above a threshold?

A key is an unsigned integer that sorts as its float does. NaN gets the least key or the greatest, which no number has,
so a feature whose missing values go different ways at different nodes has two columns of keys.
"""

from __future__ import annotations

import numpy as np

from fuseline import trace as t
from fuseline.ir.types import INT64, DType
from fuseline.ops.ml.forest import EQ, GT, GTE, LEAF, LT, MEMBER, NEQ, Forest
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.trace import Tensor


@frozen
class Splits:
    """A forest's nodes, and then those that search its sets.

    tests: twice the feature, plus 1 if NaN counts as above the threshold.
    children: (nodes, 2), where a key leads that is not above the threshold, and one that is.
    """

    is_branch: Array
    tests: Array
    thresholds: Array
    children: Array


def _ordered(values: Array) -> Array:
    """The keys of numbers. A negative one counts down from the middle, so both zeros have one key."""
    bits = values.view(f"u{values.itemsize}")
    middle = bits.dtype.type(2 ** (8 * values.itemsize - 1))
    return np.where(bits >= middle, -bits, bits + middle)


def keys_of(x: Tensor, tests: Array) -> Tensor:
    """A column of zeros, and then a column of keys for each of `tests`."""
    dtype, tests = np.dtype(f"u{x.dtype.itemsize}"), np.append(0, tests)
    values, greatest = t.gather(x, [t.constant(tests // 2)], 1), np.iinfo(dtype).max
    bits, middle = t.bitcast(values, dtype), t.constant(greatest // 2 + 1, dtype)
    keys = t.where(bits >= middle, 0 - bits, bits + middle)
    keys = t.where(t.is_nan(values), t.constant((tests % 2).astype(dtype) * greatest), keys)
    return t.where(t.constant(np.arange(len(tests)) == 0), 0, keys)


def splits_of(forest: Forest, dtype: DType) -> Splits:
    """`dtype` is that of the features."""
    modes, (owners, members) = forest.modes, forest.members
    with np.errstate(over="ignore"):
        values, members = forest.thresholds.astype(dtype), members.astype(dtype)
    thresholds = _ordered(values)
    greatest = np.iinfo(thresholds.dtype).max
    # Say "above" for passing the test of >, >= or a set, and for failing any other. NaN always passes a test of !=.
    passes_above = np.isin(modes, (GT, GTE, EQ, MEMBER))
    missing_is_above = (forest.missing_is_true | (modes == NEQ)) == passes_above
    children = np.where(passes_above[:, None], forest.children[:, ::-1], forest.children)
    thresholds[(modes == LT) | (modes == GTE)] -= 1
    thresholds[np.isnan(values)] = 0  # No number passes a comparison with NaN.
    thresholds[np.isnan(values) & passes_above] = greatest - 1
    splits = Splits(modes != LEAF, 2 * forest.features + missing_is_above, thresholds, children)
    is_set = np.isin(modes, (EQ, NEQ, MEMBER))
    if not is_set.any():
        return splits
    single = np.flatnonzero(is_set & (modes != MEMBER) & ~np.isnan(values))
    with_missing = np.flatnonzero(is_set & missing_is_above)
    empty = np.setdiff1d(np.flatnonzero(is_set), np.concatenate([owners, single]))
    owners = np.concatenate([owners, single, with_missing, empty])
    others = np.repeat(np.array([greatest, 1], thresholds.dtype), [len(with_missing), len(empty)])  # No number's is 1.
    keys = np.concatenate([_ordered(members), _ordered(values[single]), others])
    return _search_sets(splits, _join_chains(splits, is_set, forest.roots)[owners], keys)


def _join_chains(splits: Splits, is_set: Array, roots: Array) -> Array:
    """Converters write a set as a chain of tests for one value each. This makes each chain's first node stand for all.

    Gives the first node of the chain that each node is in.
    """
    (outside, inside), tests = splits.children.T, splits.tests
    parents = np.bincount(np.append(splits.children[splits.is_branch], roots), minlength=len(tests))
    goes_on = (
        is_set & is_set[outside] & (parents[outside] == 1) & (tests[outside] == tests) & (inside[outside] == inside)
    )
    firsts = np.arange(len(tests))
    firsts[outside[goes_on]] = np.flatnonzero(goes_on)
    while not np.array_equal(firsts, further := firsts[firsts]):
        firsts = further
    splits.is_branch[outside[goes_on]] = False
    outside[firsts[is_set & ~goes_on]] = outside[is_set & ~goes_on]
    return firsts


def _search_sets(splits: Splits, owners: Array, keys: Array) -> Splits:
    """Each set becomes a binary search of thresholds just below and at its keys. A member is above an odd number."""
    order = np.lexsort((keys, owners))
    owners, keys = owners[order], keys[order]
    is_new = np.append(True, (owners[1:] != owners[:-1]) | (keys[1:] != keys[:-1]))
    owners, bounds = np.repeat(owners[is_new], 2), np.stack([keys[is_new] - 1, keys[is_new]], 1).ravel()
    sets, low = np.unique(owners, return_index=True)
    high, count, children = np.append(low[1:], len(owners)), len(splits.tests), np.zeros((len(owners), 2), INT64)
    tops = (low + high) // 2
    while low.size:
        middle = (low + high) // 2
        low, high = np.stack([low, middle + 1], 1), np.stack([middle, high], 1)
        children[middle] = np.where(
            low < high, count + (low + high) // 2, splits.children[owners[middle, None], low % 2]
        )
        low, high = low[low < high], high[low < high]
    searching = np.ones(len(owners), bool)
    searching[tops] = False  # The set's own node takes the first step.
    splits.thresholds[sets], splits.children[sets] = bounds[tops], children[tops]
    return Splits(
        np.append(splits.is_branch, searching),
        np.append(splits.tests, splits.tests[owners]),
        np.append(splits.thresholds, bounds),
        np.concatenate([splits.children, children]),
    )
