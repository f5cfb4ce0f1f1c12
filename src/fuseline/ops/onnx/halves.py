"""Half precision stays in float32 from one operator to the next, as it does on onnxruntime.

Models lean on this: the variance in a float16 layer norm may pass 65504. So an operator's result is a cast to half
precision that remembers its float32 operand, which the next operator reads instead. The cast is dead code unless a
graph's output, a sequence or an explicit conversion uses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fuseline import trace as t
from fuseline.ir.graph import Block
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from fuseline.prims.movement import VIEWS
from fuseline.trace import Tensor

AnyCallable = Callable[..., Any]
Definition = TypeVar("Definition", bound=AnyCallable)

_HALVES = (FLOAT16, BFLOAT16)
_MOVES = VIEWS | {"fsl::gather", "fsl::concat", "fsl::select", "fsl::update"}


class _Rounded(Tensor):
    """A half-precision result, with the float32 that it was computed as."""

    def __init__(self, unrounded: Tensor, dtype: DType) -> None:
        super().__init__(t.cast(unrounded, dtype).value)
        self.unrounded = unrounded


class _Widened(Tensor):
    """The float32 that stands for a tensor of `half` on its way through a branch or loop."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(t.widen(unrounded(x)).value)
        self.half = x.dtype


def unrounded(x: Tensor) -> Tensor:
    return x.unrounded if isinstance(x, _Rounded) else x


def rounded(x: Tensor, dtype: DType) -> Tensor:
    """The result of an operator that is `as_stored`, and has itself computed `x` in float32."""
    return _Rounded(x, dtype) if dtype in _HALVES else x


def as_stored(definition: Definition) -> Definition:
    """Exempt an operator from `in_float32`: a conversion, say, or one that reads a few rows of a large table."""
    definition.__dict__["as_stored"] = True
    return definition


def in_float32(definition: AnyCallable) -> AnyCallable:
    """`definition`, computing in float32 wherever the model has half precision."""
    if getattr(definition, "as_stored", False):
        return definition

    @functools.wraps(definition)
    def lower(*operands: Any, **attrs: Any) -> Any:
        if "blocks" in attrs:
            return _through_blocks(definition, operands, **attrs)
        if not any(map(_is_half, operands)) or not _are_tensors(operands):
            return definition(*operands, **attrs)
        declared, only_moves = _trial(definition, operands, attrs)
        if not _are_tensors(declared) or (only_moves and not any(isinstance(x, _Rounded) for x in operands)):
            return definition(*operands, **attrs)
        wide = [t.widen(unrounded(x)) if _is_half(x) else x for x in operands]
        return tuple(map(_narrowed, _as_tuple(definition(*wide, **attrs)), declared))

    return lower


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _HALVES


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(x is None or isinstance(x, Tensor) for x in values)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)


def _trial(definition: AnyCallable, operands: Sequence[Any], attrs: dict[str, Any]) -> tuple[tuple[Any, ...], bool]:
    """The results in the model's own dtypes, good only for those dtypes; and whether halves were merely moved."""
    scratch = Block()
    try:
        with t.current().at(scratch.end):
            results = _as_tuple(definition(*operands, **attrs))
        kinds = {node.kind for node in scratch.walk() if any(x.dtype in _HALVES for x in node.inputs + node.outputs)}
        return results, kinds <= _MOVES
    finally:
        scratch.clear()


def _narrowed(x: Any, like: Any) -> Any:
    """`x` in the dtype that the model gives it, if it or `like` says that this is half precision."""
    if not isinstance(x, Tensor) or x.dtype != FLOAT32:
        return x
    if isinstance(x, _Widened):
        return _Rounded(Tensor(x.value), x.half)
    return _Rounded(x, like.dtype) if _is_half(like) else x


def _through_blocks(
    definition: AnyCallable, operands: Sequence[Any], blocks: Sequence[AnyCallable], **attrs: Any
) -> Any:
    """Counted from the last, a block's inputs pair with the node's operands, and its results with the node's."""
    latest: list[Any] = []

    def widened(values: Sequence[Any]) -> list[Any]:
        return [_Widened(x) if _is_half(x) else x for x in values]

    def narrowed(values: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
        padded = [*[None] * len(values), *likes]
        return list(map(_narrowed, values, padded[len(likes) :]))

    def run(block: AnyCallable, *inputs: Any) -> list[Any]:
        latest[:] = block(*narrowed(inputs, operands))
        return widened(latest)

    results = definition(*widened(operands), blocks=[functools.partial(run, block) for block in blocks], **attrs)
    return tuple(narrowed(results, latest))
