"""Optionals, type tests, assertions, and the settings that inference does not depend on."""

from __future__ import annotations

import zlib

from fuseline import random_streams
from fuseline import trace as t
from fuseline.errors import RunError, UnsupportedError
from fuseline.ir.dims import Expr
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import CPU, UNINITIALIZED, Device, EnumMember, Item, ScriptObject
from fuseline.ir.quantized import QuantizedTensor
from fuseline.ir.types import (
    BOOL,
    DictType,
    ListType,
    NamedType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    contradicts,
)
from fuseline.ops.script.define import NUMBERS, TENSORS, concrete, first_is, script
from fuseline.trace.views import Number

_FLOAT32 = 6
_CONTAINERS = ListType, DictType, TupleType


def _type_name(x: Item) -> str:
    if isinstance(x, Number):
        return "bool" if x.dtype == BOOL else "float"
    if isinstance(x, ScriptObject):
        return x.script_class.name
    return "int" if isinstance(x, Expr) else type(x).__name__


def has_type(x: Item, type: Type) -> bool:
    match type:
        case TensorType():
            return isinstance(x, (*TENSORS, QuantizedTensor))
        case OptionalType(element):
            return x is None or has_type(x, element)
        case ListType(element):
            return isinstance(x, list) and all(has_type(item, element) for item in x)
        case TupleType(elements):
            return isinstance(x, tuple) and len(x) == len(elements) and all(map(has_type, x, elements))
        case DictType(key, value):
            return isinstance(x, dict) and all(has_type(k, key) and has_type(item, value) for k, item in x.items())
        case NamedType("Scalar"):
            return isinstance(x, NUMBERS)
        case NamedType(name):
            return name in ("Any", _type_name(x)) or (isinstance(x, EnumMember) and name.endswith(f".{x.enum}"))
    return False


def _identical(a: Item, b: Item) -> bool:
    return a is b or (isinstance(a, (bool, EnumMember, Device)) and type(a) is type(b) and a == b)


@script("hash", host_only=True)
def hash_of(x: Item) -> int:
    """An int is its own hash. The others' values are not TorchScript's, which depend on its C++ library."""
    if isinstance(x, (list, dict, ScriptObject)):
        raise RunError(f"unhashable type: {_type_name(x)}")
    if isinstance(x, tuple):
        return hash(tuple(map(hash_of, x)))
    if isinstance(x, str):
        return zlib.crc32(x.encode("utf-8", "surrogateescape"))  # Python's own differs between processes.
    return int(x or 0) if x is None or isinstance(x, int) else id(x) if isinstance(x, TENSORS) else hash(x)


@script("_unwrap_optional")
def unwrap(x: Item) -> Item:
    if x is None:
        raise RunError("the model used a value that is None")
    return x


@script("_assert_scalar _assert")
def assert_scalar(condition: Item, assert_msg: str = "an assertion of the model failed") -> None:
    if isinstance(condition, t.Tensor):
        t.require_all(condition, assert_msg)
    elif not condition:
        raise RunError(assert_msg)


@script("prim::isinstance", takes_node=True)
def is_instance(node: Node, x: Item) -> bool:
    """A container is judged by its members. Where those tell nothing, as in an empty one, its declared type decides."""
    fitting = [type for type in node.attrs["types"] if has_type(x, type)]
    if not fitting or _shows_its_type(x) or not all(isinstance(type, _CONTAINERS) for type in fitting):
        return bool(fitting)
    declared = _static_types(node.inputs[0]) or node.attrs.get("among", ())
    possible = (type for type in declared if isinstance(type, _CONTAINERS) and has_type(x, type))
    verdicts = {not all(contradicts(type, wanted) for wanted in fitting) for type in possible}
    if len(verdicts) != 1:
        raise UnsupportedError(
            f"cannot tell whether an empty container is a {fitting[0]}. Give it a variable of one type, "
            "or of a Union that has only one such container"
        )
    return verdicts.pop()


def _shows_its_type(x: Item, is_member: bool = False) -> bool:
    if isinstance(x, (list, dict)):
        return any(_shows_its_type(item, True) for item in (x.values() if isinstance(x, dict) else x))
    return all(map(_shows_its_type, x)) if isinstance(x, tuple) else x is not None or not is_member


def _static_types(value: Value) -> list[Type]:
    """A literal's type is only guessed from its members."""
    if value.node is not None and value.node.kind.endswith("Construct") and value.node.inputs:
        return []
    type = value.type.element if isinstance(value.type, OptionalType) else value.type
    return [type] if isinstance(type, _CONTAINERS) else []


script("__is__")(_identical)
script("__isnot__")(lambda a, b: not _identical(a, b))
script("prim::unchecked_cast prim::unchecked_unwrap_optional prim::profile prim::data wait")(lambda x: x)
script("prim::awaitable_wait prim::awaitable_nowait")(lambda x: x)
script("prim::Uninitialized")(lambda: UNINITIALIZED)
script("prim::EnumName")(lambda member: member.name)
script("prim::EnumValue")(lambda member: member.value)
script("device prim::device")(lambda *of: CPU)
script("prim::type")(lambda device: "cpu")
script("prim::index prim::name prim::grad")(lambda of: None)
script("prim::id", host_only=True)(lambda x: 0 if x is None else id(x))
script("prim::layout")(lambda x: 0)
script("get_device")(lambda x: -1)
script("requires_grad_")(lambda x, requires_grad=True: x)
script("prim::is_cpu is_scripting is_leaf")(lambda *of: True)
script("get_default_dtype")(lambda: _FLOAT32)
script("profiler::_record_function_enter profiler::_record_function_enter_new")(lambda label, *args: label)
script("manual_seed", host_only=True)(random_streams.manual_seed)
script("profiler::_record_function_exit")(lambda record: None)
script("set_grad_enabled sym_constrain_range sym_constrain_range_for_size")(lambda *args, **kwargs: None)
script(
    "is_grad_enabled is_autocast_enabled has_torch_function retains_grad prim::requires_grad prim::is_cuda "
    "prim::is_xpu prim::is_mps prim::is_meta prim::is_sparse prim::is_sparse_csr prim::is_quantized "
    "prim::is_mkldnn prim::is_vulkan prim::is_xla prim::is_ipu prim::is_maia prim::is_mtia _get_tracing_state"
)(lambda *of: False)


@script("prim::ModuleContainerIndex __getitem__", first_is(ScriptObject))
def module_at(container: ScriptObject, key: Item) -> Item:
    """A member of a `ModuleList` or a `ModuleDict`, chosen at run time."""
    modules = {name: x for name, x in container.attributes.items() if isinstance(x, ScriptObject)}
    return modules[key] if isinstance(key, str) else list(modules.values())[concrete(key)]


@script("prim::CreateObject", takes_node=True)
def create_object(node: Node) -> ScriptObject:
    return ScriptObject(node.attrs["of"])
