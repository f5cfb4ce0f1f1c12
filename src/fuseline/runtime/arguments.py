"""A call's arguments: matched to the model's inputs, made arrays, and checked against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import InputError, UnsupportedError
from fuseline.formats.source import Port
from fuseline.ir.objects import CPU, Item, map_leaves, named_tuple
from fuseline.ir.types import (
    BOOL,
    BOOLEAN,
    FLOAT,
    FLOATS,
    INT,
    INTEGERS,
    NATIVE_DTYPES,
    NONE,
    STRING,
    DictType,
    ListType,
    NamedType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
)
from fuseline.runtime.tensors import from_torch, is_torch_tensor

if TYPE_CHECKING:
    from fuseline.prims.define import Array


_ACCEPTED: dict[Type, tuple[type, ...]] = {
    INT: (int,),
    FLOAT: (float, int),
    BOOLEAN: (bool, int),
    STRING: (str,),
}


def split_examples(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Example inputs are a tuple or list by position, a dictionary by name, or the only input itself."""
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return tuple(examples) if isinstance(examples, (tuple, list)) else (examples,), {}


def match_arguments(ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One argument for each port, in order."""
    names = [port.name for port in ports]
    takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
    if len(positional) > len(names):
        raise InputError(f"{len(positional)} inputs were given, but {takes}")
    given = dict(zip(names, positional, strict=False))
    for name, value in named.items():
        if name in given or name not in names:
            raise InputError(
                f"input '{name}' was given twice" if name in given else f"there is no input '{name}': {takes}"
            )
        given[name] = value
    if missing := [repr(port.name) for port in ports if port.name not in given and "optional" not in port.containers]:
        raise InputError(f"missing input{'s' * (len(missing) > 1)} {', '.join(missing)}: {takes}")
    return [given.get(name) for name in names]


def as_array(value: Any, port: Port) -> Array:
    """An array keeps its dtype. Python's numbers, which have none, take the port's if that loses nothing but digits."""
    if is_torch_tensor(value):
        return from_torch(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"input '{port.name}' is not an array: {error}") from None
    if array.dtype == object:
        raise InputError(f"input '{port.name}' must be an array of numbers, not {type(value).__name__}")
    if port.dtype is None or not isinstance(value, (int, float, list, tuple)) or isinstance(value, np.generic):
        return array
    if array.dtype in NATIVE_DTYPES and port.dtype in FLOATS | INTEGERS | {BOOL}:
        with np.errstate(all="ignore"):
            converted = array.astype(port.dtype)
        return converted if port.dtype in FLOATS or np.array_equal(converted, array) else array
    return array


def check_against(port: Port, array: Array) -> None:
    if port.dtype is not None and array.dtype != port.dtype:
        raise InputError(
            f"input '{port.name}' has dtype {array.dtype}, but the model takes {port.dtype}. "
            f"Convert it with .astype('{port.dtype}')"
        )
    if port.shape is None or _fits(array.shape, port.shape):
        return
    shape, hint = array.shape, ""
    if len(shape) > 2 and _fits((shape[0], shape[-1], *shape[1:-1]), port.shape):
        hint = " Is it channels-last?"
    elif _fits((1, *shape), port.shape):
        hint = " Does it lack a batch axis?"
    declared = ", ".join("?" if size is None else str(size) for size in port.shape)
    raise InputError(f"input '{port.name}' has shape {shape}, but the model takes ({declared}).{hint}")


def _fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(size == wanted or not isinstance(wanted, int) for size, wanted in pairs)


class ArgumentReader:
    """Checks one call's arguments against their declared types, and notes what kinds of tensor they hold.

    `converted` has, by identity, each argument that was not an array, with the array that was made of it.
    """

    def __init__(self) -> None:
        self.has_torch = self.has_arrays = False
        self.converted: dict[int, tuple[Item, Item]] = {}

    def take(self, value: Item, declared: Type, name: str) -> Item:
        match declared:
            case TensorType(dtype) if dtype == np.dtype(object):
                return _strings(value, name)
            case TensorType() if not isinstance(value, (str, dict, type(None))):
                return self._tensor(value, Port(name, declared.dtype))
            case TensorType(undefined=undefined) if value is None and undefined is not None:
                return None
            case OptionalType(element):
                return None if value is None else self.take(value, element, name)
            case ListType(element) if isinstance(value, (list, tuple)):
                return [self.take(item, element, name) for item in value]
            case TupleType(elements, fields) if isinstance(value, (list, tuple)) and len(value) == len(elements):
                items = [self.take(item, element, name) for item, element in zip(value, elements, strict=True)]
                return named_tuple(name, fields)(*items) if fields else tuple(items)
            case DictType(key, element) if isinstance(value, Mapping):
                return {self.take(k, key, name): self.take(item, element, name) for k, item in value.items()}
            case NamedType() if declared in _ACCEPTED:
                is_scalar = getattr(value, "ndim", None) == 0
                if isinstance(plain := value.item() if is_scalar else value, _ACCEPTED[declared]):
                    return _in_range(_ACCEPTED[declared][0](plain), name)
            case NamedType("Device"):
                return CPU
            case NamedType() if declared != NONE or value is None:
                return map_leaves(value, lambda leaf: self._leaf(leaf, name))
            case ListType(TensorType(dtype)) if dtype is not None:
                raise InputError(f"input '{name}' is a sequence: give a list of arrays, not {type(value).__name__}")
        from fuseline.ir.printer import print_type

        raise InputError(f"input '{name}' must be {print_type(declared)}, not {type(value).__name__}")

    def _leaf(self, value: Item, name: str) -> Item:
        if isinstance(value, np.ndarray) or is_torch_tensor(value):
            return self._tensor(value, Port(name))
        return _in_range(value.item() if isinstance(value, np.generic) else value, name)

    def _tensor(self, value: Item, port: Port) -> Item:
        if type(value) is np.ndarray:
            self.has_arrays = True
            array = value
        else:
            self.has_torch |= is_torch_tensor(value)
            if id(value) not in self.converted:
                self.converted[id(value)] = value, as_array(value, port)
            _, array = self.converted[id(value)]
            if array.dtype == np.float64 and port.dtype is None and type(value) in (float, list, tuple):
                array = array.astype(np.float32)  # As torch.tensor would.
        if array.dtype.kind not in "biufcV":
            raise InputError(f"input '{port.name}' must be an array of numbers, not of {array.dtype}")
        check_against(port, array)
        return array


def _strings(value: Item, name: str) -> Array:
    """As on onnxruntime, a missing value among strings is taken as its text: "None" or "nan"."""
    array = np.asarray(value, object)
    items = array.ravel().tolist()
    if set(map(type, items)) <= {str}:
        return array
    if np.asarray(value).dtype.kind not in "OSUT" or not all(map(_is_text_or_missing, items)):
        raise InputError(f"input '{name}' must be an array of strings")
    try:
        return np.array([x.decode() if isinstance(x, bytes) else str(x) for x in items], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InputError(f"input '{name}' holds bytes that are not UTF-8: {error}") from None


def _is_text_or_missing(item: Item) -> bool:
    return isinstance(item, (str, bytes)) or str(item) in ("None", "nan", "<NA>")


def as_map(value: Item, port: Port) -> Item:
    from fuseline.ops.strings.maps import Map

    if port.containers != ("map",) or port.dtype is None:
        raise UnsupportedError(f"input '{port.name}' is a {' of '.join(port.containers)}, which no operator takes")
    keys, values = ((str,) if dtype == np.dtype(object) else (int, np.integer) for dtype in (port.key, port.dtype))
    allowed = (*values, float, np.floating) if port.dtype in FLOATS else values
    if not isinstance(value, Mapping) or not all(
        isinstance(k, keys) and isinstance(x, allowed) for k, x in value.items()
    ):
        kinds = ("strings" if dtype == np.dtype(object) else dtype for dtype in (port.key, port.dtype))
        raise InputError("input '{}' must be one dictionary from {} to {}".format(port.name, *kinds))
    return Map(value, port.dtype)


def _in_range(value: Item, name: str) -> Item:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise InputError(f"input '{name}' is {value}, which does not fit in 64 bits")
    return value
