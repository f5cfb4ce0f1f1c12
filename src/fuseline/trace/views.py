"""Tensors as PyTorch has them: a base, a chain of views, and logical strides. A write is a pure update of the base."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Shape
from fuseline.ir.graph import Value
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.trace import movement, strides
from fuseline.trace.context import current
from fuseline.trace.control import IrregularControlFlow
from fuseline.trace.indexing import scatter
from fuseline.trace.mutation import Base
from fuseline.trace.sizes import holds
from fuseline.trace.tensor import Tensor, as_shape, iota

COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
COMPLEX_OF = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}
PART_OF = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}


def as_pairs(array: Array) -> Array:
    """A complex array as real and imaginary parts in a last axis. It shares the memory."""
    return array[..., None].view(PART_OF[array.dtype]) if array.dtype.kind == "c" else array


def array_strides(array: Array) -> list[int]:
    """In elements, as PyTorch counts them."""
    return [stride // array.itemsize for stride in array.strides]


class Number(Tensor):
    """A Python float, int or bool that is known only at run time: rank 0, and float64, int64 or bool."""


@frozen
class ViewStep:
    """One view of its parent's content. `write(parent, view)` gives the parent with the view's elements replaced."""

    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor] | None = None  # By default, a scatter to the positions that are read.
    conditions: Sequence[Dim] = ()  # The view's strides locate its elements only if these hold.

    def put(self, parent: Tensor, view: Tensor) -> Tensor:
        if self.write is not None:
            return self.write(parent, view)
        places = self.read(movement.reshape(iota(parent.size), parent.shape))
        return movement.reshape(scatter(movement.reshape(parent, [parent.size]), [places], view), parent.shape)


class TorchTensor(Tensor):
    """A tensor that sees every write to its base. `strides` and `offset` count elements of its own dtype.

    A complex tensor's `content` and `value` are real, with a last axis of 2 that its `shape` leaves out.
    """

    def __init__(
        self, base: Base, steps: tuple[ViewStep, ...], content: Tensor, strides: Shape, offset: Dim, is_complex: bool
    ) -> None:
        self.base, self.steps, self.strides, self.offset, self.is_complex = base, steps, strides, offset, is_complex
        # Each pairs a content of the base with this view's content at that time.
        self._first = self._latest = base.content, content
        self._defining_block = self._latest_block = current().cursor.block

    @property
    def content(self) -> Tensor:
        """The elements as they are now, which no later write changes."""
        source, block = self.base.content, current().cursor.block
        if source is self._first[0]:
            return self._first[1]
        if source is not self._latest[0] or block is not self._latest_block:  # A block's values are private to it.
            content = source
            for step in self.steps:
                content = step.read(content)
            self._latest, self._latest_block = (source, content), block
        return self._latest[1]

    @property
    def value(self) -> Value:
        return self.content.value

    @property
    def shape(self) -> Shape:
        return self._first[1].shape[: len(self.strides)]

    @property
    def dtype(self) -> DType:
        return COMPLEX_OF[self._first[1].dtype] if self.is_complex else self._first[1].dtype

    @property
    def pair(self) -> Shape:
        """The sizes that `content` has beyond `shape`."""
        return (2,) if self.is_complex else ()

    def view(self, step: ViewStep, strides: Sequence[Dim], shift: Dim = 0) -> TorchTensor:
        content = step.read(self.content)
        return TorchTensor(
            self.base, (*self.steps, step), content, tuple(strides), self.offset + shift, self.is_complex
        )

    def write(self, content: Tensor) -> None:
        """Replace the elements. `content` has the dtype of this tensor's own, and broadcasts to its shape."""
        content = movement.broadcast_to(Tensor(content.value), self.shape + self.pair)
        parents = [self.base.content]
        for step in self.steps[:-1]:
            parents.append(step.read(parents[-1]))
        for step, parent in reversed(list(zip(self.steps, parents, strict=False))):
            content = step.put(parent, content)
        self.base.write(content)

    def become(self, other: TorchTensor) -> None:
        """Change shape or base in place, as `t_` and `resize_` do."""
        if current().cursor.block is not self._defining_block:
            raise IrregularControlFlow("a branch or loop changes the shape of a tensor from outside it in place")
        vars(self).update(vars(other), _defining_block=self._defining_block)


def wrap(content: Tensor, layout: Sequence[Dim] | None = None, is_complex: bool = False) -> TorchTensor:
    """A tensor with memory of its own. `layout` is its strides, by default contiguous. A complex one comes as pairs."""
    content = Tensor(content.value)
    if is_complex and content.dtype not in COMPLEX_OF:
        raise UnsupportedError(f"complex numbers made of {content.dtype} are not supported")
    shape = content.shape[:-1] if is_complex else content.shape
    layout = strides.contiguous(shape) if layout is None else as_shape(layout)
    base = Base(content, (*(2 * stride for stride in layout), 1) if is_complex else layout)
    return TorchTensor(base, (), content, layout, 0, is_complex)


def as_torch(x: Tensor) -> TorchTensor:
    return x if isinstance(x, TorchTensor) else wrap(x)


def copy(x: Tensor, layout: Sequence[Dim] | None = None) -> TorchTensor:
    return wrap(x, layout, x.dtype in PART_OF)


def from_parts(real: Tensor, imaginary: Tensor) -> TorchTensor:
    shape = movement.broadcast_shapes(real.shape, imaginary.shape)
    return wrap(movement.stack([movement.broadcast_to(part, shape) for part in (real, imaginary)], -1), None, True)


def parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts, of which a real tensor's second is zeros."""
    content = Tensor(x.value)
    return (content[..., 0], content[..., 1]) if x.dtype in PART_OF else (content, movement.full(x.shape, 0, x.dtype))


def _layout_conditions(x: TorchTensor) -> list[Dim]:
    """The conditions that the strides of `x` depend on. A size of 1, for example, can give other strides."""
    ones = [dims.equal(size, 1) for size in x.shape if x.strides != strides.contiguous(x.shape)]
    ones += [dims.equal(size, 1) for size in sorted(x.base.ones, key=str)]
    return ones + [condition for step in x.steps for condition in step.conditions]


def inherit_ones(result: TorchTensor, operands: Sequence[TorchTensor]) -> TorchTensor:
    """An operand that is out of order can pass for row-major while a size is 1, and its result then is row-major."""
    for x in operands:
        result.base.ones |= x.base.ones
        if (ones := [size for size in x.shape if isinstance(size, Expr) and dims.hint(size) == 1]) and (
            x.strides != strides.contiguous(x.shape)
        ):
            result.base.ones |= frozenset(ones)
    return result


def assume_layout(x: TorchTensor, result: TorchTensor, conditions: Sequence[Dim]) -> None:
    """Record what decided whether `result` is a view of `x`, to be guarded if either is written."""
    undecided = [condition for condition in (*_layout_conditions(x), *conditions) if isinstance(condition, Expr)]
    for base in {x.base, result.base}:
        base.assumptions += undecided


def observed_strides(x: TorchTensor) -> Shape:
    """The strides of `x` for a model that asks about them, guarding what they depend on."""
    current().sees_strides = True
    for condition in (*x.base.assumptions, *_layout_conditions(x)):
        holds(condition)
    return x.strides


def has_true_strides(x: TorchTensor) -> bool:
    """Whether the strides and offset of `x` address its elements within its base, guarding the answer."""
    return all(holds(condition) for step in x.steps for condition in step.conditions)


def has_dense_base(x: TorchTensor) -> bool:
    """Whether the elements of the base of `x` neither overlap nor leave gaps, guarding the answer."""
    shape, layout = x.base.content.shape, x.base.strides
    return all(map(holds, strides.agreement(shape, layout, strides.dense(shape, strides.memory_order(layout)))))


def reshape(x: TorchTensor, shape: Sequence[Dim], may_copy: bool = False) -> TorchTensor:
    """A view. With `may_copy` it is a copy where strides cannot express the view, as in PyTorch."""
    content = movement.reshape(x.content, (*shape, *x.pair))
    layout, conditions = strides.view_of(x.shape, x.strides, content.shape[: len(shape)])
    if layout is None and may_copy:
        result = wrap(content, None, x.is_complex)
    elif layout is None:  # PyTorch would refuse this view, unless its real strides differ from ours.
        result = _reshaped(x, content, strides.contiguous(content.shape[: len(shape)]), [0])
    else:
        result = _reshaped(x, content, layout, [condition for condition in conditions if dims.hint(condition)])
    if may_copy:
        assume_layout(x, result, conditions)
    return result


def reshape_with_strides(x: TorchTensor, shape: Sequence[Dim], layout: Sequence[Dim]) -> TorchTensor:
    """A view whose strides the caller knows."""
    return _reshaped(x, movement.reshape(x.content, (*shape, *x.pair)), layout, ())


def _reshaped(x: TorchTensor, content: Tensor, layout: Sequence[Dim], conditions: Sequence[Dim]) -> TorchTensor:
    step = ViewStep(
        lambda parent: movement.reshape(parent, content.shape),
        lambda old, new: movement.reshape(new, old.shape),
        conditions,
    )
    return TorchTensor(x.base, (*x.steps, step), content, tuple(layout), x.offset, x.is_complex)


def with_strides(x: TorchTensor, layout: Sequence[Dim]) -> TorchTensor:
    """The same view, with strides that differ only where they do not matter."""
    return TorchTensor(x.base, x.steps, x.content, tuple(layout), x.offset, x.is_complex)


def transpose(x: TorchTensor, axes: Sequence[int]) -> TorchTensor:
    order = [*map(x.axis, axes), *range(x.rank, x.rank + len(x.pair))]
    inverse = sorted(range(len(order)), key=order.__getitem__)
    step = ViewStep(lambda parent: movement.transpose(parent, order), lambda _, new: movement.transpose(new, inverse))
    return x.view(step, [x.strides[axis] for axis in axes])


def strided_slice(x: TorchTensor, regions: Mapping[int, tuple[Dim, Dim, Dim]]) -> TorchTensor:
    whole = [regions.get(axis, (0, 1, size)) for axis, size in enumerate(x.shape + x.pair)]
    starts, steps = [region[0] for region in whole], [region[1] for region in whole]
    step = ViewStep(
        lambda parent: movement.strided_slice(parent, regions),
        lambda old, new: movement.update_slice(old, new, starts, steps),
    )
    shift = sum(start * stride for start, stride in zip(starts, x.strides, strict=False))
    return x.view(step, [stride * factor for stride, factor in zip(x.strides, steps, strict=False)], shift)


def rearrange(x: TorchTensor, read: Callable[[Tensor], Tensor], layout: Sequence[Dim], shift: Dim = 0) -> TorchTensor:
    """The view that `read` gives, which may be any function that only moves elements."""

    def read_pairs(pairs: Tensor) -> Tensor:
        return movement.stack([read(pairs[..., 0]), read(pairs[..., 1])], -1)

    return x.view(ViewStep(read_pairs if x.is_complex else read), layout, shift)


def reinterpret(x: TorchTensor, is_complex: bool) -> TorchTensor:
    """A complex tensor as pairs of reals, or the reverse."""
    if is_complex:
        return TorchTensor(x.base, x.steps, x.content, tuple(n // 2 for n in x.strides[:-1]), x.offset // 2, True)
    return TorchTensor(x.base, x.steps, x.content, (*(2 * n for n in x.strides), 1), 2 * x.offset, False)


def memory_of(x: TorchTensor) -> TorchTensor:
    """All of the base of `x` as a vector, in the order that its elements would have in memory."""
    base, current().sees_strides = x.base, True
    if not has_dense_base(x) or not has_true_strides(x) or base.content.dtype != x.content.dtype:
        raise UnsupportedError("the memory of a tensor that has gaps or overlaps cannot be addressed by strides")
    whole = transpose(TorchTensor(base, (), base.content, base.strides, 0, False), strides.memory_order(base.strides))
    return reinterpret(reshape(whole, [whole.size // 2, 2]), True) if x.is_complex else reshape(whole, [whole.size])


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each tensor in it, through lists and tuples."""
    if isinstance(value, (list, tuple)):
        items = [map_tensors(item, change) for item in value]
        return getattr(value, "_make", type(value))(items)
    return change(value) if isinstance(value, Tensor) and not isinstance(value, Number) else value


def tensors_in(value: Any) -> list[TorchTensor]:
    found: list[TorchTensor] = []
    map_tensors(value, found.append)
    return found


def strides_of(x: Any) -> Sequence[Dim]:
    """Of a traced tensor or an array, in elements."""
    return observed_strides(x) if isinstance(x, TorchTensor) else array_strides(x)
