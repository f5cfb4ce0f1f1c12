"""Apply rewrite rules and passes to a model's graph, and print it as IR text.

example:
  fuseline opt model.pt --rewrite conv_to_conv2d.rule.ir --passes guards
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from fuseline import formats
from fuseline.errors import FormatError, FuselineError, UnsupportedError
from fuseline.ir import Graph, Rule, rewrite
from fuseline.ir.graph import PRIMITIVE
from fuseline.ir.rules import parse_rules
from fuseline.ir.verifier import verify
from fuseline.passes.guards import eliminate_guards

_GUARDS = "guards"  # The one pass that also understands a source graph.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model in any format, IR text included")
    parser.add_argument(
        "--rewrite",
        metavar="RULE.ir",
        type=Path,
        action="append",
        default=[],
        help="a file that holds a pattern and then its replacement; several are applied in turn",
    )
    parser.add_argument(
        "--passes",
        metavar="NAME,...",
        action="append",
        default=[],
        help="passes to run after the rules, in this order, such as 'guards'",
    )


def run(args: argparse.Namespace) -> None:
    names = [name.strip() for names in args.passes for name in names.split(",") if name.strip()]
    passes = [(name, _find_pass(name)) for name in names]
    rules = [rule for path in args.rewrite for rule in _read_rules(path)]
    graph = formats.read_graph(args.model)
    verify(graph, types=False)
    for rule in rules:
        rewrite(graph, rule)
    for name, apply in passes:
        if name != _GUARDS:
            _require_primitives(graph, name)
        apply(graph)
    print(graph, end="")


def _find_pass(name: str) -> Callable[[Graph], object]:
    if name == _GUARDS:
        return eliminate_guards
    from fuseline.passes.pipeline import PIPELINE

    passes = {step.name: step.run for step in PIPELINE}
    if name not in passes:
        raise FuselineError(f"there is no pass '{name}'; choose from {', '.join(dict.fromkeys((_GUARDS, *passes)))}")
    return passes[name]


def _read_rules(path: Path) -> list[Rule]:
    try:
        return parse_rules(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise FormatError(f"cannot read the rule '{path}': {error.strerror}") from None
    except UnicodeDecodeError:
        raise FormatError(f"cannot read the rule '{path}': its text is not UTF-8") from None


def _require_primitives(graph: Graph, name: str) -> None:
    for node in graph.walk():
        if not node.kind.startswith(PRIMITIVE):
            raise UnsupportedError(f"the pass '{name}' works on primitives (fsl::), but the graph holds {node.kind}")
    verify(graph)
