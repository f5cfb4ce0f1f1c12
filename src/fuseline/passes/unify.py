"""Using what the guards say: sizes that a guard makes equal are written alike from then on."""

from __future__ import annotations

from fuseline.ir import dims
from fuseline.ir.dims import Application, Atom, Dim, Expr, Symbol
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import TensorType


def unify_sizes(graph: Graph) -> None:
    shape_symbols = {size for value in graph.inputs for size in value.shape if isinstance(size, Symbol)}
    guards = [node for node in graph.nodes if node.kind == "fsl::guard"]
    symbols: dict[Expr, Dim] = {}
    for guard in guards:
        condition = dims.substitute(guard.attrs["condition"], symbols)
        for old, new in _equations(condition):
            if (
                old in shape_symbols
                and dims.symbols_of(new) <= shape_symbols - {old}
                and _is_plain(new)
                and _is_no_looser(new, old)
            ):
                symbols = {symbol: dims.substitute(size, {old: new}) for symbol, size in symbols.items()} | {old: new}
                break
    # The entry tests an input's sizes against its type, so a guard that only equated two of them is now spent.
    calls: dict[Expr, Dim] = {}
    kept: set[Dim] = {1}
    for guard in guards:
        condition = guard.attrs["condition"] = dims.substitute(guard.attrs["condition"], symbols)
        if condition in kept:
            guard.erase()
        kept.add(condition)
        calls.update(
            (old, new) for old, new in _equations(condition) if isinstance(old, Application) and _is_plain(new)
        )
    if symbols or calls:
        _rewrite_sizes(graph, symbols, calls)


def _equations(condition: Dim) -> list[tuple[Atom, Dim]]:
    if not isinstance(condition, Application) or condition.function != "==":
        return []
    sides = (condition.right, condition.left), (condition.left, condition.right)
    return [(old, new) for old, new in sides if isinstance(old, Atom)]


def _is_no_looser(new: Dim, old: Atom) -> bool:
    """Replacing a symbol must not lose a bound that was put on it."""
    return old.interval[1] == dims.LARGEST_SIZE or dims.interval(new)[1] <= old.interval[1]


def _is_plain(size: Dim) -> bool:
    return all(isinstance(atom, Symbol) for monomial in dims.terms_of(size) for atom in monomial)


def _rewrite_sizes(graph: Graph, symbols: dict[Expr, Dim], calls: dict[Expr, Dim]) -> None:
    known: dict[Expr, Dim] = {}

    def change(size: Expr) -> Dim:
        if size not in known:
            known[size] = dims.substitute(dims.substitute(size, symbols), calls)
        return known[size]

    def retype(value: Value) -> None:
        value.type = TensorType(value.dtype, dims.map_dims(value.shape, change))

    for value in graph.inputs:
        value.type = TensorType(value.dtype, tuple(dims.substitute(size, symbols) for size in value.shape))
    for node in graph.walk():
        if node.kind != "fsl::guard":
            node.attrs = {name: dims.map_dims(attribute, change) for name, attribute in node.attrs.items()}
        for value in (*node.outputs, *(value for block in node.blocks for value in block.inputs)):
            retype(value)
