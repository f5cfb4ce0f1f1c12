"""Runs a TorchScript or exported module, or one of its submodules, so that it reads like the module that it was."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import FormatError, InputError, UnsupportedError
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Source
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, ScriptClass, ScriptFunction, ScriptObject, map_leaves
from fuseline.ir.types import NamedType
from fuseline.lower.state import Slot
from fuseline.runtime.arguments import ArgumentReader, split_examples
from fuseline.runtime.model import model_of
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.methods import LoadedModule
from fuseline.runtime.session import Session

if TYPE_CHECKING:
    from fuseline.export.examples import Dynamic
    from fuseline.runtime.code_cache import VersionKey

_CONVERSIONS = ("cpu", "eval", "float", "to")  # As in PyTorch, each changes the model and returns it.
# A module with one of these stores no whole call, or `Model`'s own would hide it.
_SHADOWED = {"inputs", "outputs", "stream", "graph_for", "prepare"}


class ModuleRunner(Runner):
    def __init__(self, module: LoadedModule, target: ScriptObject) -> None:
        is_root = target is module.source.root
        super().__init__(module.session, module.source.inputs * is_root, module.source.outputs * is_root)
        self._module, self._object, constants = module, target, target.script_class.constants
        is_plain = not constants.get("__forward_hooks__") and not constants.get("__forward_pre_hooks__")
        has_forward = is_plain and "forward" in target.script_class.methods
        self._forward = module.method(target, "forward") if has_forward else None
        if self._forward:
            self.function = self._forward.whole_calls

    @classmethod
    def of(cls, source: Source, session: Session, prefers_torch: bool = False) -> ModuleRunner:
        source = source if isinstance(source, ModuleSource) else _as_module(source)
        module = LoadedModule(source, session, prefers_torch)
        module.as_model = lambda target: model_of(cls(module, target))
        runner = cls(module, source.root)
        module.stored_method = runner._forward if _SHADOWED.isdisjoint(runner.names()) else None
        session.source_to_cache = module.source_to_cache
        return runner

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        if self._forward:
            return self._forward.call(inputs, named_inputs)
        script_class = self._object.script_class
        if "forward" not in script_class.methods:
            raise InputError(f"{self} has no forward method. It has {', '.join(self.names()) or 'nothing'}")
        for hook in script_class.constants.get("__forward_pre_hooks__", ()):
            changed = self._module.method(self._object, hook)(inputs)
            inputs = inputs if changed is None else changed if isinstance(changed, tuple) else (changed,)
        result = self._module.method(self._object, "forward")(*inputs, **named_inputs)
        for hook in script_class.constants.get("__forward_hooks__", ()):
            changed = self._module.method(self._object, hook)(inputs, result)
            result = result if changed is None else changed
        return result

    def source(self) -> Source:
        source = self._module.source
        if self._object is source.root:
            return self._module.with_profiles(source)
        return self._module.with_profiles(ModuleSource.of(self._object), self._object)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        if self._forward is None:
            return super().profiled(inputs, named_inputs, rewritten)
        return self._forward.profiled(inputs, named_inputs, rewritten)

    def whole_call_keys(self) -> Collection[VersionKey]:
        if self._object is self._module.source.root and self._module.is_as_loaded:
            return self.session.code.whole_calls
        return {version.key for version in self.function.versions} if _SHADOWED.isdisjoint(self.names()) else ()

    def trace(self, examples: Any, dynamic: Dynamic) -> tuple[Graph, list[str]]:
        from fuseline.export.modules import trace_method

        if self._forward is None:
            raise UnsupportedError("only a module with a forward method and no hooks can be exported")
        args = self._forward.arguments(*split_examples(examples), ArgumentReader())
        function = self._forward.function
        return trace_method(self._object, function, function.parameters[1:], args, dynamic)

    def names(self) -> Iterable[str]:
        script_class = self._object.script_class
        getters = (name[2:-7] for name in script_class.methods if name.startswith("__") and name.endswith("_getter"))
        every = (*script_class.methods, *getters, *self._object.attributes, *script_class.constants)
        return [name for name in every if not name.startswith("_")]

    def attribute(self, name: str, model: Any) -> Any:
        target, script_class = self._object, self._object.script_class
        if name in _CONVERSIONS:
            return lambda *args, **named: getattr(self, name)(*args, **named) or model
        if name == "extra_files":
            return self._module.source.extra_files
        if name in script_class.methods:
            return self._module.method(target, name)
        if f"__{name}_getter" in script_class.methods:
            return self._module.method(target, f"__{name}_getter")()
        for table in target.attributes, script_class.constants:
            if name in table:
                return map_leaves(table[name], self._module.hand_out)
        raise AttributeError(f"{self} has no attribute '{name}'. It has {', '.join(self.names())}")

    def assign(self, name: str, value: Any) -> bool:
        target = self._object
        if name in target.attributes:
            if isinstance(target.attributes[name], ScriptObject):
                raise InputError(f"'{name}' is a submodule or an object, which cannot be replaced. Set its attributes")
            value = ArgumentReader().take(value, target.script_class.attribute_types.get(name, NamedType("Any")), name)
            self._module.host.assign(Slot(target.attributes, name), target, value)
        return name in target.attributes

    def member(self, key: int | str) -> Any:
        children = {name: child for name, child in self._object.attributes.items() if _is_module(child)}
        return self._module.as_model(children[key] if isinstance(key, str) else list(children.values())[key])

    def __str__(self) -> str:
        return self._object.script_class.name

    def eval(self) -> None:
        """Leave training mode, if the module was saved in it."""
        pending = [self._object]
        while pending:
            module = pending.pop()
            if module.attributes.get("training"):
                self._module.host.assign(Slot(module.attributes, "training"), module, False)
            pending += [child for child in module.attributes.values() if _is_module(child)]

    def cpu(self) -> None:
        """Every device means the CPU."""

    def float(self) -> None:
        """Make floating-point parameters and buffers float32."""
        self.to("float32")

    def to(self, *targets: Any, **named: Any) -> None:
        for target in (*targets, named.get("device"), named.get("dtype")):
            name = str(target).removeprefix("torch.")
            if name == "float32":
                self._widen(self._object, {})
            elif target is not None and name.partition(":")[0] != "cpu":
                raise UnsupportedError(f"a model runs on the CPU, in its own dtypes or float32, not in '{target}'")

    def _widen(self, module: ScriptObject, done: dict[int, Item]) -> None:
        constants = module.script_class.constants
        for name, value in module.attributes.items():
            is_listed = name in (*constants.get("__parameters__", ()), *constants.get("__buffers__", ()))
            if _is_module(value):
                self._widen(value, done)
            elif is_listed and value is not None and value.dtype.name in ("float16", "bfloat16", "float64"):
                wide = done.setdefault(id(value), value.astype(np.float32))
                self._module.host.state.replace(Slot(module.attributes, name), wide)


def _is_module(value: Item) -> bool:
    return isinstance(value, ScriptObject) and value.script_class.is_module


def _as_module(source: Source) -> ModuleSource:
    """A graph from IR text, as the `forward` of a module without attributes."""
    inputs, graph = source.graph.inputs, Graph()
    takes_self = bool(inputs) and isinstance(inputs[0].type, NamedType) and inputs[0].type.name.startswith("__torch__")
    if takes_self and inputs[0].use_count:
        raise FormatError(
            f"the graph reads its weights from {inputs[0]}, and IR text does not hold them. Load the .pt file instead"
        )
    if not takes_self:
        graph.add_input(NamedType("Graph"), "self")
    source.graph.copy_into(graph, {})
    names = ("self", *(port.name for port in source.inputs[takes_self:]))
    root = ScriptObject(ScriptClass("Graph", methods={"forward": ScriptFunction("forward", names, lambda: graph)}))
    return ModuleSource(source.graph, source.inputs[takes_self:], source.outputs, root=root)
