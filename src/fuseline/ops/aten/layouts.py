"""Rules that give a new tensor the strides that PyTorch would, from its shape and the operator's tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.types import BFLOAT16, FLOAT32, FLOATS
from fuseline.ops.composites.einsum import parse
from fuseline.structs import frozen
from fuseline.trace import strides
from fuseline.trace.views import TorchTensor

Layout: TypeAlias = Callable[[Shape, Sequence[TorchTensor]], Shape]
_Strided: TypeAlias = tuple[Shape, Shape]  # A shape and its strides.

CONTIGUOUS_FORMAT, PRESERVE_FORMAT, CHANNELS_LAST, CHANNELS_LAST_3D = range(4)
_SMALL_CONVOLUTION = 20480


@frozen
class ByArguments:
    """A layout that also reads the call's other arguments, which it gets by name.

    One that is not `certain` is right for the usual cases only, and type inference leaves its strides unknown.
    """

    rule: Callable[[Shape, Sequence[TorchTensor], Mapping[str, Any]], Shape]
    certain: bool = True


def is_certain(layout: Layout | ByArguments) -> bool:
    return layout.certain if isinstance(layout, ByArguments) else layout is not unspecified


def contiguous(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.contiguous(shape)


def elementwise(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.elementwise(shape, [(x.shape, x.strides) for x in operands if x.rank <= len(shape)])


def led_by_second(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """As `elementwise`, for an operator that PyTorch computes starting from its second operand."""
    return elementwise(shape, [*operands[1:2], operands[0], *operands[2:]])


def led_by_last(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return elementwise(shape, [operands[-1], *operands[:-1]])


def ordered_like_first(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """For elementwise work on slices of the first operand."""
    return strides.elementwise(shape, [(shape, operands[0].strides)])


def like_first(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    first = operands[0]
    return strides.preserved(shape, first.strides) if first.shape == shape else strides.contiguous(shape)


def like_second(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return like_first(shape, operands[1:])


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


def _suits_onednn(x: TorchTensor, weight: TorchTensor, given: Mapping[str, Any]) -> bool:
    """PyTorch's own kernel, whose volumes are row-major, takes what oneDNN cannot, and small single samples.

    That is with several threads, on a CPU without float16 arithmetic. Eager's strides depend on both.
    """
    sizes, kernel = [1, *map(dims.traced_value, x.shape)][-weight.rank :], list(map(dims.traced_value, weight.shape))
    is_large = sizes[0] > 1 or min(kernel[-2:]) > 3 or math.prod(sizes[:4]) > _SMALL_CONVOLUTION
    extra, stride = (list(map(dims.traced_value, _listed(given.get(name)))) for name in ("output_padding", "stride"))
    overshoots = any(map(operator.ge, extra * 3, (stride or [1]) * 3))  # One value may stand for all three axes.
    return x.dtype in (FLOAT32, BFLOAT16) and (is_large or given.get("groups", 1) != 1) and not overshoots


@ByArguments
def convolution(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    """Channels last where the input or the weight is. An input with one spatial axis is made row-major first."""
    rank = operands[1].rank
    if not any(strides.looks_channels_last(*_as_image(x.shape, x.strides, rank)) for x in operands[rank == 3 : 2]):
        return strides.contiguous(shape)
    if rank == 5 and not _suits_onednn(operands[0], operands[1], given):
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


@ByArguments
def differences(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    is_joined = len(operands) > 1 and given.get("n") != 0
    return joined(shape, operands) if is_joined else ordered_like_first(shape, operands)


def _rolled(shape: Shape, x: TorchTensor, shifts: Mapping[int, Any]) -> Shape:
    """PyTorch cuts each axis in two and joins the parts, as `cat` does."""
    sizes, steps = tuple(map(dims.traced_value, shape)), x.strides
    for axis, shift in shifts.items():
        cut = dims.traced_value(shift) % max(sizes[axis], 1)
        parts = [(*sizes[:axis], size, *sizes[axis + 1 :]) for size in (cut, sizes[axis] - cut)]
        steps = _channels(shape, [all(strides.looks_channels_last(part, steps) for part in parts)])
    return steps if shifts else strides.contiguous(shape)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


@ByArguments
def rolled(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    axes = (dims.traced_value(axis) % len(shape) for axis in _listed(given.get("dims")))
    return _rolled(shape, operands[0], dict(zip(axes, _listed(given["shifts"]), strict=False)))


@ByArguments
def half_rolled(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    axes = [dims.traced_value(axis) % len(shape) for axis in _listed(given.get("dim"))] or range(len(shape))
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
    """A batch of column-major matrices, as LAPACK leaves them."""
    order = list(range(len(shape)))
    return strides.dense(shape, order[:-2] + order[:-3:-1])


@ByArguments
def matrix_power(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    return matrices(shape, operands) if given["n"] == -1 else strides.contiguous(shape)


def inner(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    return strides.contiguous(shape) if all(x.rank for x in operands) else elementwise(shape, operands)


def kronecker(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """A view of the elementwise product, in which the operands' axes alternate."""
    factors = []
    for place, x in enumerate(operands):
        sizes: list[Dim] = [1] * (2 * len(shape))
        sizes[2 * (len(shape) - x.rank) + place :: 2] = x.shape
        factors.append((tuple(sizes), strides.reshaped(x.shape, x.strides, tuple(sizes)) or (0,) * len(sizes)))
    product = tuple(a * b for a, b in zip(factors[0][0], factors[1][0], strict=True))
    return strides.reshaped(product, strides.elementwise(product, factors), shape) or strides.contiguous(shape)


def times_power(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Unless `ldexp` has a kernel or a dtype to keep, it multiplies by a row-major tensor of powers."""
    x, power = operands[0], operands[-1]
    if x.dtype in FLOATS and (x.dtype != FLOAT32 or power.dtype not in FLOATS):
        return elementwise(shape, operands)
    return strides.elementwise(shape, [(x.shape, x.strides), (power.shape, strides.contiguous(power.shape))])


def _summed(x: _Strided, axes: Collection[int]) -> _Strided:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x[0]))
    return x if shape == x[0] else (shape, strides.contiguous(shape))


def _contracted(a: _Strided, b: _Strided, unused: set[int]) -> _Strided:
    """A matrix product has the shared axes outermost, then those of each operand. With no sum it is elementwise."""
    in_a, in_b = ({axis for axis, size in enumerate(x[0]) if dims.hint(size) != 1} for x in (a, b))
    a, b, depth = _summed(a, unused & in_a - in_b), _summed(b, unused & in_b - in_a), unused & in_a & in_b
    shape = tuple(1 if axis in unused else (a if axis in in_a else b)[0][axis] for axis in range(len(a[0])))
    if not depth:
        return shape, strides.elementwise(shape, [a, b])
    shared, left = sorted(in_a & in_b - depth), sorted(in_a - in_b - unused)
    right = sorted(set(range(len(shape))) - {*shared, *left, *depth})
    left, right = (right, left) if left and right and right[-1] < left[0] else (left, right)
    return shape, strides.dense(shape, [*shared, *left, *sorted(depth), *right])


def _einsum(shape: Shape, operands: Sequence[TorchTensor], given: Mapping[str, Any]) -> Shape:
    """PyTorch gives each operand an axis for every label, the result's first, and then contracts them in pairs."""
    terms, wanted = parse(given["equation"], operands)
    labels = wanted + sorted(set[str]().union(*terms) - set(wanted))
    factors: list[_Strided] = []
    for term, x in zip(terms, operands, strict=True):
        places = [[axis for axis, name in enumerate(term) if name == label] for label in labels]
        sizes = tuple(x.shape[axes[0]] if axes else 1 for axes in places)
        factors.append((sizes, tuple(sum(x.strides[axis] for axis in axes) if axes else 1 for axes in places)))
    summed, path = range(len(wanted), len(labels)), list(map(dims.traced_value, given.get("path") or ()))
    for step in range(len(factors) - 1):
        first, second = sorted(path[2 * step : 2 * step + 2] or (0, 1))
        b, a = factors.pop(second), factors.pop(first)
        unused = {axis for axis in summed if all(dims.hint(later[0][axis]) == 1 for later in factors)}
        factors.insert(len(factors) if path else 0, _contracted(a, b, unused))
    return strides.contiguous(shape) if len(operands) == 1 else factors[0][1][: len(shape)]


einsum = ByArguments(_einsum, certain=False)


def quantiles(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """PyTorch computes a vector of quantiles in the last axis, and moves that to the front."""
    is_vector = len(operands) > 1 and operands[1].rank
    return strides.dense(shape, (*range(1, len(shape)), 0)) if is_vector else strides.contiguous(shape)


def own(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """For a function that gives its results their strides itself, from its operands' or as a CPU kernel would."""
    return strides.contiguous(shape)


def unspecified(shape: Shape, operands: Sequence[TorchTensor]) -> Shape:
    """Where PyTorch's choice depends on its build. Type inference leaves such strides unknown."""
    return strides.contiguous(shape)
