"""Non-maximum suppression."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir.types import BOOL
from fuseline.trace import Operand, Tensor


def non_max_suppression(
    boxes: Tensor, scores: Tensor, threshold: Operand, limit: Operand | None = None, floor: Operand | None = None
) -> Tensor:
    """The positions of the boxes that are kept, best first. A box is two lower coordinates, then two upper ones.

    A box goes if its intersection over union with a better kept one is above `threshold`, or unless its score is
    above `floor`. At most `limit` are kept.
    """
    boxes = t.assume_shape(t.widen(boxes), [scores.shape[0], 4])
    candidates = t.iota(scores.shape[0]) if floor is None else t.true_positions(scores > floor)
    order = t.gather(candidates, [t.argsort(t.gather(scores, [candidates]), descending=True)])
    count = order.shape[0]
    sides = t.swap_axes(t.gather(boxes, [order]), 0, 1)
    areas = (sides[2] - sides[0]) * (sides[3] - sides[1])

    def keep_best(iteration: Tensor, carried: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        best = t.reduce(t.where(carried[0], t.iota(count), count), "min")
        box = t.gather(sides, [best], 1)
        width, height = (
            t.maximum(t.minimum(sides[axis + 2], box[axis + 2]) - t.maximum(sides[axis], box[axis]), 0)
            for axis in (0, 1)
        )
        shared = width * height
        overlaps = shared / (areas + t.gather(areas, [best]) - shared) > threshold
        alive = carried[0] & ~overlaps & (t.iota(count) > best)
        return t.reduce(alive, "max"), [alive], [t.gather(order, [best])]

    return t.loop(limit, t.from_dims(count) > 0, [t.full([count], True, BOOL)], keep_best)[1][0]
