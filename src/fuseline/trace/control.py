"""Branches and loops whose bodies are Python functions over tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuseline.errors import FuselineError, OperandError, RunError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, Symbol
from fuseline.ir.graph import Block
from fuseline.ir.types import BOOL, INT64, TensorType
from fuseline.prims.control import IF, LOOP
from fuseline.trace.context import current
from fuseline.trace.movement import full, reshape
from fuseline.trace.sizes import holds, known_dims
from fuseline.trace.tensor import Operand, Tensor, as_tensor, cast

Branch = Callable[[], Sequence[Tensor]]
Body = Callable[[Tensor, list[Tensor]], tuple["Tensor | None", Sequence[Tensor], Sequence[Tensor]]]


class IrregularControlFlow(UnsupportedError):
    """Branches or iterations disagree on a result's rank or dtype, which native code cannot follow."""


def _flag(x: Operand) -> Tensor:
    return reshape(cast(as_tensor(x, BOOL), BOOL), ())


def _symbols_bound_in(block: Block) -> set[Symbol]:
    return {symbol for node in block.walk() for symbol in node.attrs.get("symbols", ())}


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor], what: str) -> None:
    if [(x.dtype, x.rank) for x in first] != [(x.dtype, x.rank) for x in second]:
        raise IrregularControlFlow(f"{what} differ in rank or dtype: {list(first)} and {list(second)}")


def cond(condition: Operand, if_true: Branch, if_false: Branch) -> list[Tensor]:
    """The results of one branch. A condition that follows from shapes picks its branch now, under a guard."""
    trace, condition = current(), _flag(condition)
    known = known_dims(condition)
    if known is not None and (answer := holds(known[0])) is not None:
        return list(if_true() if answer else if_false())
    blocks, outcomes = (Block(), Block()), list[list[Tensor] | FuselineError]()
    try:
        for block, branch in zip(blocks, (if_true, if_false), strict=True):
            with trace.at(block.end):
                try:
                    outcomes.append([Tensor(x.value) for x in branch()])
                except (OperandError, RunError) as error:  # A branch that is invalid for these types may never run.
                    trace.check(0, str(error).replace("{", "{{").replace("}", "}}"))
                    outcomes.append(error)
        valid = [outcome for outcome in outcomes if isinstance(outcome, list)]
        if not valid:
            raise OperandError(f"neither branch can run: {outcomes[0]}; {outcomes[1]}")
        _require_alike(valid[0], valid[-1], "the branches' results")
    except BaseException:
        for block in blocks:
            block.clear()
        raise
    inner = _symbols_bound_in(blocks[0]) | _symbols_bound_in(blocks[1])
    symbols: list[Symbol] = []
    types = [
        TensorType(a.dtype, _join(a.shape, b.shape, inner, symbols)) for a, b in zip(valid[0], valid[-1], strict=True)
    ]
    node = trace.insert(IF, [condition.value], types, {"symbols": tuple(symbols)})
    for block, outcome in zip(blocks, outcomes, strict=True):
        if not isinstance(outcome, list):
            with trace.at(block.end):
                outcome = [full([0 if n in symbols else n for n in x.shape], 0, x.dtype) for x in node.outputs]
        node.add_block(block).outputs = [x.value for x in outcome]
    return [Tensor(value) for value in node.outputs]


def _join(a: Shape, b: Shape, inner: set[Symbol], symbols: list[Symbol]) -> Shape:
    """A shape that covers both. A size that differs, or that uses `inner` symbols, becomes a new one in `symbols`."""
    joined: list[Dim] = []
    for first, second in zip(a, b, strict=True):
        if first != second or dims.symbols_of(first) & inner:
            first = current().symbol("size")
            symbols.append(first)
        joined.append(first)
    return tuple(joined)


def loop(
    limit: Operand | None, proceed: Operand | None, initial: Sequence[Tensor], body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `body(iteration, carried) -> (proceed, carried, rows)`. Gives the last carried values and the stacked rows.

    None for `limit` or `proceed` means that it never ends the loop. The body is traced again, with a symbol for the
    size, whenever a carried value turns out to change size; so it must have no effect but the nodes that it makes.
    """
    trace, initial = current(), [Tensor(x.value) for x in initial]
    limit = reshape(cast(as_tensor(2**63 - 1 if limit is None else limit, INT64), INT64), ())
    proceed = _flag(True if proceed is None else proceed)
    shapes, symbols = [x.shape for x in initial], list[Symbol]()
    while True:
        block = Block()
        iteration = Tensor(block.add_input(TensorType(INT64, ())))
        carried = [
            Tensor(block.add_input(TensorType(x.dtype, shape))) for x, shape in zip(initial, shapes, strict=True)
        ]
        try:
            with trace.at(block.end):
                again, updated, rows = body(iteration, carried)
                again = _flag(True if again is None else again)
                block.outputs = [x.value for x in (again, *updated, *rows)]
            _require_alike(initial, updated, "a loop's carried values")
        except BaseException:
            block.clear()
            raise
        changing = len(symbols)
        for place, (shape, x) in enumerate(zip(shapes, updated, strict=True)):
            settled = tuple(old if old in symbols else new for old, new in zip(shape, x.shape, strict=True))
            shapes[place] = _join(shape, settled, set(), symbols)
        if len(symbols) == changing:
            break
        block.clear()
    inner = _symbols_bound_in(block) | set(symbols)
    known = known_dims(limit) if known_dims(proceed) == known_dims(again) == (1,) else None
    trips = dims.maximum(known[0], 0) if known else trace.symbol("trips")
    if not known and rows:
        symbols.append(trips)  # type: ignore[arg-type]
    types = [value.type for value in block.inputs[1:]]
    types += [TensorType(x.dtype, (trips, *_join(x.shape, x.shape, inner, symbols))) for x in rows]
    node = trace.insert(LOOP, [x.value for x in (limit, proceed, *initial)], types, {"symbols": tuple(symbols)})
    node.add_block(block)
    results = [Tensor(value) for value in node.outputs]
    return results[: len(initial)], results[len(initial) :]
