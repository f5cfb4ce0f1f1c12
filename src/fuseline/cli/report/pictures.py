"""The page's two pictures, in SVG: the fused graph, and the arena over time."""

from __future__ import annotations

import re
import textwrap
from xml.etree.ElementTree import Element

from fuseline.cli.report.findings import format_bytes, printable
from fuseline.cli.report.markup import tag
from fuseline.cli.support.timing import format_duration
from fuseline.inspect.inspection import Inspection, Step

_ROW, _BOX_HEIGHT, _BOX_WIDTH, _MARGIN, _INDENT, _BAR = 40, 26, 440, 70, 14, 60
_NAME_LETTERS, _KIND_LETTERS = 42, 24
_PLOT_WIDTH, _PLOT_HEIGHT, _AXIS = 520, 240, 62


def draw_graph(part: Inspection) -> Element:
    """One row for each step, in the order that they run. An edge that skips rows bows out to the left."""
    steps, slowest = part.steps, max((step.seconds or 0 for step in part.steps), default=0.0)
    head = tag("path", d="M0 0L6 3L0 6z")
    arrow = tag("marker", head, id="arrow", markerWidth=6, markerHeight=6, refX=6, refY=3, orient="auto")
    edges = [_edge(producer, place, steps) for place, step in enumerate(steps) for producer in step.producers]
    boxes = [_box(step, place, slowest) for place, step in enumerate(steps)]
    size = f"0 0 {_MARGIN + _BOX_WIDTH + _BAR + 70} {_ROW * len(steps)}"
    return tag("svg", arrow, *edges, *boxes, viewBox=size, class_="graph", role="img", aria_label="The fused graph")


def _left(step: Step) -> int:
    return _MARGIN + _INDENT * min(step.depth, 4)


def _edge(start: int, end: int, steps: list[Step]) -> Element:
    if end == start + 1:
        path = f"M{_MARGIN + _BOX_WIDTH // 2} {start * _ROW + _BOX_HEIGHT + 1}V{end * _ROW + 1}"
    else:
        top, bottom = (place * _ROW + _BOX_HEIGHT // 2 for place in (start, end))
        bow = max(_MARGIN - 14 - 9 * (end - start), -15)
        path = f"M{_left(steps[start])} {top + 4}C{bow} {top} {bow} {bottom} {_left(steps[end])} {bottom - 4}"
    return tag("path", d=path, class_="edge")


def _cut(text: str, letters: int) -> str:
    """The end is kept, since the paths of a model's layers start alike."""
    text = printable(text)
    return text if len(text) <= letters else "…" + re.sub(r"^[^./]{0,12}[./]", "", text[-letters:], count=1)


def _box(step: Step, place: int, slowest: float) -> Element:
    left, right = _left(step), _MARGIN + _BOX_WIDTH
    details = filter(None, (f"{place}: {step.name}", step.layer, step.result, ", ".join(step.sources), step.scope))
    kind = step.name.removeprefix("fused_").replace("_", " ") if step.layer else step.result
    box = tag(
        "g",
        tag("title", "\n".join(textwrap.fill(printable(line), 100) for line in details)),
        tag("rect", x=left, y=1, width=right - left, height=_BOX_HEIGHT, rx=6),
        tag("text", _cut(step.layer or step.name, _NAME_LETTERS), x=left + 9, y=18),
        tag(
            "text",
            textwrap.shorten(kind, _KIND_LETTERS, placeholder="…"),
            x=right - 9,
            y=18,
            text_anchor="end",
            class_="quiet",
        ),
        class_=step.role,
        transform=f"translate(0 {place * _ROW})",
    )
    if step.seconds is not None and slowest:
        length = _BAR * step.seconds / slowest
        box.append(tag("rect", x=right + 8, y=9, width=length, height=10, class_="bar"))
        box.append(tag("text", format_duration(step.seconds), x=right + 13 + length, y=18, class_="quiet"))
    return box


def draw_arena(part: Inspection) -> Element:
    across, up = _PLOT_WIDTH / len(part.steps), _PLOT_HEIGHT / max(part.arena_bytes, 1)
    blocks = [
        tag(
            "rect",
            tag(
                "title",
                f"{format_bytes(block.size)} from {printable(part.steps[block.first].name)}, step {block.first}",
            ),
            x=_AXIS + block.first * across,
            y=_PLOT_HEIGHT + 6 - (block.offset + block.size) * up,
            width=(block.last - block.first + 1) * across,
            height=block.size * up,
            class_="tenant",
        )
        for block in part.allocations
    ]
    bottom, right = _PLOT_HEIGHT + 6, _AXIS + _PLOT_WIDTH
    labels = [
        tag("text", format_bytes(part.arena_bytes), x=_AXIS - 6, y=14, text_anchor="end", class_="quiet"),
        tag("text", "0", x=_AXIS - 6, y=bottom, text_anchor="end", class_="quiet"),
        tag("text", "first step", x=_AXIS, y=bottom + 16, class_="quiet"),
        tag("text", "last step", x=right, y=bottom + 16, text_anchor="end", class_="quiet"),
    ]
    frame = tag("path", d=f"M{_AXIS} 6V{bottom}H{right}", class_="axis")
    size = f"0 0 {right + 2} {bottom + 22}"
    return tag("svg", *blocks, frame, *labels, viewBox=size, class_="arena", role="img", aria_label="The arena")
