"""Branches and loops, over the `branch` and `loop` of whoever runs them: lowering, or the host interpreter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, INT64, TensorType
from fuseline.ops.onnx import sequences
from fuseline.ops.onnx.define import Ints, on_host_too, onnx, operand, scalar
from fuseline.trace import Tensor, rows
from fuseline.trace.views import Number

Blocks: TypeAlias = Sequence[Callable[..., list[Item]]]
Stacks: TypeAlias = Mapping[int, list[Item]]
Loop: TypeAlias = Callable[..., tuple[Sequence[Item], Stacks]]
Iteration: TypeAlias = tuple[Item, Sequence[Item], Sequence[Item]]

_NO_LIMIT = 2**63 - 1


def _flag(x: Item) -> bool | Number:
    if not isinstance(x, Tensor):
        return bool(x.item())
    x = t.cast(scalar(x), BOOL)
    return Number(x.value) if x.array is None else bool(x.array)


def _counter(iteration: Item) -> Item:
    return iteration if isinstance(iteration, Tensor) else operand(iteration)


@on_host_too("If")
def if_else(condition: Item, *, blocks: Blocks, branch: Callable[..., Sequence[Item]]) -> tuple[Item, ...]:
    try:
        return tuple(branch(_flag(condition), *blocks))
    except t.IrregularControlFlow:
        # A condition that is an input can still be settled, under a guard.
        if not isinstance(condition, Tensor) or dims.hint(known := t.to_dims(t.cast(condition, BOOL))[0]) is None:
            raise
    return tuple(blocks[0 if t.decide(known) else 1]())


@on_host_too("Loop")
def while_loop(
    limit: Item = None, proceed: Item = None, *initial: Item, node: Node, blocks: Blocks, loop: Loop
) -> tuple[Item, ...]:
    def step(iteration: Item, carried: Sequence[Item]) -> Iteration:
        true = operand(np.ones(() if proceed is None else (1,) * len(proceed.shape), BOOL))
        again, *results = blocks[0](_counter(iteration), true, *carried)
        return _flag(again), results[: len(initial)], results[len(initial) :]

    (count,) = [_NO_LIMIT] if limit is None else sequences.integers(limit)
    carried, stacks = loop(count, proceed is None or _flag(proceed), initial, step)
    return *carried, *_stacked(stacks, node.outputs[len(initial) :])


@on_host_too("Scan", since=9)
def scan(
    *operands: Item,
    node: Node,
    blocks: Blocks,
    loop: Loop,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Item, ...]:
    initial, columns = operands[:-num_scan_inputs], []
    inputs = zip(operands[-num_scan_inputs:], _padded(scan_input_axes), _padded(scan_input_directions), strict=False)
    for x, axis, backwards in inputs:
        column = sequences.split(x, axis=axis, keepdims=0)
        columns.append(rows.reverse(column) if backwards else column)
    length, *others = map(rows.length, columns)
    for other in others:
        t.require(dims.equal(length, other), "the scanned inputs differ in length: {} and {}", length, other)

    def step(iteration: Item, carried: Sequence[Item]) -> Iteration:
        results = blocks[0](*carried, *(sequences.at(column, _counter(iteration)) for column in columns))
        return True, results[: len(initial)], results[len(initial) :]

    carried, stacks = loop(length, True, initial, step)
    return *carried, *_stacked(stacks, node.outputs[len(initial) :], scan_output_axes, scan_output_directions)


@onnx("Scan", since=8)
def batched_scan(
    lengths: Tensor | None,
    *operands: Tensor,
    node: Node,
    blocks: Blocks,
    loop: Loop,
    num_scan_inputs: int,
    directions: Ints = (),
) -> tuple[Tensor, ...]:
    if lengths is not None:
        t.require_all(t.equal(t.cast(lengths, INT64), operands[-1].shape[1]), "Scan does not support ragged lengths")

    def step(item: Tensor, carried: list[Tensor]) -> Iteration:
        inputs = [t.gather(x, [item]) for x in operands]
        results = scan(
            *inputs,
            node=node,
            blocks=blocks,
            loop=loop,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        return None, [], results

    return tuple(t.loop(operands[0].shape[0], None, [], step)[1])


def _padded(settings: Ints) -> Iterator[int]:
    return itertools.chain(settings, itertools.repeat(0))


def _stacked(stacks: Stacks, outputs: Sequence[Value], axes: Ints = (), directions: Ints = ()) -> Iterator[Item]:
    """Each of a loop's scan outputs, from what its iterations gave."""
    for place, (value, axis, backwards) in enumerate(zip(outputs, _padded(axes), _padded(directions), strict=False)):
        if place in stacks:
            yield sequences.concat(rows.reverse(stacks[place]) if backwards else stacks[place], axis=axis, new_axis=1)
        elif isinstance(value.type, TensorType) and value.type.dtype is not None:
            shape = [size if isinstance(size, int) else 0 for size in value.type.shape or (0,)]
            shape.insert(axis % len(shape), shape.pop(0))
            yield operand(np.empty(shape, value.type.dtype))
        else:
            raise UnsupportedError(f"there are no iterations, and the body declares no type for '{value.name}'")
