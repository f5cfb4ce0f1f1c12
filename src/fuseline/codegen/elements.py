"""The value of one element, or one vector of elements, of any tensor in a fused group.

Nothing inside a group is stored. An element is computed from its operands' elements, down to loads from the group's
inputs, and a view only changes the index on the way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fuseline.codegen import arithmetic, math, memory, sums
from fuseline.codegen.builder import Variable
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.halves import register_dtype
from fuseline.codegen.math.floats import patched
from fuseline.codegen.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, likely
from fuseline.ir.graph import Node, Value
from fuseline.ir.sealed import opened
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT64, UINT64, DType
from fuseline.prims import indices
from fuseline.prims.define import replace_axes
from fuseline.prims.indexing import OUT_OF_REACH
from fuseline.prims.indices import Index
from fuseline.prims.movement import VIEWS
from fuseline.prims.reductions import identity_of

_UNROLLED_REDUCTION = 9
_RUN = 32  # Vectors of a long sum that are added in float32, before their subtotal joins a total in float64.
LEAST_TURNS = 32
_CHAINS = 4  # Independent accumulators that hide an addition's latency.


class Elements:
    """Evaluates elements in a frame. `given` holds registers that stand for a value whatever the index."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.given: dict[Value, Register] = {}

    def __call__(self, value: Value, index: Index, site: VectorSite) -> Register:
        if value in self.given:
            return self.given[value]
        key = value, index, site.guards, *(register.text for register in self.given.values())
        known = self.code.recall(key)
        return self.code.remember(key, self._compute(value, index, site)) if known is None else known

    def _compute(self, value: Value, index: Index, site: VectorSite) -> Register:
        node, frame = value.node, self.frame
        if 0 in value.shape:  # It is reached only under a guard that never holds.
            return self.code.constant(0, register_dtype(value.dtype))
        if node is None:
            return frame.read(frame.pointer(value), indices.linearize(index, value.shape), value.dtype, site)
        if node.kind in VIEWS:
            return self(node.inputs[0], indices.through_view(node, index), site)
        special = _SPECIAL.get(node.kind)
        return special(self, node, index, site) if special else self._pointwise(node, index, site)

    def _operands(self, node: Node, index: Index, site: VectorSite) -> list[Register]:
        return [self(value, indices.broadcast_index(index, value.shape), site) for value in node.inputs]

    def _pointwise(self, node: Node, index: Index, site: VectorSite) -> Register:
        name, dtype = node.kind.removeprefix("fsl::"), node.output.dtype
        if name == "add" and dtype in FLOATS:
            # Only a product with no other use is fused, so that every use of a value sees the same rounding.
            for product, addend in itertools.permutations(node.inputs):
                if product.node is not None and product.node.kind == "fsl::mul" and product.use_count == 1:
                    factors = self._operands(product.node, indices.broadcast_index(index, product.shape), site)
                    return self.code.fma(*factors, self(addend, indices.broadcast_index(index, addend.shape), site))  # type: ignore[call-arg]
        operands = self._operands(node, index, site)
        if name in ("cast", "bitcast"):
            return (arithmetic.cast if name == "cast" else arithmetic.bitcast)(operands[0], node.inputs[0].dtype, dtype)
        if name == "quantize":
            return arithmetic.quantize(*operands)
        if name == "special":
            from fuseline.codegen.math.special import FUNCTIONS

            return FUNCTIONS[node.attrs["function"]](operands[0])
        return math.gelu(operands[0]) if name == "gelu" else arithmetic.apply(name, operands)

    def _constant(self, node: Node, index: Index, site: VectorSite) -> Register:
        dtype = register_dtype(node.output.dtype)
        return self.code.constant(opened(node.attrs["value"]).astype(dtype).item(), dtype)

    def _iota(self, node: Node, index: Index, site: VectorSite) -> Register:
        return self.frame.sizes(site.expand(index[0]))

    def _dims(self, node: Node, index: Index, site: VectorSite) -> Register:
        sizes, wanted = self.frame.sizes, site.expand(indices.linearize(index, node.output.shape))
        result = sizes(node.attrs["values"][0])
        for place, size in enumerate(node.attrs["values"][1:], 1):
            result = self.code.select(sizes.condition(dims.equal(wanted, place)), sizes(size), result)
        return result

    def _pad(self, node: Node, index: Index, site: VectorSite) -> Register:
        (x, fill), conditions = node.inputs, list[Dim]()
        source = tuple(position - before for position, before in zip(index, node.attrs["before"], strict=True))
        for position, size, before, after in zip(
            source, x.shape, node.attrs["before"], node.attrs["after"], strict=True
        ):
            conditions += [dims.at_most(0, position)] * (before != 0) + [dims.less(position, size)] * (after != 0)
        if 0 in conditions:
            return self(fill, (), site)
        inside = site.guarded(*conditions)
        element, mask = self(x, source, inside), self.frame.mask(inside, site.lanes)
        if mask is not None and not self.frame.varies(site, *index, *site.guards):
            mask = self.frame.mask(inside, 1)
        return element if mask is None else self.code.select(mask, element, self(fill, (), site))

    def _gather(self, node: Node, index: Index, site: VectorSite) -> Register:
        x = node.inputs[0]
        return self(x, *self.picked(x.shape, node.inputs[1:], node.attrs["axis"], index, site))

    def picked(
        self, shape: Shape, keys: Sequence[Value], axis: int, index: Index, site: VectorSite
    ) -> tuple[Index, VectorSite]:
        """The index into a tensor of `shape` that a gather's or scatter's `keys` pick for `index`."""
        end = len(index) - (len(shape) - axis - len(keys))
        positions = []
        for key, size in zip(keys, shape[axis:], strict=False):
            positions.append(self._position(key, indices.broadcast_index(index[axis:end], key.shape), size, site))
        nonempty = (dims.less(0, size) for size in shape[axis : axis + len(keys)])
        return (*index[:axis], *positions, *index[end:]), site.guarded(*nonempty)

    def _position(self, key: Value, index: Index, size: Dim, site: VectorSite) -> Dim:
        source, position = indices.locate(key, index)
        if source.node is not None and source.node.kind == "fsl::iota" and dims.at_most(source.shape[0], size) == 1:
            return position
        code, frame = self.code, self.frame
        raw, limit = self(key, index, site), frame.sizes(size)
        is_outside, mask = _is_outside(raw, limit), frame.mask(site, raw.lanes)
        suspect = is_outside if mask is None else is_outside & mask
        if (checked := code.recall(("checked", suspect.text))) is None:
            with code.outside(suspect.depth):  # Idle lanes are never reported, but must be brought into range too.
                checked = patched(raw, is_outside, partial(self._wrapped, raw, limit, mask))
            code.remember(("checked", suspect.text), checked)
        return frame.symbol(checked, size)

    def _wrapped(self, raw: Register, limit: Register, mask: Register | None) -> Register:
        """A negative index counts from the end. One that is still out of range is reported, and replaced by 0."""
        code, wrapped = self.code, self.code.select(raw < 0, raw + limit, raw)
        is_outside = _is_outside(wrapped, limit)
        wrong = is_outside if mask is None else is_outside & mask
        with code.when(code.any(wrong), likelihood=0):
            culprit = arithmetic.fold_lanes("max", code.select(wrong, raw, -(2**63)))
            culprit = code.select(culprit < OUT_OF_REACH, culprit - OUT_OF_REACH, culprit)
            for field, word in enumerate((code.constant(1, INT64), culprit, limit)):
                memory.write_word(self.frame.argument("fault"), field, word)
        return code.select(is_outside, 0, wrapped)

    def _reduce(self, node: Node, index: Index, site: VectorSite) -> Register:
        frame, (x,), axes, combine = self.frame, node.inputs, node.attrs["axes"], node.attrs["combine"]
        extents = [x.shape[axis] for axis in axes]
        count, dtype = dims.product(extents), register_dtype(x.dtype)

        def term(positions: Sequence[Dim], at: VectorSite) -> Register:
            return self(x, replace_axes(index, dict(zip(axes, positions, strict=True))), at)

        if isinstance(count, int) and count <= _UNROLLED_REDUCTION:
            total = self.code.constant(identity_of(combine, dtype), dtype)
            for place in range(count):
                element = term(indices.delinearize(place, extents), site)
                total = arithmetic.apply(combine, [total, element]) if place else element
            return total
        fold = partial(self._fold, term, extents, combine, dtype)
        if frame.varies(site, *index, *site.guards):
            return self.code.convert(fold(site, 0), dtype)
        with self.code.outside(frame.sizes.depth(*index, *site.guards)):
            uniform = VectorSite(guards=tuple(map(site.expand, site.guards)))
            index = tuple(map(site.expand, index))
            options = sorted({1, len(axes)})
            flattened = min(options, key=lambda n: self.code.cost_of(partial(fold, uniform, n))) if options[1:] else 1
            return self.code.convert(fold(uniform, flattened), dtype)

    def _fold(
        self,
        term: Callable[[Sequence[Dim], VectorSite], Register],
        extents: Sequence[Dim],
        combine: str,
        dtype: DType,
        site: VectorSite,
        flattened: int,
    ) -> Register:
        """Combine every `term`. The last `flattened` axes fill the lanes; with none, each lane keeps a total."""
        code, frame, split = self.code, self.frame, len(extents) - flattened
        inner = dims.product(extents[split:])
        lanes = site.lanes if not flattened else vector_width(inner, frame.target.lanes, _CHAINS)
        is_long = combine == "add" and sums.is_long(dims.product(extents), dtype) != 0
        total = code.variable(identity_of(combine, dtype), FLOAT64 if is_long else dtype, lanes)
        with frame.nest(extents[:split]) as outer:

            def accumulate(into: Variable, position: Dim, at: VectorSite) -> None:
                element = term([*outer, *indices.delinearize(position, extents[split:])], at.guarded(*site.guards))
                so_far = into.get()
                combined = arithmetic.apply(combine, [so_far, code.convert(element, so_far.dtype)])
                into.set(combined if at.mask is None else code.select(at.mask, combined, so_far))

            if not flattened:
                accumulate(total, 0, replace(site, guards=()))
            elif not is_long:
                frame.vectors(inner, lanes, partial(accumulate, total))
            else:
                with frame.loop(dims.ceil_divide(inner, lanes * _RUN), trips=likely(inner) // lanes // _RUN + 1) as run:
                    subtotal = code.variable(0, FLOAT32, lanes)
                    frame.vectors(inner, lanes, partial(accumulate, subtotal), (run * _RUN, _RUN))
                    total.set(total.get() + code.convert(subtotal.get(), FLOAT64))
        return arithmetic.fold_lanes(combine, total.get()) if flattened else total.get()


def _is_outside(index: Register, limit: Register) -> Register:
    return index.code.bitcast(index, UINT64) >= index.code.bitcast(limit, UINT64)


def vector_width(extent: Dim, lanes: int, most: int, least_turns: int = LEAST_TURNS) -> int:
    """Up to `most` vectors' worth of lanes. LLVM makes independent chains of it.

    A width that leaves a tail must fit `least_turns` times in the `extent`, since the tail costs a whole turn.
    """
    while most > 1 and extent % (lanes * most) != 0 and likely(extent) < least_turns * lanes * most:
        most //= 2
    return lanes * most


def least_turns_for(frame: Frame, wanted: int) -> int:
    """For `vector_width`: as few as `wanted` only where a tail is cheap, since the CPU can mask every tensor."""
    tensors = *frame.graph.inputs, *frame.graph.outputs
    return wanted if all(frame.target.can_mask(value.dtype.itemsize) for value in tensors) else LEAST_TURNS


_SPECIAL: dict[str, Callable[[Elements, Node, Index, VectorSite], Register]] = {
    "fsl::constant": Elements._constant,
    "fsl::iota": Elements._iota,
    "fsl::dims": Elements._dims,
    "fsl::pad": Elements._pad,
    "fsl::gather": Elements._gather,
    "fsl::reduce": Elements._reduce,
}
