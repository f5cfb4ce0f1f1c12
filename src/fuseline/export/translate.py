"""Rewriting primitives as `onnx::` nodes, in place."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import FuselineError
from fuseline.export import arithmetic, layers, movement  # noqa: F401  # They fill `TRANSLATIONS`.
from fuseline.export.define import TRANSLATIONS, Site, has_checks
from fuseline.ir import dims, registry
from fuseline.ir.dims import Expr, Symbol
from fuseline.ir.graph import Block, Graph, Node
from fuseline.prims.control import BIND, IF, LOOP
from fuseline.trace import Tensor
from fuseline.trace.composite import as_list

_WRITTEN_AS_THEY_ARE = frozenset(("fsl::constant", "fsl::dims", "fsl::check", BIND, IF, LOOP))


def translate(graph: Graph, opset: int) -> None:
    """Afterwards only constants, dimensions and control flow are still primitives."""
    with t.Trace(graph):
        _translate_block(graph, opset, "fsl::transpose", set())  # Transposes go last, so those around a Conv cancel.
        _translate_block(graph, opset, "", set())


def _translate_block(block: Block, opset: int, deferred: str, needed: set[Symbol]) -> None:
    """Translate every node but those of kind `deferred`. `needed` gathers the symbols that later nodes use.

    The walk goes backwards, so a translation's operands are still primitives that it can match. The primitives that it
    emits, and the nodes that it leaves unused, are visited next.
    """
    last = block.end
    while (node := last.previous) is not block.end:
        if _is_dead(node, needed):
            node.erase()
        elif node.kind in _WRITTEN_AS_THEY_ARE or node.kind == deferred or node.kind.startswith("onnx::"):
            for inner in node.blocks:
                _translate_block(inner, opset, deferred, needed)
            for attribute in node.attrs.values():
                sizes = attribute if isinstance(attribute, tuple) else (attribute,)
                needed.update(*(dims.symbols_of(size) for size in sizes if isinstance(size, Expr)))
            last = node
        else:
            _replace(node, opset)


def _is_dead(node: Node, needed: set[Symbol]) -> bool:
    if any(value.use_count for value in node.outputs) or needed.intersection(node.attrs.get("symbols", ())):
        return False
    return node.kind != "fsl::check" and not any(map(has_checks, node.blocks))


def _replace(node: Node, opset: int) -> None:
    operands, results = [Tensor(value) for value in node.inputs], None
    try:
        with t.current().at(node, node.origin):
            if node.kind in TRANSLATIONS:
                results = TRANSLATIONS[node.kind](Site(node, opset), *operands, **node.attrs)
            if results is None:
                operator = registry.find(node.kind)
                assert operator is not None and operator.lower is not None, node.kind
                results = operator.lower(*operands, **node.attrs)
    except FuselineError as error:
        error.args = (f"cannot export {node.origin or node.kind} to opset {opset}: {error}",)
        raise
    for old, new in zip(node.outputs, as_list(results), strict=True):
        old.replace_uses(new.value)
    node.erase()
