"""Reads an archive's pickles as data. Only the names listed here and the archive's own classes can be built."""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.archive import Archive, tensor_over
from fuseline.formats.torchscript.code import CodeTable, Enum
from fuseline.formats.torchscript.packed import PACKED_CLASSES, SCHEMES, quantized_tensor
from fuseline.ir import types
from fuseline.ir.objects import CPU, Item, ScriptClass, ScriptObject, named_tuple
from fuseline.ir.types import DType, TupleType
from fuseline.prims.define import Array
from fuseline.structs import frozen

TRACED_INPUTS = "traced_inputs"
_STORAGES: dict[str, DType] = {
    "BoolStorage": types.BOOL,
    "ByteStorage": types.UINT8,
    "CharStorage": types.INT8,
    "ShortStorage": types.INT16,
    "IntStorage": types.INT32,
    "LongStorage": types.INT64,
    "UInt16Storage": types.UINT16,
    "UInt32Storage": types.UINT32,
    "UInt64Storage": types.UINT64,
    "QUInt8Storage": types.UINT8,
    "QInt8Storage": types.INT8,
    "QInt32Storage": types.INT32,
    "HalfStorage": types.FLOAT16,
    "BFloat16Storage": types.BFLOAT16,
    "FloatStorage": types.FLOAT32,
    "DoubleStorage": types.FLOAT64,
    "ComplexFloatStorage": np.dtype("complex64"),
    "ComplexDoubleStorage": np.dtype("complex128"),
}
_NUMBERS = frozenset(("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"))
_STRINGS = frozenset(("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"))
_FRESH: dict[str, Callable[[], Item]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_TUPLE": tuple,
}


@frozen
class _Storage:
    dtype: DType
    data: Array | None  # The inputs that a module was traced with are saved without theirs.


@frozen
class _PackedClass:
    """It also stands for its object, until `build` is given that object's state."""

    build: Callable[[Item], Item]


def _tensor(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Item) -> Item:
    if storage.data is None:
        return types.TensorType(storage.dtype, tuple(map(int, shape)))
    array = tensor_over(storage.data, storage.dtype, offset, shape, strides)
    pending = rest[2] if len(rest) > 2 else {}  # A lazy conjugation or negation, after requires_grad and the hooks.
    array = np.asarray(array.conj()) if pending.get("conj") else array
    return np.asarray(-array) if pending.get("neg") else array


def _first(value: Item, *ignored: Item) -> Item:
    return value


_CONSTRUCTORS: dict[str, Callable[..., Item]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_qtensor": lambda *state: quantized_tensor(_tensor(*state[:4]), state[4]),
    "torch._utils._rebuild_parameter": _first,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    "torch.device": lambda *name: CPU,
    "collections.OrderedDict": dict,
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
}


def names_in(pickle: bytes) -> Iterator[str]:
    """The classes and functions that a pickle refers to."""
    return (str(name).replace(" ", ".") for opcode, name, _ in pickletools.genops(pickle) if opcode.name == "GLOBAL")


class Unpickler:
    """`unrestored` gains each object whose `__setstate__` has yet to run, innermost first, with its state."""

    def __init__(self, archive: Archive, code: CodeTable) -> None:
        self._archive, self._code = archive, code
        self.unrestored: list[tuple[ScriptObject, Item]] = []

    def load(self, name: str) -> Item:
        """The value in `name.pkl`, whose storages are in the folder `name`."""
        try:
            return self._run(self._archive.read(f"{name}.pkl"), name)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise FormatError(f"'{name}.pkl' is damaged ({error})") from None

    def _run(self, pickle: bytes, folder: str) -> Item:
        stack: list[Item] = []
        marks: list[int] = []
        memo: dict[Any, Item] = {}

        def take(start: int) -> list[Item]:
            items, stack[start:] = stack[start:], []
            return items

        for opcode, argument, _ in pickletools.genops(pickle):
            match opcode.name:
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case name if name in _NUMBERS or name in _STRINGS:
                    stack.append(argument)
                case name if name in _FRESH:
                    stack.append(_FRESH[name]())
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE":
                    stack.append(tuple(take(marks.pop())))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(take(-int(opcode.name[-1]))))
                case "LIST":
                    stack.append(take(marks.pop()))
                case "APPEND" | "APPENDS":
                    items = take(-1 if opcode.name == "APPEND" else marks.pop())
                    list.extend(stack[-1], items)
                case "SETITEM" | "SETITEMS":
                    items = take(-2 if opcode.name == "SETITEM" else marks.pop())
                    dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
                case "GLOBAL":
                    stack.append(self._find(str(argument).replace(" ", ".")))
                case "BINPERSID":
                    _, dtype, key, *_ = stack.pop()
                    data = None if folder == TRACED_INPUTS else self._archive.storage(f"{folder}/{key}")
                    stack.append(_Storage(dtype, data))
                case "REDUCE" | "NEWOBJ":
                    stack.append(_construct(*take(-2)))
                case "BUILD" if isinstance(stack[-2], _PackedClass):
                    unbuilt, state = take(-2)
                    stack.append(unbuilt.build(state))
                case "BUILD":
                    state = stack.pop()
                    self._restore(stack[-1], state)
                case "PROTO" | "STOP":
                    pass
                case name:
                    raise FormatError(f"'{folder}.pkl' uses the pickle opcode {name}, which TorchScript never writes")
        return stack.pop()

    def _find(self, name: str) -> Item:
        if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name]
        if name.removeprefix("torch.") in _STORAGES:
            return _STORAGES[name.removeprefix("torch.")]
        if name in SCHEMES:
            return name
        if name in PACKED_CLASSES:
            return _PackedClass(PACKED_CLASSES[name])
        if name.startswith("torch.QUInt"):
            raise UnsupportedError("it holds a tensor quantised to fewer than 8 bits. Quantise it to quint8 instead")
        if name.startswith("__torch__.torch.classes."):
            raise UnsupportedError(f"it holds an object of the C++ class {name}, which only its own library can run")
        if name == "torch._utils._rebuild_sparse_tensor":
            raise UnsupportedError("it holds a sparse tensor. Make it dense before saving the model")
        if name.startswith("__torch__."):
            return self._code.find(name)
        raise FormatError(f"its pickle refers to '{name}', which is no part of a TorchScript model and is never run")

    def _restore(self, target: Item, state: Item) -> None:
        if "__setstate__" in target.script_class.methods:
            self.unrestored.append((target, state))
            return
        for name, value in state.items():
            declared = target.script_class.attribute_types.get(name)
            if isinstance(declared, TupleType) and declared.fields:
                value = named_tuple(name, declared.fields)(*value)
            target.attributes[name] = value


def _construct(maker: Item, arguments: Item) -> Item:
    if isinstance(maker, ScriptClass):
        return ScriptObject(maker)
    if isinstance(maker, _PackedClass):
        return maker
    if isinstance(maker, Enum):
        return {member.value: member for member in maker.members.values()}[arguments]  # It is given the bare value.
    if not any(maker is constructor for constructor in _CONSTRUCTORS.values()):
        raise TypeError(f"{maker!r} cannot be called")
    return maker(*arguments)
