"""Standard operators that Fuseline cannot compile, run by ONNX's reference evaluator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.interrupts import whole_imports
from fuseline.ir import registry
from fuseline.ir.graph import Block, Node
from fuseline.ir.objects import Item
from fuseline.lower.evaluator import unknown_operators
from fuseline.lower.state import State
from fuseline.ops.strings.define import holds_strings
from fuseline.runtime.host.fallback import Fallback
from fuseline.runtime.session import Session


class OnnxFallback(Fallback):
    runtime = "ONNX's reference evaluator"

    def __init__(self, session: Session, state: State) -> None:
        super().__init__(session, state)
        self._evaluator = functools.cache(whole_imports()(_make_evaluator))

    def check(self, graph: Block) -> None:
        missing = sorted(unknown_operators(graph.walk(), self._session.operators))
        able = {node.kind for node in graph.walk() if node.kind in missing and self._evaluator(node)}
        if missing and (self._session.strict or able != set(missing)):
            names = missing if self._session.strict else sorted(set(missing) - able)
            hint = f". Without strict mode they would run in {self.runtime}" * (able == set(missing))
            raise UnsupportedError(f"the model uses operators that Fuseline cannot run: {', '.join(names)}{hint}")

    def _find(self, node: Node, args: list[Item], cause: UnsupportedError) -> Callable[[], Sequence[Item]]:
        """An operator that Fuseline has, and refuses for these operands, falls back only if they are strings."""
        evaluator = self._evaluator(node) if registry.operator_of(node) is None or _has_strings(node, args) else None
        if evaluator is None:
            raise cause
        if self._session.strict:
            raise UnsupportedError(f"{cause}. Without strict mode it would run in {self.runtime}")

        def run() -> list[Item]:
            try:
                results = evaluator(args)
            except Exception as error:  # The evaluator has no error class of its own.
                raise RunError(f"it failed in {self.runtime}: {error.__cause__ or error}") from error
            return [_typed(node, args, place, np.asarray(x)) for place, x in enumerate(results[: len(node.outputs)])]

        return run


def _has_strings(node: Node, args: Sequence[Item]) -> bool:
    return any(map(holds_strings, (*args, node.attrs.get("value"))))


def _schema(node: Node) -> Any:
    """None unless `node` is a standard operator."""
    from onnx import defs

    domain, _, name = node.kind.partition("::")
    domain, opset = "" if domain == "onnx" else domain, node.attrs.get(registry.VERSION)
    return defs.get_schema(name, opset, domain) if opset is not None and defs.has(name, opset, domain) else None


def _make_evaluator(node: Node) -> Callable[[Sequence[Any]], list[Any]] | None:
    """None unless `node` is a standard operator that the reference evaluator implements."""
    from onnx import helper, numpy_helper

    if node.blocks or (schema := _schema(node)) is None:
        return None
    from onnx.reference import ReferenceEvaluator

    inputs = [f"input{place}" for place in range(len(node.inputs))]
    outputs = [f"output{place}" for place in range(max(len(node.outputs), schema.min_output))]
    proto = helper.make_node(schema.name, inputs, outputs, domain=schema.domain)
    attrs = node.attrs
    try:
        for key in attrs.keys() - {registry.VERSION}:
            value = numpy_helper.from_array(attrs[key]) if isinstance(attrs[key], np.ndarray) else attrs[key]
            kind: Any = int(schema.attributes[key].type)
            proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        evaluator: Any = ReferenceEvaluator(proto, opsets={schema.domain: node.attrs[registry.VERSION]})
    except (RuntimeError, TypeError, ValueError, LookupError):
        return None

    def evaluate(args: Sequence[Any]) -> list[Any]:
        return list(evaluator.run(None, dict(zip(inputs, args, strict=True))))

    return evaluate


def _typed(node: Node, args: Sequence[Any], place: int, result: np.ndarray) -> np.ndarray:
    """`result` in a dtype that the schema allows. Surplus precision is rounded off; any other mismatch is refused."""
    from onnx import TensorProto, helper

    schema = _schema(node)
    formal = schema.outputs[min(place, len(schema.outputs) - 1)]
    pairs = zip(schema.inputs, args, strict=False)
    allowed = [x.dtype for port, x in pairs if port.type_str == formal.type_str and isinstance(x, np.ndarray)]
    if not allowed or not formal.is_homogeneous:
        names = [text.removeprefix("tensor(")[:-1].upper() for text in formal.types if text.startswith("tensor(")]
        allowed = [helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name)) for name in sorted(names)]
    result = result.astype(object) if result.dtype.kind == "U" else result
    if result.dtype in allowed:
        return result
    if len(set(allowed)) == 1 and result.dtype.kind == allowed[0].kind and np.can_cast(allowed[0], result.dtype):
        return result.astype(allowed[0])
    wanted = " or ".join(map(str, dict.fromkeys(allowed))) or formal.type_str
    raise UnsupportedError(f"ONNX's reference evaluator gives {formal.name} as {result.dtype}, but it must be {wanted}")
