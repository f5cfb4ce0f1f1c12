"""The trees in an operator's attributes, read and checked. Everything here works on whole arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuseline.errors import OperandError
from fuseline.ir.types import FLOAT64, INT64, DType
from fuseline.prims.define import Array
from fuseline.structs import frozen

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)  # TreeEnsemble's numbers for the modes, and one more.
MODES = {f"BRANCH_{name}": mode for mode, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])} | {"LEAF": LEAF}


@frozen
class Forest:
    """Nodes are numbered from 0, leaves included. Several branches may lead to one node.

    children: (nodes, 2), where a branch leads if its test is true, and if it is false.
    missing_is_true: whether NaN passes a node's test.
    members: each value in a set, beside the node that tests for that set.
    leaves, targets, weights: each weight, with its node and its target.
    """

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    children: Array
    missing_is_true: Array
    members: tuple[Array, Array]
    leaves: Array
    targets: Array
    weights: Array

    @property
    def least_features(self) -> int:
        return int(self.features[self.modes != LEAF].max(initial=-1)) + 1


def levels_of(children: Array, is_branch: Array) -> Array:
    """Each node's greatest distance from one that nothing leads to. It is -1 on a cycle, and below one."""
    parents = np.bincount(children[is_branch].ravel(), minlength=len(children))
    levels, ready = np.full(len(children), -1), np.flatnonzero(parents == 0)
    for level in itertools.count():
        if not ready.size:
            break
        levels[ready] = level
        reached, counts = np.unique(children[ready[is_branch[ready]]], return_counts=True)
        parents[reached] -= counts
        ready = reached[parents[reached] == 0]
    return levels


def always_weighed(forest: Forest, targets: int) -> Array:
    """Whether each target is seen to have a tree in which every leaf weighs it."""
    is_leaf, found = forest.modes == LEAF, np.zeros(targets, bool)
    # Converters list each tree's nodes between its root and the next.
    trees, branches = np.searchsorted(np.sort(forest.roots), np.arange(len(is_leaf)), "right"), np.flatnonzero(~is_leaf)
    if (trees[forest.children[branches]] == trees[branches, None]).all():
        leaves, weighed = np.divmod(np.unique(forest.leaves * targets + forest.targets), targets)
        pairs, counts = np.unique(trees[leaves] * targets + weighed, return_counts=True)
        found[pairs[counts == np.bincount(trees[is_leaf])[pairs // targets]] % targets] = True
    return found


def column(attrs: Mapping[str, Any], name: str, count: int | None = None, dtype: DType = INT64) -> Array:
    values = np.asarray(attrs.get(f"{name}_as_tensor", attrs.get(name, ()))).astype(dtype).ravel()
    if count is not None and len(values) != count:
        raise OperandError(f"{name} has {len(values)} values, but needs {count}")
    return values


def _refuse(is_wrong: Array, problem: Callable[[int], str]) -> None:
    if is_wrong.any():
        raise OperandError(problem(int(is_wrong.argmax())))


def _missing_is_true(attrs: Mapping[str, Any], count: int) -> Array:
    tracks = column(attrs, "nodes_missing_value_tracks_true")[:count]
    return np.pad(tracks == 1, (0, count - len(tracks)))


def _checked(forest: Forest, targets: int, name: Callable[[int], str]) -> Forest:
    is_branch, features = forest.modes != LEAF, forest.features
    if not forest.roots.size or targets < 1:
        raise OperandError(f"it has {forest.roots.size} trees and {targets} targets")
    _refuse(is_branch & (features < 0), lambda at: f"{name(at)} tests feature {features[at]}, which is out of range")
    _refuse(
        (forest.targets < 0) | (forest.targets >= targets),
        lambda at: f"{name(forest.leaves[at])} weighs target {forest.targets[at]}, but there are {targets}",
    )
    _refuse(levels_of(forest.children, is_branch) < 0, lambda at: f"its nodes form a cycle, which reaches {name(at)}")
    return forest


def read_named_nodes(attrs: Mapping[str, Any], prefix: str, targets: int) -> Forest:
    """The form before opset 5, in which a tree's id and a node's id name a node. `prefix` is that of the weights."""
    count = len(trees := column(attrs, "nodes_treeids"))
    ids, names = column(attrs, "nodes_nodeids", count), attrs.get("nodes_modes", ())
    modes = np.fromiter(map(MODES.get, names, itertools.repeat(-1)), INT64)
    if len(modes) != count or not count:
        raise OperandError(f"it has {count} nodes and {len(modes)} nodes_modes")

    def name(place: int) -> str:
        return f"node {ids[place]} of tree {trees[place]}"

    _refuse(modes < 0, lambda at: f"{name(at)} has mode '{names[at]}', which must be one of {', '.join(MODES)}")
    (tree_ids, roots), node_ids = np.unique(trees, return_index=True), np.unique(ids)

    def key(tree: Array, node: Array) -> Array:
        return np.searchsorted(tree_ids, tree) * len(node_ids) + np.searchsorted(node_ids, node)

    order = np.argsort(keys := key(trees, ids), kind="stable")
    keys = keys[order]
    _refuse(keys[1:] == keys[:-1], lambda at: f"{name(order[at])} is defined twice")

    def find(tree: Array, node: Array, role: str) -> Array:
        found: Array = order[np.minimum(np.searchsorted(keys, key(tree, node)), count - 1)]
        is_absent = (trees[found] != tree) | (ids[found] != node)
        _refuse(is_absent, lambda at: f"node {node[at]} of tree {tree[at]} {role}, but does not exist")
        return found

    children, is_branch = np.zeros((count, 2), INT64), modes != LEAF
    for side, attribute in enumerate(["nodes_truenodeids", "nodes_falsenodeids"]):
        children[is_branch, side] = find(trees[is_branch], column(attrs, attribute, count)[is_branch], "is a child")
    weighed = len(weights := column(attrs, f"{prefix}_weights", dtype=FLOAT64))
    leaves = find(
        column(attrs, f"{prefix}_treeids", weighed), column(attrs, f"{prefix}_nodeids", weighed), "has a weight"
    )
    is_kept = ~is_branch[leaves]  # Old converters gave weights to branches too.
    if targets == 1:  # skl2onnx repeats a leaf's number for each class, and onnxruntime reads only the first.
        is_kept &= np.isin(np.arange(weighed), np.unique(leaves, return_index=True)[1])
    forest = Forest(
        np.sort(roots),
        modes,
        column(attrs, "nodes_featureids", count),
        column(attrs, "nodes_values", count, FLOAT64),
        children,
        _missing_is_true(attrs, count),
        (np.empty(0, INT64), np.empty(0)),
        leaves[is_kept],
        column(attrs, f"{prefix}_ids", weighed)[is_kept],
        weights[is_kept],
    )
    return _checked(forest, targets, name)


def read_numbered_nodes(attrs: Mapping[str, Any], targets: int) -> Forest:
    """TreeEnsemble's form, in which branches and leaves are two lists, and a node is named by its place in one."""
    count = len(modes := column(attrs, "nodes_modes"))
    leaves = len(weights := column(attrs, "leaf_weights", dtype=FLOAT64))

    def name(place: int) -> str:
        return f"node {place}" if place < count else f"leaf {place - count}"

    _refuse((modes < 0) | (modes >= LEAF), lambda at: f"{name(at)} has mode {modes[at]}, which does not exist")
    roots = column(attrs, "tree_roots")
    _refuse((roots < 0) | (roots >= count), lambda at: f"tree {at} starts at node {roots[at]}, which does not exist")
    sides = "true", "false"
    ids = np.stack([column(attrs, f"nodes_{side}nodeids", count) for side in sides], 1)
    is_leaf = np.stack([column(attrs, f"nodes_{side}leafs", count) != 0 for side in sides], 1)
    _refuse(
        ((ids < 0) | (ids >= np.where(is_leaf, leaves, count))).ravel(),
        lambda at: (
            f"{name(at // 2)} leads to {'leaf' if is_leaf.flat[at] else 'node'} {ids.flat[at]}, which does not exist"
        ),
    )
    values, sets = column(attrs, "membership_values", dtype=FLOAT64), np.flatnonzero(modes == MEMBER)
    is_end = np.isnan(values)
    if (listed := is_end[:-1].sum() + bool(values.size)) != len(sets):
        raise OperandError(f"{len(sets)} nodes test for a set, but membership_values has {listed} sets")
    forest = Forest(
        roots,
        np.pad(modes, (0, leaves), constant_values=LEAF),
        np.pad(column(attrs, "nodes_featureids", count), (0, leaves)),
        np.pad(column(attrs, "nodes_splits", count, FLOAT64), (0, leaves)),
        np.pad(ids + count * is_leaf, ((0, leaves), (0, 0))),
        np.pad(_missing_is_true(attrs, count), (0, leaves)),
        (sets[np.cumsum(is_end)[~is_end]], values[~is_end]),
        count + np.arange(leaves),
        column(attrs, "leaf_targetids", leaves),
        weights,
    )
    return _checked(forest, targets, name)
