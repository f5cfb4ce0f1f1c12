"""The positions of a vector's true elements, found from a word of bits at a time."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL
from fuseline.passes.backend import KernelSpec

_FLAGS = 64  # At a time. The loop over their bits ends in a branch that is mispredicted.


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    code, (flags,), (count,) = frame.code, node.inputs, node.output.shape
    output, room = frame.argument("output"), frame.sizes(count)
    with frame.units([1]):
        found = code.variable(0)

        def visit(position: Dim, site: VectorSite) -> None:
            assert site.block is not None
            mask = code.spread(Elements(frame)(flags, (position,), site), BOOL, _FLAGS)
            with code.each_lane(mask if site.mask is None else mask & site.mask) as lane:
                code.leave_if(found.get() >= room)  # The count was taken earlier, and an input may since have changed.
                memory.write_word(output, found.get(), frame.sizes(site.block * _FLAGS) + lane)
                found.set(found.get() + 1)

        frame.vectors(flags.shape[0], _FLAGS, visit)
        with code.loop(found.get(), room) as place:
            memory.write_word(output, place, 0)
    return 1, flags.shape[0]


KERNELS = [KernelSpec(["fsl::compact"], _emit)]
