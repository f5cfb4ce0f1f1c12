"""Standard operators that Fuseline cannot compile, run by ONNX's reference evaluator."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.graph import Block, Node
from fuseline.lower.onnx import unsupported
from fuseline.runtime.session import Session


class Fallback:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._evaluators: dict[Node, Any] = {}

    def check(self, graph: Block) -> None:
        """Refuse a graph with operators that may not, or cannot, fall back. All of them are named at once."""
        missing = unsupported(graph)
        if not missing:
            return
        able = {node.kind for node in graph.walk() if node.kind in missing and self._evaluator(node)}
        if self._session.strict or able != set(missing):
            names = missing if self._session.strict else sorted(set(missing) - able)
            hint = ". Without strict mode they would run in ONNX's reference evaluator" * (able == set(missing))
            raise UnsupportedError(f"the model uses operators that Fuseline cannot run: {', '.join(names)}{hint}")

    def run(self, node: Node, args: Sequence[Any], reason: str) -> list[Any]:
        evaluator, stats = self._evaluator(node), self._session.stats
        if evaluator is None:
            raise UnsupportedError(reason)
        if self._session.strict:
            raise UnsupportedError(f"{reason}. Without strict mode it would run in ONNX's reference evaluator")
        if node.kind not in stats.fallback_ops:
            stats.fallback_ops.append(node.kind)
            where = "in ONNX's reference evaluator, outside Fuseline's generated code"
            warnings.warn(f"{node.kind} runs {where}: {reason}", stacklevel=2)
        try:
            results = evaluator.run(None, {f"input{place}": x for place, x in enumerate(args)})
        except Exception as error:  # The evaluator has no error class of its own.
            raise RunError(f"it failed in ONNX's reference evaluator: {error.__cause__ or error}") from error
        return [x.astype(object) if x.dtype.kind == "U" else x for x in map(np.asarray, results)]

    def _evaluator(self, node: Node) -> Any:
        if node not in self._evaluators:
            self._evaluators[node] = _make_evaluator(node)
        return self._evaluators[node]


def _make_evaluator(node: Node) -> Any:
    """None unless `node` is a standard operator that the reference evaluator implements."""
    from onnx import defs, helper, numpy_helper

    domain, _, name = node.kind.partition("::")
    domain, opset = "" if domain == "onnx" else domain, node.attrs.get(registry.VERSION)
    if opset is None or node.blocks or not defs.has(name, opset, domain):
        return None
    from onnx.reference import ReferenceEvaluator

    declared: Any = defs.get_schema(name, opset, domain).attributes
    inputs = [f"input{place}" for place in range(len(node.inputs))]
    proto = helper.make_node(name, inputs, [f"output{place}" for place in range(len(node.outputs))], domain=domain)
    try:
        for key in node.attrs.keys() - {registry.VERSION}:
            value = node.attrs[key]
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            kind: Any = int(declared[key].type)
            proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        return ReferenceEvaluator(proto, opsets={domain: opset})
    except (RuntimeError, TypeError, ValueError, LookupError):
        return None
