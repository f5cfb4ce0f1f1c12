"""Group norm from each channel's moments, which works in any layout.

Frameworks spell it as a reshape that merges a group's channels and pixels into one row. That would turn a
channels-last tensor back to channels-first.
"""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import FLOAT64
from fuseline.ops.composites.normalization import precise_mean
from fuseline.passes.rules import operands, producer
from fuseline.passes.simplifications.views import reshaped, with_rank
from fuseline.trace import Tensor


def split_group_norms(graph: Graph) -> None:
    if not any(node.kind == "fsl::conv" for node in graph.walk()):
        return
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::layer_norm" and (x := _ungrouped(node)) is not None:
                steps, end = _per_group_steps(node.output)
                if end is not None and end.kind == "fsl::reshape" and end.output.shape == x.shape:
                    with trace.at(end, node.origin):
                        y = _normalize(x, node.output.shape[1], node.attrs["epsilon"])
                        for step in steps:
                            factor = _per_channel(with_rank(Tensor(step.inputs[1]), len(node.output.shape)), x)
                            y = t.emit(step.kind.removeprefix("fsl::"), y, factor)
                        end.output.replace_uses(y.value)


def _ungrouped(norm: Node) -> Tensor | None:
    grouped, *parameters = operands(norm)
    merging = producer(grouped, "reshape")
    if merging is None or parameters or norm.attrs["axis"] != 2:
        return None
    (x,), groups = operands(merging), grouped.shape[1]
    if x.rank < 3 or x.shape[0] != grouped.shape[0] or not isinstance(groups, int) or 0 in (groups, *x.shape):
        return None
    return x if isinstance(x.shape[1], int) and x.shape[1] % groups == 0 else None


def _per_group_steps(y: Value) -> tuple[list[Node], Node | None]:
    """The scales and shifts with one value for each group that follow `y`, and the node after them."""
    steps: list[Node] = []
    while y.use_count == 1 and (user := y.uses[0].node).block is y.block:
        if user.kind not in ("fsl::mul", "fsl::add") or user.inputs[0] is not y or user.output.shape != y.shape:
            return steps, user
        if dims.product(user.inputs[1].shape[2 - len(y.shape) :]) != 1:
            break
        steps.append(user)
        y = user.output
    return steps, None


def _per_channel(by_group: Tensor, x: Tensor) -> Tensor:
    """(batch, groups, 1...) as (batch, channels, 1...). A gather is stored, where a broadcast is redone per pixel."""
    batch, groups = by_group.shape[:2]
    by_group = reshaped(by_group, (batch, groups, *[1] * (x.rank - 2)))
    return t.gather(by_group, [t.iota(x.shape[1]) / (x.shape[1] // groups)], 1)


def _normalize(x: Tensor, groups: Dim, epsilon: float) -> Tensor:
    def over_group(by_channel: Tensor) -> Tensor:
        return precise_mean(reshaped(by_channel, (x.shape[0], groups, x.shape[1] // groups)), [2])

    wide, pixels = t.widen(x), range(2, x.rank)
    means = precise_mean(wide, pixels)
    deviations = t.cast(wide - means, FLOAT64)  # Their squares may overflow float32.
    group_means = _per_channel(over_group(means), x)
    # The variance within each channel, plus that between the channels of a group.
    between = t.cast(means - group_means, FLOAT64)
    variance = over_group(t.mean(deviations * deviations, pixels, keepdims=True) + between * between)
    inverse = t.cast(1 / t.sqrt(variance + epsilon), wide.dtype)
    return t.cast((wide - group_means) * _per_channel(inverse, x), x.dtype)
