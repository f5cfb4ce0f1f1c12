"""Values crossing between a caller, or PyTorch, and the host interpreter, with their structure kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fuseline.errors import InputError
from fuseline.formats.source import Port
from fuseline.ir.printer import print_type
from fuseline.ir.types import (
    BOOLEAN,
    FLOAT,
    INT,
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
from fuseline.lower.state import memory_owner
from fuseline.ops.script.values import CPU, Item, like, named_tuple
from fuseline.runtime.inputs import as_array, from_torch, is_torch_tensor, to_torch
from fuseline.runtime.script import reshapes

_ACCEPTED: dict[Type, tuple[type, ...]] = {
    INT: (int,),
    FLOAT: (float, int),
    BOOLEAN: (bool, int),
    STRING: (str,),
}


def map_leaves(value: Item, change: Callable[[Item], Item]) -> Item:
    if isinstance(value, (list, tuple)):
        return like(value, [map_leaves(item, change) for item in value])
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def to_arrays(value: Item) -> Item:
    return map_leaves(value, lambda x: from_torch(x) if is_torch_tensor(x) else x)


def to_tensors(value: Item) -> Item:
    """Arrays that share memory become views that PyTorch knows to share it."""
    owners: dict[int, Item] = {}
    return map_leaves(value, lambda x: _to_tensor(x, owners) if isinstance(x, np.ndarray) else x)


def _to_tensor(array: Item, owners: dict[int, Item]) -> Item:
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        return to_torch(array.copy())
    owner, tensor = memory_owner(array), to_torch(array)
    if owner is array:
        return owners.setdefault(id(owner), tensor)
    if isinstance(owner, np.ndarray) and owner.dtype == array.dtype and owner.flags.c_contiguous:
        owner = owners.setdefault(id(owner), to_torch(owner))
    if not is_torch_tensor(owner) or owner.dtype != tensor.dtype or not array.size:
        return tensor
    offset = owner.storage_offset() + (tensor.data_ptr() - owner.data_ptr()) // array.itemsize
    return owner.as_strided(tensor.shape, tensor.stride(), offset)


class Intake:
    """Checks one call's arguments against their declared types, and notes what kinds of tensor they hold."""

    def __init__(self) -> None:
        self.has_torch = self.has_arrays = False
        self._converted: dict[int, tuple[Item, Item]] = {}  # What the caller gave, and its array.

    def take(self, value: Item, declared: Type, name: str) -> Item:
        match declared:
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
        raise InputError(f"input '{name}' must be {print_type(declared)}, not {type(value).__name__}")

    def reshape_tensors(self, changes: Sequence[reshapes.Change]) -> None:
        """Give the caller's tensors the shapes that the call left them with. An array keeps its own, as in PyTorch."""
        for given, array in self._converted.values():
            if is_torch_tensor(given) and (changed := reshapes.apply(changes, array)) is not array:
                given.data = to_tensors(changed)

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
            if id(value) not in self._converted:
                self._converted[id(value)] = value, as_array(value, port)
            _, array = self._converted[id(value)]
            if array.dtype == np.float64 and port.dtype is None and type(value) in (float, list, tuple):
                array = array.astype(np.float32)  # As torch.tensor would.
        if array.dtype.kind not in "biufcV":
            raise InputError(f"input '{port.name}' must be an array of numbers, not of {array.dtype}")
        return array


def _in_range(value: Item, name: str) -> Item:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise InputError(f"input '{name}' is {value}, which does not fit in 64 bits")
    return value
