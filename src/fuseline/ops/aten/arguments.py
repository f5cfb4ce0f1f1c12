"""What an operator's annotations accept. They choose among overloads, and convert what was passed.

Besides the aliases here there are `Tensor` (real), `TorchTensor` (real or complex), `Dim`, `DType`, `str` and `None`;
and `int`, `float` and `bool`, which must be known when the model is compiled.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.registry import KEYWORDS
from fuseline.ir.types import FLOATS
from fuseline.ops.aten import dtypes
from fuseline.trace import Tensor
from fuseline.trace.views import PART_OF, Number, TorchTensor, map_tensors

Item = TypeVar("Item")


# Tensors or numbers, which arrive as tensors of the one dtype that they promote to.
Compared: TypeAlias = Tensor
Promoted: TypeAlias = Tensor  # Half precision is also widened, and the results are narrowed again.
Floating: TypeAlias = Tensor  # As `Promoted`, and integers become float32.
Complex: TypeAlias = Tensor  # The overload is chosen only if that dtype is complex.

Scalar: TypeAlias = "Tensor | Expr | float"  # A number, which may be a `Number`.
Numeric: TypeAlias = "Tensor | Expr | complex"  # Any tensor or number, as it was passed.
Ints: TypeAlias = list[int]  # One int stands for a list of it.
Sizes: TypeAlias = list[Dim]
Floats: TypeAlias = list[float]
Tensors: TypeAlias = list[Tensor]
Single: TypeAlias = list[TorchTensor]  # A list of just one.
Indices: TypeAlias = list[Tensor | None]
Nested: TypeAlias = Any  # A number, or lists of numbers to any depth.
Strided: TypeAlias = int | None  # A `torch.layout`, which must be the dense one.
Ignored: TypeAlias = object  # Anything but a tensor: a device, or a flag for another backend.


def keyword_attrs(kind: str, count: int, names: Sequence[str]) -> dict[str, Any]:
    """The attributes of a node for a call with `count` arguments in all, of which the last have `names`.

    A call leaves defaults out and IR does not, so `prod(x, 1)` takes an axis in one and a dtype in the other.
    """
    names = ["dim"] if kind == "aten::prod" and count == 2 and not names else names
    return {KEYWORDS: list(names)} if names else {}


def is_tensor(x: object) -> bool:
    return isinstance(x, TorchTensor)


def is_complex(x: object) -> bool:
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.dtype in PART_OF)


def _is_real_tensor(x: object) -> bool:
    return isinstance(x, TorchTensor) and not x.is_complex


def _is_number(x: object) -> bool:
    return isinstance(x, (int, float, Expr, Number))


def _is_nested(x: object) -> bool:
    return all(map(_is_nested, x)) if isinstance(x, list) else _is_number(x) or isinstance(x, complex)


def _is_integer(x: object) -> bool:
    return isinstance(x, (int, Expr)) or (isinstance(x, Number) and x.dtype not in FLOATS)


def _is_int(x: object) -> bool:
    return _is_integer(x) and not isinstance(x, bool)


def _to_dim(x: Any) -> Dim:
    return t.to_dims(x)[0] if isinstance(x, Tensor) else x if isinstance(x, Expr) else int(x)


def _to_int(x: Any) -> int:
    return t.specialize(_to_dim(x))


def _to_float(x: Any) -> float:
    return float(t.to_array(x) if isinstance(x, Tensor) else t.specialize(x) if isinstance(x, Expr) else x)


class _Kind(NamedTuple):
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda x: x


def _list_of(item: _Kind, or_one: bool = False) -> _Kind:
    return _Kind(
        lambda x: all(map(item.accepts, x)) if isinstance(x, list) else or_one and item.accepts(x),
        lambda x: [item.convert(element) for element in (x if isinstance(x, list) else [x])],
    )


_PROMOTING = ("Compared", "Promoted", "Floating", "Complex")
_KINDS = {
    **dict.fromkeys(("Compared", "Promoted", "Floating"), _Kind(lambda x: _is_real_tensor(x) or _is_number(x))),
    "None": _Kind(lambda x: x is None),
    "Tensor": _Kind(_is_real_tensor),
    "TorchTensor": _Kind(is_tensor),
    "Scalar": _Kind(_is_number),
    **dict.fromkeys(("Numeric", "Complex"), _Kind(lambda x: is_tensor(x) or _is_number(x) or is_complex(x))),
    "Dim": _Kind(_is_int, _to_dim),
    "int": _Kind(_is_int, _to_int),
    "float": _Kind(_is_number, _to_float),
    "bool": _Kind(_is_integer, lambda x: bool(_to_int(x))),
    "str": _Kind(lambda x: isinstance(x, str)),
    "DType": _Kind(lambda x: type(x) is int or isinstance(x, np.dtype), dtypes.from_scalar_type),
    "Ints": _list_of(_Kind(_is_int, _to_int), or_one=True),
    "Sizes": _list_of(_Kind(_is_int, _to_dim), or_one=True),
    "list[Dim]": _list_of(_Kind(_is_int, _to_dim)),
    "Floats": _list_of(_Kind(_is_number, _to_float)),
    "Tensors": _list_of(_Kind(_is_real_tensor)),
    "list[TorchTensor]": _list_of(_Kind(is_tensor)),
    "Single": _Kind(lambda x: isinstance(x, list) and len(x) == 1 and is_tensor(x[0])),
    "Indices": _list_of(_Kind(lambda x: x is None or _is_real_tensor(x))),
    "Nested": _Kind(_is_nested),
    "Strided": _Kind(lambda x: x is None or (type(x) is int and x == 0)),
    "Ignored": _Kind(lambda x: not is_tensor(x)),
}


class Parameters:
    """The parameters of one overload. `*args` and `**kwargs` may only be `Ignored`.

    Keyword-only parameters may come by position if all of them do, as in IR. Only that tells `arange(start, end)` from
    `arange(end, dtype)`, since a dtype is an int.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._is_open = len(named) < len(parameters)
        self._kinds = {p.name: p.annotation.split(" | ") for p in named}
        self._required = {p.name for p in named if p.default is p.empty}
        self._positional = sum(p.kind != p.KEYWORD_ONLY for p in named)
        self.names = list(self._kinds)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The arguments by name, or None where there are too many or too few."""
        if self._positional < len(args) < len(self.names):
            return None
        bound, extra = dict(zip(self.names, args, strict=False)), list(args[len(self.names) :])
        for name, value in kwargs.items():
            name = self.names[0] if name in ("self", "input") and name not in self._kinds else name
            if name in bound:
                return None
            if name in self._kinds:
                bound[name] = value
            else:
                extra.append(value)
        if extra and (not self._is_open or any(map(is_tensor, extra))):
            return None
        return bound if self._required <= bound.keys() else None

    def accepts(self, bound: Mapping[str, Any]) -> bool:
        kinds = {name: self._kind_of(name, value) for name, value in bound.items()}
        wanted_complex = [bound[name] for name, kind in kinds.items() if kind == "Complex"]
        return all(kinds.values()) and (not wanted_complex or any(map(is_complex, wanted_complex)))

    def takes_tensors(self, positions: Sequence[bool]) -> bool:
        """Whether this many arguments fit, with tensors at just the positions that are true."""
        if len(positions) < len(self._required) or any(positions[len(self.names) :]):
            return False
        allowed = {*_PROMOTING, "Tensor", "TorchTensor", "Numeric"}
        kinds = zip(self._kinds.values(), positions, strict=False)
        return all(allowed.intersection(names) for names, is_one in kinds if is_one)

    def _kind_of(self, name: str, value: Any) -> str | None:
        return next((kind for kind in self._kinds[name] if _KINDS[kind].accepts(value)), None)

    def promoted(self, bound: Mapping[str, Any]) -> list[str]:
        return [name for name, value in bound.items() if self._kind_of(name, value) in _PROMOTING]

    def call(self, function: Callable[..., Any], bound: Mapping[str, Any]) -> Any:
        kinds = {name: str(self._kind_of(name, value)) for name, value in bound.items()}
        converted = {name: _KINDS[kinds[name]].convert(value) for name, value in bound.items()}
        promoted = [name for name in bound if kinds[name] in _PROMOTING]
        if not promoted:
            return function(**converted)
        dtype = dtypes.result_type(*(bound[name] for name in promoted))
        dtype = dtypes.floating(dtype) if "Floating" in kinds.values() else dtype
        wide = dtype if "Compared" in kinds.values() else dtypes.widened(dtype)
        converted.update((name, dtypes.convert(bound[name], wide)) for name in promoted)
        return map_tensors(function(**converted), lambda y: t.cast(y, dtype) if dtype != y.dtype == wide else y)


def axis_of(x: Tensor, dim: int) -> int:
    """`dim` counted from the front. A tensor of rank 0 passes for one of rank 1."""
    return t.normalize_axis(dim, max(x.rank, 1))


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.rank else t.reshape(x, [1])


def per_axis(values: Sequence[Any], count: int) -> list[Any]:
    """A value for each of `count` axes, where a single one stands for all."""
    if len(values) not in (1, count):
        raise OperandError(f"expected 1 or {count} values, but got {list(values)}")
    return list(values) * (count // len(values))
