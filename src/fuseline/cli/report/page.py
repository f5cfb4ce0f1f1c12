"""One HTML page that needs no other file, no network and no script."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from fuseline.cli.report.findings import Findings, printable
from fuseline.cli.report.markup import tag
from fuseline.cli.report.pictures import draw_arena, draw_graph
from fuseline.cli.support.timing import format_duration
from fuseline.inspect.inspection import Inspection


def render(findings: Findings) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{printable(findings.name)} in Fuseline"),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    facts = [
        tag("div", tag("dt", title), *(tag("dd", printable(line)) for line in lines))
        for title, lines in findings.totals().items()
    ]
    body = tag("body", tag("h1", printable(findings.name)), tag("dl", *facts))
    for number, part in enumerate(findings.parts, 1):
        if len(findings.parts) > 1:
            body.append(tag("h1", f"Native call {number} of {len(findings.parts)}"))
        body.extend(_sections(part))
    text = tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!DOCTYPE html>\n{text}\n".encode(errors="backslashreplace")


def _sections(part: Inspection) -> Iterator[Element]:
    yield _times(part)
    graph = _section("Fused graph", "In the order that it runs.", tag("div", draw_graph(part), class_="tall"))
    arena = _section("Arena over time", "Each block is a tensor, for as long as it is needed.", draw_arena(part))
    assumed = tag("pre", "\n".join(map(printable, part.guards)) or "none", class_="guards")
    guards = _section("Guards", "A call that breaks one is compiled again.", assumed)
    yield tag("div", graph, tag("div", arena, guards), class_="columns")
    snapshots = []
    for snapshot in part.snapshots:
        took = "" if snapshot.seconds is None else f", {format_duration(snapshot.seconds)}"
        remark = tag("span", f"{snapshot.nodes:,} nodes{took}", class_="quiet")
        snapshots.append(tag("details", tag("summary", f"{snapshot.name} ", remark), tag("pre", snapshot.text)))
    yield _section("IR after each pass", "", *snapshots)


def _section(title: str, remark: str, *content: Element) -> Element:
    return tag("section", tag("h2", f"{title} ", tag("span", remark, class_="quiet")), *content)


def _times(part: Inspection) -> Element:
    total = sum(kernel.seconds or 0 for kernel in part.kernels)
    rows = [tag("tr", *(tag("th", title) for title in ("layer", "operators", "result", "time", "share", "GFLOP/s")))]
    for kernel in sorted(part.kernels, key=lambda kernel: -(kernel.seconds or 0)):
        seconds, sources = kernel.seconds or 0, ", ".join(source.rpartition("::")[2] for source in kernel.sources)
        figures = (
            format_duration(seconds),
            f"{seconds / total:.1%}" if total else "",
            f"{kernel.flops / seconds / 1e9:.1f}" if kernel.flops and seconds else "",
        )
        words = (
            tag("td", printable(kernel.layer), title=printable(kernel.scope)),
            tag("td", printable(sources), title=printable(kernel.name)),
            tag("td", kernel.result, class_="quiet"),
        )
        rows.append(tag("tr", *words, *(tag("td", figure) for figure in figures)))
    table = tag("div", tag("table", *rows), class_="short")
    return _section("Time per kernel", f"{format_duration(total)} in all.", table)
