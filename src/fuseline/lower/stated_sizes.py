"""What a size in a source graph's type comes to in one call."""

from __future__ import annotations

from collections.abc import Mapping

from fuseline.ir import dims
from fuseline.ir.dims import Application, Dim, Expr, Symbol
from fuseline.ir.graph import Value
from fuseline.ir.objects import Item


def actual_size(stated: Dim | None, env: Mapping[Value, Item]) -> Dim | None:
    """The first value whose type has a symbol gives it its meaning. None where no value at hand does."""
    if not isinstance(stated, Expr):
        return stated
    for value, item in env.items():
        shape = getattr(value.type, "shape", None) or ()
        if stated in shape and len(getattr(item, "shape", ())) == len(shape):
            found: Dim = item.shape[shape.index(stated)]
            return found
    if isinstance(stated, Symbol):
        return None
    if isinstance(stated, Application):
        left, right = actual_size(stated.left, env), actual_size(stated.right, env)
        return None if left is None or right is None else dims.FUNCTIONS[stated.function](left, right)
    total: Dim = 0
    for atoms, scale in stated.terms.items():
        factors = [size for atom in atoms if (size := actual_size(atom, env)) is not None]
        if len(factors) < len(atoms):
            return None
        total += scale * dims.product(factors)
    return total
