"""A stream's native call. It takes the plain inputs, then each state's buffer, then each state's extent.

It gives the plain outputs, and then one result for each state: its next extent if it is unchanged or has grown in its
buffer, the positions that were written if it was patched in its buffer, and otherwise its next value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fuseline.errors import InputError, OperandError
from fuseline.formats.source import Port
from fuseline.ir import dims
from fuseline.ir.dims import Application, Dim, Expr, Shape, Symbol
from fuseline.ir.types import BOOL
from fuseline.runtime.streams.state import Pair
from fuseline.runtime.tracer import Lower, Tracer

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.runtime.signature import Signature
    from fuseline.trace import Tensor

_LEAST_PATCHED_BYTES = 1 << 16  # Below this, copying a state costs about as little as keeping its backup.


class WrongSizes(OperandError):
    """A call failed, but would have got further with `sizes`: for some axes of some states, by their numbers."""

    sizes: dict[tuple[int, int], int]


class _StreamTracer(Tracer):
    def __init__(self, lower: Lower, pairs: Sequence[Pair], ports: Sequence[Port], bounds: Mapping[str, int]) -> None:
        super().__init__(partial(_trace, lower, pairs), ports, bounds)
        self._count = len(pairs)

    def check_bounds(self, arrays: Sequence[Array], is_fixed: Callable[[int, int], bool] | None = None) -> None:
        """A wrong guess at a state's sizes comes first: until it is mended, no size can be shown to be fixed."""
        try:
            super().check_bounds(arrays, is_fixed)
        except InputError:
            self.trace(arrays)[0].clear()
            raise

    def _callers_shapes(self, arrays: Sequence[Array]) -> list[tuple[str, tuple[int, ...]]]:
        """The caller knows of each state, and not of its buffer and its extent."""
        shapes = super()._callers_shapes(arrays)
        return shapes[: -2 * self._count] + [(name, extent[:-1]) for name, extent in shapes[-self._count :]]


def stream_tracer(inputs: Sequence[Port], pairs: Sequence[Pair], bounds: Mapping[str, int], lower: Lower) -> Tracer:
    state = [pair.port for pair in pairs]
    buffers, extents, room = [], [], dict[str, int]()
    for port in state:
        # Layers whose axes have no names still share their symbols, and so their kernels.
        shape = [f"state_{axis}" if size is None else size for axis, size in enumerate(port.shape or ())]
        names = {size: f"room_for_{size}" for size in shape if isinstance(size, str)}
        extents.append(replace(port, shape=(*shape, 0)))
        buffers.append(
            replace(port, name=f"buffer of {port.name}", shape=tuple(names.get(str(size), size) for size in shape))
        )
        unnamed = [size for size in names if size not in (port.shape or ())]  # It may be a width, and no sequence.
        room |= dict.fromkeys([*names.values(), *unnamed], dims.LARGEST_SIZE)
    plain = [port for port in inputs if port not in state]
    return _StreamTracer(lower, pairs, [*plain, *buffers, *extents], {**bounds, **room})


def growing_axes(signature: Signature, count: int) -> dict[int, int]:
    """For each of the `count` states that a version grows in place, by its number, the axis that it grows along."""
    axes, first_buffer = {}, len(signature.inputs) - 2 * count
    for place, following in signature.aliases:
        _, _, extent = signature.inputs[place + count]
        changed = [axis for axis, size in enumerate(following) if size != extent[axis]]
        if len(changed) == 1 and not _is_patch(following):
            axes[place - first_buffer] = changed[0]
    return axes


def patched_states(signature: Signature, count: int) -> frozenset[int]:
    """The numbers of those of the `count` states whose own elements a version overwrites."""
    first_buffer = len(signature.inputs) - 2 * count
    return frozenset(place - first_buffer for place, room in signature.aliases if _is_patch(room))


def _is_patch(room: Shape) -> bool:
    return all(size == 0 for size in room)


def _trace(lower: Lower, pairs: Sequence[Pair], tensors: list[Tensor]) -> tuple[list[Tensor], None]:
    from fuseline import trace as t
    from fuseline.lower.caches import corner, grow_in_place, is_unchanged, patch_in_place

    t.current().guesses_sizes = True
    count = len(pairs)
    buffers, extents = tensors[-2 * count : -count], tensors[-count:]
    pasts = [corner(buffer, extent.shape[:-1]) for buffer, extent in zip(buffers, extents, strict=True)]
    # A flag such as `use_cache_branch` is settled under a guard, since a cache cannot grow in place within a branch.
    is_flag = [x.dtype == BOOL and x.size == 1 for x in tensors[: -2 * count]]
    inputs = [t.constant(t.to_array(x)) if flag else x for x, flag in zip(tensors, is_flag, strict=False)]
    for pair, past in zip(pairs, pasts, strict=True):
        inputs.insert(pair.input, past)
    try:
        results = lower(inputs)
    except OperandError as error:
        raise _with_remedy(error, extents) from None
    following = []
    for pair, past, buffer, extent in zip(pairs, pasts, buffers, extents, strict=True):
        present = past if pair.output is None else results[pair.output]
        if is_unchanged(present, past):
            following.append(extent)
        elif (present.dtype, present.rank) != (past.dtype, past.rank):
            raise OperandError(
                f"state '{extent.value.name}' is {past.value.type}, but its next value is {present.value.type}"
            )
        elif not _is_patch(present.shape) and grow_in_place(present, past, buffer):
            following.append(t.full((*present.shape, 0), 0, present.dtype))
        elif (positions := patch_in_place(present, past, buffer, _LEAST_PATCHED_BYTES)) is not None:
            following.append(positions)
        else:
            following.append(present)
    consumed = {pair.output for pair in pairs}
    return [x for place, x in enumerate(results) if place not in consumed] + following, None


def _with_remedy(error: OperandError, extents: Sequence[Tensor]) -> WrongSizes:
    """Solve the condition that failed for a size of the state, which a file may leave open."""
    remedy = WrongSizes(*error.args)
    remedy.sizes = {}
    for difference in _differences(error.condition):
        for number, extent in enumerate(extents):
            for axis, size in enumerate(extent.shape):
                slope = dims.coefficient(difference, size) if isinstance(size, Symbol) else None
                if isinstance(slope, int) and slope and (excess := dims.hint(difference)) and excess % slope == 0:
                    solution = dims.traced_value(size) - excess // slope
                    remedy.sizes[number, axis] = max(solution, remedy.sizes.get((number, axis), 0))
    return remedy


def _differences(condition: object) -> Iterator[Dim]:
    """Of the two sides of each equation within `condition`."""
    for monomial in condition.terms if isinstance(condition, Expr) else ():
        for atom in monomial:
            if isinstance(atom, Application) and atom.function == "==":
                yield atom.left - atom.right
            elif isinstance(atom, Application):
                yield from (*_differences(atom.left), *_differences(atom.right))
