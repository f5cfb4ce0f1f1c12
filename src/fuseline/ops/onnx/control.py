"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, INT64
from fuseline.ops.onnx.define import Ints, onnx, scalar
from fuseline.ops.onnx.sequences import Appended, Stacked
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor

Blocks: TypeAlias = Sequence[Callable[..., list[Any]]]
Step: TypeAlias = tuple[Tensor | None, Sequence[Tensor], Sequence[Tensor]]

_MOST_UNROLLED = 64  # A longer loop costs less on the host than it does to compile.


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise t.IrregularControlFlow("a sequence or optional passes through a branch or loop")
    return list(values)


def _settled(condition: Tensor) -> bool:
    """A condition's value in this call, under a guard."""
    return t.decide(t.to_dims(t.cast(scalar(condition), BOOL))[0])


@onnx("If")
def branch(condition: Tensor, *, blocks: Blocks) -> tuple[Any, ...]:
    if_true, if_false = blocks
    known = t.known_dims(condition)
    if known is None or dims.hint(known[0]) is None:
        try:
            return tuple(t.cond(condition, lambda: _tensors(if_true()), lambda: _tensors(if_false())))
        except t.IrregularControlFlow:
            if dims.hint(t.to_dims(condition)[0]) is None:
                raise
    return tuple(if_true() if _settled(condition) else if_false())


@onnx("Loop")
def loop(limit: Tensor | None = None, proceed: Tensor | None = None, *initial: Any, blocks: Blocks) -> tuple[Any, ...]:
    try:
        return _native_loop(limit, proceed, initial, blocks[0])
    except t.IrregularControlFlow as irregular:
        try:
            return _unroll(limit, t.constant(True) if proceed is None else proceed, initial, blocks[0])
        except UnsupportedError as error:
            raise t.IrregularControlFlow(f"{irregular}, and the loop cannot be unrolled: {error}") from None


def _native_loop(
    limit: Tensor | None, proceed: Tensor | None, initial: Sequence[Any], body: Callable[..., list[Any]]
) -> tuple[Any, ...]:
    """A sequence that each iteration only appends to, which is how exporters write a list, becomes a stacked result."""
    growing = {place: Appended(object()) for place, x in enumerate(initial) if isinstance(x, (list, Stacked))}
    tensors = _tensors([x for place, x in enumerate(initial) if place not in growing])

    def with_sequences(carried: Sequence[Tensor], sequences: Mapping[int, Any]) -> list[Any]:
        others = iter(carried)
        return [sequences[place] if place in sequences else next(others) for place in range(len(initial))]

    def step(iteration: Tensor, carried: list[Tensor]) -> Step:
        true = t.full(() if proceed is None else proceed.shape, True, BOOL)
        again, *results = body(iteration, true, *with_sequences(carried, growing))
        updated = _tensors([x for place, x in enumerate(results[: len(initial)]) if place not in growing])
        varying = {size for x, old in zip(carried, tensors, strict=True) for size in set(x.shape) - set(old.shape)}
        varying.update(symbol for node in iteration.value.block.walk() for symbol in node.attrs.get("symbols", ()))
        added = [_appended_rows(results[place], start, initial[place], varying) for place, start in growing.items()]
        return again, updated, added + _tensors(results[len(initial) :])

    carried, stacks = t.loop(limit, proceed, tensors, step)
    grown = {}
    for place, stack in zip(growing, stacks, strict=False):
        rows, before = t.reshape(stack, [stack.shape[0] * stack.shape[1], *stack.shape[2:]]), initial[place]
        earlier = [before.rows] if isinstance(before, Stacked) else [item[None] for item in before]
        grown[place] = Stacked(t.concat([*earlier, rows], 0))
    return *with_sequences(carried, grown), *stacks[len(growing) :]


def _appended_rows(result: Any, start: Appended, before: Sequence[Tensor], varying: set[Dim]) -> Tensor:
    if not isinstance(result, Appended) or result.owner is not start.owner or not result.items:
        raise t.IrregularControlFlow("a loop does more with a sequence than append to it")
    shapes = {before.rows.shape[1:]} if isinstance(before, Stacked) else {item.shape for item in before}
    shapes.update(item.shape for item in result.items)
    if len(shapes) > 1 or any(dims.symbols_of(size) & varying for size in result.items[0].shape):
        raise t.IrregularControlFlow("a loop builds a sequence whose tensors differ in shape")
    return t.stack(result.items)


def _unroll(
    limit: Tensor | None, proceed: Tensor, carried: Sequence[Any], body: Callable[..., list[Any]]
) -> tuple[Any, ...]:
    """A loop whose carried values change in kind, as a growing sequence does, is lowered once for each iteration."""
    count = None if limit is None else t.to_ints(limit)[0]
    steps: list[list[Any]] = []
    while (count is None or len(steps) < count) and _settled(proceed):
        if len(steps) == _MOST_UNROLLED:
            raise UnsupportedError(f"it has more than {_MOST_UNROLLED} iterations")
        proceed, *results = body(t.constant(len(steps)), proceed, *carried)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    if not steps:
        rows = body(t.constant(0), proceed, *carried)[1 + len(carried) :]
        return *carried, *(t.full([0, *row.shape], 0, row.dtype) for row in rows)
    return *carried, *(t.stack(rows) for rows in zip(*steps, strict=True))


@onnx("Scan", since=9)
def scan(
    *operands: Tensor,
    blocks: Blocks,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    initial, inputs = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])
    for place, axis in enumerate(scan_input_axes):
        inputs[place] = t.move_axis(inputs[place], axis, 0)
    for place, backwards in enumerate(scan_input_directions):
        inputs[place] = t.flip(inputs[place], 0) if backwards else inputs[place]
    length = inputs[0].shape[0]
    inputs = [t.assume_shape(x, replace_axes(x.shape, {0: length})) for x in inputs]

    def step(iteration: Tensor, carried: list[Tensor]) -> Step:
        results = _tensors(blocks[0](*carried, *(t.gather(x, [iteration]) for x in inputs)))
        return None, results[: len(initial)], results[len(initial) :]

    carried, stacks = t.loop(length, None, initial, step)
    for place, backwards in enumerate(scan_output_directions):
        stacks[place] = t.flip(stacks[place], 0) if backwards else stacks[place]
    for place, axis in enumerate(scan_output_axes):
        stacks[place] = t.move_axis(stacks[place], 0, axis)
    return *carried, *stacks


@onnx("Scan", since=8)
def batched_scan(
    lengths: Tensor | None, *operands: Tensor, blocks: Blocks, num_scan_inputs: int, directions: Ints = ()
) -> tuple[Tensor, ...]:
    if lengths is not None:
        t.require_all(t.equal(t.cast(lengths, INT64), operands[-1].shape[1]), "Scan does not support ragged lengths")

    def step(item: Tensor, carried: list[Tensor]) -> Step:
        rows = [t.gather(x, [item]) for x in operands]
        return None, [], scan(*rows, blocks=blocks, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return tuple(t.loop(operands[0].shape[0], None, [], step)[1])
