"""Rules that give a new tensor the strides that PyTorch would, from its shape and the operator's tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Shape
from fuseline.trace import strides
from fuseline.trace.views import TorchTensor

Layout: TypeAlias = Callable[[Shape, Sequence[TorchTensor]], Shape]

CONTIGUOUS_FORMAT, PRESERVE_FORMAT, CHANNELS_LAST, CHANNELS_LAST_3D = range(4)


@dataclass(frozen=True)
class ByArguments:
    """A layout that also reads the call's other arguments, which it gets by name.

    One that is not `portable` is right for PyTorch's x86 builds, and type inference leaves its strides unknown.
    """

    rule: Callable[[Shape, Sequence[TorchTensor], Mapping[str, Any]], Shape]
    portable: bool = True


def is_certain(layout: Layout | ByArguments) -> bool:
    return layout.portable if isinstance(layout, ByArguments) else layout is not unspecified


def contiguous(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.contiguous(shape)


def elementwise(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.elementwise(shape, [(x.shape, x.strides) for x in operands if x.rank <= len(shape)])


def led_by_second(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """As `elementwise`, for an operator that PyTorch computes starting from its second operand."""
    return elementwise(shape, [*operands[1:2], operands[0], *operands[2:]])


def ordered_like_first(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """For elementwise work on slices of the first operand."""
    return strides.elementwise(shape, [(shape, operands[0].strides)])


def like_first(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    first = operands[0]
    return strides.preserved(shape, first.strides) if first.shape == shape else strides.contiguous(shape)


def _channels(shape: Shape, votes: list[bool]) -> Shape:
    return strides.channels_last(shape) if any(votes) and len(shape) in (4, 5) else strides.contiguous(shape)


def image(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Channels last where the first operand is."""
    return _channels(shape, [strides.looks_channels_last(x.shape, x.strides) for x in operands[:1]])


def volume(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """As `image`, for three spatial axes. There a tensor of rank 4 has no batch."""
    return image(shape, operands) if len(shape) == 5 else strides.contiguous(shape)


def _with_axis(shape: Shape, steps: Shape, axis: int) -> tuple[Shape, Shape]:
    """The shape and strides after `unsqueeze`."""
    return (*shape[:axis], 1, *shape[axis:]), (*steps[:axis], shape[axis] * steps[axis], *steps[axis:])


def _as_image(shape: Shape, steps: Shape, rank: int) -> tuple[Shape, Shape]:
    """With the batch that a tensor short of `rank` lacks, and a signal as an image of one row."""
    shape, steps = _with_axis(shape, steps, 0) if len(shape) < rank else (shape, steps)
    return _with_axis(shape, steps, 2) if rank == 3 else (shape, steps)


def signal(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """As `image`, for one spatial axis."""
    x = operands[0]
    is_last = x.rank == 3 and strides.looks_channels_last(*_as_image(x.shape, x.strides, 3))
    return strides.channels_last(shape) if is_last else strides.contiguous(shape)


def convolution(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Channels last where the input or the weight is."""
    rank = operands[1].rank
    if not any(strides.looks_channels_last(*_as_image(x.shape, x.strides, rank)) for x in operands[:2]):
        return strides.contiguous(shape)
    return strides.channels_last((1,) * (rank - len(shape)) + shape)[-len(shape) :]


def joined(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Channels last where every operand is."""
    return _channels(shape, [all(strides.looks_channels_last(x.shape, x.strides) for x in operands)])


@ByArguments
def padded(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    mode = given.get("mode", "constant")
    is_batch = mode == "constant" or (mode != "circular" and len(given["pad"]) == 2 * (len(shape) - 2))
    return image(shape, operands) if is_batch else strides.contiguous(shape)


def _rolled(shape: Shape, x: TorchTensor, shifts: Mapping[int, Any]) -> Shape:
    """PyTorch cuts each axis in two and joins the parts, as `cat` does."""
    sizes, steps = tuple(map(dims.estimate, shape)), x.strides
    for axis, shift in shifts.items():
        cut = dims.estimate(shift) % max(sizes[axis], 1)
        parts = [(*sizes[:axis], size, *sizes[axis + 1 :]) for size in (cut, sizes[axis] - cut)]
        steps = _channels(shape, [all(strides.looks_channels_last(part, steps) for part in parts)])
    return steps if shifts else strides.contiguous(shape)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


@ByArguments
def rolled(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    axes = (dims.estimate(axis) % len(shape) for axis in _listed(given.get("dims")))
    return _rolled(shape, operands[0], dict(zip(axes, _listed(given["shifts"]), strict=False)))


@ByArguments
def half_rolled(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    axes = [dims.estimate(axis) % len(shape) for axis in _listed(given.get("dim"))] or range(len(shape))
    return _rolled(shape, operands[0], {axis: shape[axis] // 2 for axis in axes})


def of_format(x: TorchTensor, memory_format: int | None) -> Shape:
    """The strides of a copy of `x` in a `torch.memory_format`."""
    if memory_format in (None, PRESERVE_FORMAT):
        return strides.preserved(x.shape, x.strides)
    if memory_format == CONTIGUOUS_FORMAT:
        return strides.contiguous(x.shape)
    if x.rank != (4 if memory_format == CHANNELS_LAST else 5):
        raise OperandError(f"a tensor of rank {x.rank} cannot have this channels-last format")
    return strides.channels_last(x.shape)


def column_major(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.dense(shape, range(len(shape))[::-1])


def matrices(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """A batch of column-major matrices, as LAPACK leaves them. A result of lower rank than its matrix has vectors."""
    order = list(range(len(shape)))
    return strides.dense(shape, order if len(shape) < operands[0].rank else order[:-2] + order[:-3:-1])


def quantiles(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """PyTorch computes a vector of quantiles in the last axis, and moves that to the front."""
    is_vector = len(operands) > 1 and operands[1].rank
    return strides.dense(shape, (*range(1, len(shape)), 0)) if is_vector else strides.contiguous(shape)


def own(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """For a function that gives its results their strides itself, from its operands' or as a CPU kernel would."""
    return strides.contiguous(shape)


def unspecified(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Contiguous here, where PyTorch's choice depends on its kernels. Type inference leaves such strides unknown."""
    return strides.contiguous(shape)
