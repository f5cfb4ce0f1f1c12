"""Apply rewrite rules and passes to a model's graph, and print it as IR text or save the model.

With --shape the graph is first profiled for such inputs, so that every tensor has its type.

The pass 'guards' takes any graph. The compiler's own passes take primitives, so the graph is lowered to those before
the first of them, or where you name 'lower'.

example:
  fuseline opt model.pt --rewrite conv_to_conv2d.rule.ir --passes guards
  fuseline opt model.pt --shape x=1x3x224x224 --rewrite my_conv.rule.ir -o rewritten.fsl
  fuseline opt model.onnx --passes cse,simplify,fuse
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fuseline.cli.support import options, rewriting
from fuseline.cli.support.progress import progress
from fuseline.cli.support.samples import make_inputs
from fuseline.errors import FormatError, FuselineError
from fuseline.export.examples import declared_dynamic
from fuseline.formats import Source
from fuseline.ir import Graph, Rule, rewrite
from fuseline.ir.constants import is_elided
from fuseline.ir.graph import PRIMITIVE
from fuseline.ir.rules import parse_rules
from fuseline.ir.verifier import verify
from fuseline.passes.guards import eliminate_guards
from fuseline.runtime.loading import read_source, runner_for
from fuseline.runtime.model import inputs_of, model_of, primitives_of
from fuseline.runtime.session import Session

_GUARDS = "guards"  # The one pass that also understands a source graph.
_LOWER = "lower"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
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
    options.add_shape(parser, help="an input's shape to profile or lower for")
    parser.add_argument("-o", "--output", metavar="OUT.fsl", type=Path, help="save the model here, with its weights")


def run(args: argparse.Namespace) -> None:
    names = [name.strip() for names in args.passes for name in names.split(",") if name.strip()]
    passes = [(name, _find_pass(name)) for name in names]
    rules = [rule for path in args.rewrite for rule in _read_rules(path)]
    lowers = any(name != _GUARDS for name in names)
    if args.output and lowers:
        raise FuselineError("a saved model holds source operators, so -o takes no pass but 'guards'")
    with progress("optimising"):
        source = read_source(args.model)
        verify(source.graph, types=False)
        profiles = args.shape and not _is_primitive(source.graph) and (rules or not lowers)
        if profiles or args.output:
            model = rewriting.Rewriting(source, rules, [apply for _, apply in passes if not lowers])
            graph = model.for_shapes(args.shape) if profiles else model.for_any_call()
            source = replace(source, graph=graph)
        else:
            for rule in rules:
                rewrite(source.graph, rule)
        if args.output:
            report = model.save(args.output)
        else:
            report = str(source.graph if profiles and not lowers else _optimised(source, passes, args.shape))
    print(report, end="")


def _is_primitive(graph: Graph) -> bool:
    return all(node.kind.startswith(PRIMITIVE) for node in graph.walk())


def _optimised(source: Source, passes: list[tuple[str, Callable[[Graph], object]]], shapes: list[str]) -> Graph:
    graph = source.graph
    for name, apply in passes:
        if name != _GUARDS:
            if elided := next(filter(is_elided, graph.walk()), None):
                raise FormatError(f"the pass '{name}' needs the value of {elided.output}, which the text leaves out")
            if not _is_primitive(graph):
                graph = _lower(source, shapes)
            verify(graph)
        apply(graph)
    return graph


def _find_pass(name: str) -> Callable[[Graph], object]:
    if name == _GUARDS:
        return eliminate_guards
    if name == _LOWER:
        return lambda graph: None
    from fuseline.cpu.backend import CpuBackend
    from fuseline.target import host_target

    backend = CpuBackend(host_target(), threads=1)
    passes = {step.name: step.run for step in backend.passes}
    if name not in passes:
        raise FuselineError(f"there is no pass '{name}'; choose from {', '.join((_GUARDS, _LOWER, *passes))}")
    return lambda graph: passes[name](graph, backend)


def _read_rules(path: Path) -> list[Rule]:
    try:
        return parse_rules(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise FormatError(f"cannot read the rule '{path}': {error.strerror}") from None
    except UnicodeDecodeError:
        raise FormatError(f"cannot read the rule '{path}': its text is not UTF-8") from None


def _lower(source: Source, shapes: list[str]) -> Graph:
    """The primitives of `source.graph`, rewrites included. Without `shapes`, dynamic sizes stay so."""
    model = model_of(runner_for(Source(source.graph, source.inputs, source.outputs), Session(1, None, False)))
    ports = inputs_of(model)
    return primitives_of(model, make_inputs(ports, shapes, {}), {} if shapes else declared_dynamic(ports))
