"""Rules that give a new tensor the strides that PyTorch would, from its shape and the operator's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fuseline.errors import OperandError
from fuseline.ir.dims import Shape
from fuseline.trace import strides
from fuseline.trace.views import TorchTensor

Layout: TypeAlias = Callable[[Shape, Sequence[TorchTensor]], Shape]

CONTIGUOUS_FORMAT, PRESERVE_FORMAT, CHANNELS_LAST, CHANNELS_LAST_3D = range(4)


def contiguous(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.contiguous(shape)


def elementwise(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.elementwise(shape, [(x.shape, x.strides) for x in operands if x.rank <= len(shape)])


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


def convolution(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Channels last where the input or the weight is."""
    return _channels(shape, [strides.looks_channels_last(x.shape, x.strides) for x in operands[:2]])


def joined(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Channels last where every operand is."""
    return _channels(shape, [all(strides.looks_channels_last(x.shape, x.strides) for x in operands)])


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


def own(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """For a function that gives its results their strides itself, from its operands' or as a CPU kernel would."""
    return strides.contiguous(shape)


def unspecified(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Contiguous here, where PyTorch's choice depends on its kernels. Type inference leaves such strides unknown."""
    return strides.contiguous(shape)
