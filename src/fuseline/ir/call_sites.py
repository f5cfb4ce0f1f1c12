"""One use of a custom operator: how it is called, and what its results must be."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuseline.errors import RunError
from fuseline.ir import registry
from fuseline.ir.custom import RUN, CustomOperator
from fuseline.ir.graph import Node
from fuseline.ir.objects import Item
from fuseline.ir.printer import describe
from fuseline.ir.types import DType

_BOOKKEEPING = (registry.VERSION, registry.KEYWORDS, RUN, "overload", "autocast")


@dataclass(frozen=True, eq=False)
class CallSite:
    """`label` names the node in messages.

    In native code, `operands` turns the arrays that are passed into one item for each of the node's inputs.
    `inputs` and `outputs` are the dtype and rank of each such array and of each result.
    """

    operator: CustomOperator
    label: str
    keywords: tuple[str, ...]
    attributes: Mapping[str, Any]
    operands: Callable[[Sequence[Item]], Sequence[Item]] = list
    inputs: Sequence[tuple[DType, int]] = ()
    outputs: Sequence[tuple[DType, int]] = ()

    @classmethod
    def of(cls, operator: CustomOperator, node: Node) -> CallSite:
        if node.subgraph is not None:
            return cls(operator, f"the back end's {operator.name} ({describe(node)})", (), {})
        attributes = {name: value for name, value in node.attrs.items() if name not in _BOOKKEEPING}
        return cls(operator, describe(node), tuple(node.attrs.get(registry.KEYWORDS, ())), attributes)

    def call_python(self, operands: Sequence[Item]) -> Any:
        named, count = self.attributes, len(operands) - len(self.keywords)
        if self.keywords:
            named, operands = {**named, **dict(zip(self.keywords, operands[count:], strict=True))}, operands[:count]
        start = time.perf_counter()
        try:
            return self.operator.function(*operands, **named)
        except Exception as error:  # The function is the user's own code, and may raise anything.
            raise RunError(f"{self.label} raised {type(error).__name__}: {error}") from error
        finally:
            self.operator.tally.add(time.perf_counter() - start)

    def as_results(self, returned: Any, count: int) -> Sequence[Any]:
        results = returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)
        if len(results) != count:
            raise RunError(f"{self.label} must give {count} result{'s' * (count != 1)}, but gave {len(results)}")
        return results

    def as_array(self, result: Any, dtype: DType | None, shape: Sequence[Any] | None) -> Any:
        """`result`, which must have this dtype and shape wherever they are not None."""
        if type(result) is not np.ndarray:
            try:
                result = np.asarray(result.__array__())
            except (AttributeError, TypeError, RuntimeError) as error:
                raise RunError(f"{self.label} must give an array, but gave a {type(result).__name__}") from error
        if result.shape == shape and result.dtype == dtype:
            return result
        sizes = result.shape if shape is None else shape
        fits = len(sizes) == result.ndim and all(a in (None, b) for a, b in zip(sizes, result.shape, strict=True))
        if not fits or (dtype is not None and result.dtype != dtype):
            wanted = (
                f"{result.dtype if dtype is None else dtype}[{', '.join(str('*' if n is None else n) for n in sizes)}]"
            )
            raise RunError(f"{self.label} must give {wanted}, but gave {result.dtype}{list(result.shape)}")
        return result


def read_only(array: Item) -> Item:
    view = array.view()
    view.flags.writeable = False
    return view
