"""A loaded TorchScript model, which reads like the module that it was."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.errors import FormatError, InputError, UnsupportedError
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import NamedType
from fuseline.lower.state import Slot
from fuseline.ops.script.autocast import under_autocast
from fuseline.ops.script.values import Function, Item, ScriptClass, ScriptObject
from fuseline.passes.bounds_deduction import bounded_shape
from fuseline.runtime.compiler import COMPILING, Version
from fuseline.runtime.inputs import match_arguments, surrounding_autocast
from fuseline.runtime.model import Model
from fuseline.runtime.script import reshapes
from fuseline.runtime.script.conversion import Intake, map_leaves, to_tensors
from fuseline.runtime.script.host import Host
from fuseline.runtime.session import Session
from fuseline.runtime.shelf import Compiled


class Method:
    """A method bound to its object. `shortcut` is the version that the last call came down to, if it was no more."""

    def __init__(self, program: Program, owner: ScriptObject, function: Function) -> None:
        self.shortcut: Version | None = None
        self._program, self._owner, self.function = program, owner, function
        self._inputs = function.graph.inputs[1:]
        self._defaults = {name: value for name, value in function.defaults.items() if name in function.parameters}
        optional = dict.fromkeys(self._defaults, ("optional",))
        self._ports = [Port(name, containers=optional.get(name, ())) for name in function.parameters[1:]]
        for value, port in zip(self._inputs, Source.from_graph(function.graph).inputs[1:], strict=True):
            is_open = program.session.bounds and port.shape is None
            program.ports[value] = replace(port, shape=bounded_shape(value)) if is_open else port

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        version = self.shortcut
        if version is not None and not named_inputs:
            result = version.entry(*inputs)
            if result.__class__ is not bytes:
                return result
            if result:
                version.executable.fail(result)
        return self.call(inputs, named_inputs)

    def arguments(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any], intake: Intake) -> list[Item]:
        program, args = self._program, []
        is_complete = len(inputs) == len(self._ports) and not named_inputs
        given = inputs if is_complete else match_arguments(self._ports, inputs, named_inputs)
        for place, (value, port, item) in enumerate(zip(self._inputs, self._ports, given, strict=True)):
            if place >= len(inputs) and port.name not in named_inputs:
                program.host.state.adopt(default := self._defaults[port.name])
                args.append(default)
            else:
                args.append(intake.take(item, value.type, port.name))
        return args

    def call(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any]) -> Any:
        program, intake = self._program, Intake()
        is_complete = len(inputs) == len(self._ports) and not named_inputs
        args = [self._owner, *self.arguments(inputs, named_inputs, intake)]
        gives_tensors = intake.has_torch or (program.prefers_torch and not intake.has_arrays)
        dtype = surrounding_autocast() if gives_tensors else None
        function = self._under_autocast(dtype) if dtype else self.function
        try:
            results, version = program.host.call(function.graph, args)
        finally:
            if changes := reshapes.CHANGES.get():
                reshapes.CHANGES.set(())
                intake.reshape_tensors(changes)
        if version is not None and is_complete and not dtype and (inputs or not program.prefers_torch):
            self.shortcut = version
            program.note_shortcut(self, version)
        result = results[0] if len(results) == 1 else tuple(results) or None
        result = result if version is not None else map_leaves(result, program.hand_out)
        return to_tensors(result) if gives_tensors else result

    def _under_autocast(self, dtype: str) -> Function:
        function, ports = under_autocast(self.function, dtype, dtype), self._program.ports
        ports.update(zip(function.graph.inputs[1:], map(ports.__getitem__, self._inputs), strict=True))
        return function


class Program:
    """The objects of one model, and the host that runs their methods."""

    def __init__(self, source: ModuleSource, session: Session, prefers_torch: bool) -> None:
        self.source, self.session, self.prefers_torch = source, session, prefers_torch
        self.ports: dict[Value, Port] = {}
        self.forward: Method | None = None  # What a call of the model runs, if it has no hooks.
        self._methods: dict[tuple[ScriptObject, str], Method] = {}
        self.host = Host(session, self.ports, self._drop_shortcuts)
        self.host.fallback.check(source.graph)
        for target, state in source.unrestored:
            restorer = Host(session, {}, lambda: None)
            restorer.state.adopt(target)
            restorer.call(target.script_class.methods["__setstate__"].graph, [target, state])
        self.host.state.adopt(source.root)

    def _drop_shortcuts(self) -> None:
        for method in self._methods.values():
            method.shortcut = None

    def note_shortcut(self, method: Method, version: Version) -> None:
        """With such a version, the next process can answer the call without reading the module."""
        label, shelf = version.label, self.session.shelf
        is_news = not label.is_whole_call and label not in shelf.whole_parts
        if is_news and method is self.forward and self.is_as_loaded:
            with COMPILING:
                shelf.whole_parts.add(label)
                self.session.on_new_code(self.session)

    def source_to_cache(self) -> Source | None:
        """A module that every call must read and trace starts as soon from its own file."""
        shelf = self.session.shelf
        return self.source if self.is_as_loaded and (shelf.whole_parts or shelf.has_whole_call) else None

    @property
    def is_as_loaded(self) -> bool:
        """Whether its file would give this state again. A `__setstate__` may have drawn random numbers."""
        return not self.host.state.has_changed and not self.source.unrestored

    def method(self, owner: ScriptObject, name: str) -> Method:
        if (owner, name) not in self._methods:
            self._methods[owner, name] = Method(self, owner, owner.script_class.methods[name])
        return self._methods[owner, name]

    def hand_out(self, value: Item) -> Item:
        """A leaf as a caller gets it. Compiled code has folded the weights, so a caller never gets their memory."""
        if isinstance(value, np.ndarray) and self.host.state.is_constant(value):
            return value.copy()
        return ScriptModel(self, value) if isinstance(value, ScriptObject) else value


class ScriptModel(Model):
    """A module, or one of its submodules. Its methods and attributes are this object's."""

    _program: Program
    _object: ScriptObject
    _forward: Method | None

    def __init__(self, program: Program, target: ScriptObject) -> None:
        is_root = target is program.source.root
        super().__init__(program.session, program.source.inputs * is_root, program.source.outputs * is_root)
        constants = target.script_class.constants
        is_plain = not constants.get("__forward_hooks__") and not constants.get("__forward_pre_hooks__")
        forward = program.method(target, "forward") if is_plain and "forward" in target.script_class.methods else None
        vars(self).update(_program=program, _object=target, _forward=forward)

    @classmethod
    def of(cls, source: Source, session: Session, prefers_torch: bool = False) -> ScriptModel:
        source = source if isinstance(source, ModuleSource) else _as_module(source)
        program = Program(source, session, prefers_torch)
        model = cls(program, source.root)
        program.forward, session.source_to_cache = model._forward, program.source_to_cache
        return model

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        forward = self._forward
        if forward is None:
            return self._call_with_hooks(inputs, named_inputs)
        version = forward.shortcut
        if version is not None and not named_inputs:  # As in `Method`, without the cost of another Python call.
            result = version.entry(*inputs)
            if result.__class__ is not bytes:
                return result
            if result:
                version.executable.fail(result)
        return forward.call(inputs, named_inputs)

    def _to_export(self, examples: Any, dynamic: Any) -> Any:
        from fuseline.runtime.export import split_examples
        from fuseline.runtime.script.export import trace_method

        if self._forward is None:
            raise UnsupportedError("only a module with a forward method and no hooks can be exported")
        args = self._forward.arguments(*split_examples(examples), Intake())
        function = self._forward.function
        return trace_method(self._object, function, function.parameters[1:], args, dynamic)

    def _to_save(self) -> tuple[Source, list[Compiled]]:
        source = self._program.source
        if self._object is not source.root:
            source = ModuleSource.of(self._object)
        elif self._program.is_as_loaded:
            return source, self._session.shelf.as_loaded()
        shortcut = self._forward and self._forward.shortcut
        return source, self._session.shelf.around(shortcut.label if shortcut else None)

    def _call_with_hooks(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any]) -> Any:
        script_class = self._object.script_class
        if "forward" not in script_class.methods:
            raise InputError(
                f"{script_class.name} has no forward method. It has {', '.join(self._names()) or 'nothing'}"
            )
        for hook in script_class.constants.get("__forward_pre_hooks__", ()):
            changed = getattr(self, hook)(inputs)
            inputs = inputs if changed is None else changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*inputs, **named_inputs)
        for hook in script_class.constants.get("__forward_hooks__", ()):
            changed = getattr(self, hook)(inputs, result)
            result = result if changed is None else changed
        return result

    @property
    def extra_files(self) -> Mapping[str, bytes]:
        return self._program.source.extra_files

    def eval(self) -> ScriptModel:
        """Leave training mode, if the module was saved in it."""
        pending = [self._object]
        while pending:
            module = pending.pop()
            if module.attributes.get("training"):
                self._program.host.assign(Slot(module.attributes, "training"), module, False)
            pending += [child for child in module.attributes.values() if _is_module(child)]
        return self

    def cpu(self) -> ScriptModel:
        return self

    def float(self) -> ScriptModel:
        """Make floating-point parameters and buffers float32."""
        return self.to("float32")

    def to(self, *targets: Any, **named: Any) -> ScriptModel:
        for target in (*targets, named.get("device"), named.get("dtype")):
            name = str(target).removeprefix("torch.")
            if name == "float32":
                self._widen(self._object, {})
            elif target is not None and name.partition(":")[0] != "cpu":
                raise UnsupportedError(f"a model runs on the CPU, in its own dtypes or float32, not in '{target}'")
        return self

    def _widen(self, module: ScriptObject, done: dict[int, Item]) -> None:
        constants = module.script_class.constants
        for name, value in module.attributes.items():
            is_listed = name in (*constants.get("__parameters__", ()), *constants.get("__buffers__", ()))
            if _is_module(value):
                self._widen(value, done)
            elif is_listed and value is not None and value.dtype.name in ("float16", "bfloat16", "float64"):
                wide = done.setdefault(id(value), value.astype(np.float32))
                self._program.host.state.replace(Slot(module.attributes, name), wide)

    def _names(self) -> list[str]:
        script_class = self._object.script_class
        every = (*script_class.methods, *self._object.attributes, *script_class.constants)
        return [name for name in every if not name.startswith("_")]

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._names()]

    def __getattr__(self, name: str) -> Any:
        if "_object" not in vars(self):
            raise AttributeError(name)
        target, script_class = self._object, self._object.script_class
        if name in script_class.methods:
            return self._program.method(target, name)
        if f"__{name}_getter" in script_class.methods:
            return self._program.method(target, f"__{name}_getter")()
        for table in target.attributes, script_class.constants:
            if name in table:
                return map_leaves(table[name], self._program.hand_out)
        raise AttributeError(f"{script_class.name} has no attribute '{name}'. It has {', '.join(self._names())}")

    def __setattr__(self, name: str, value: Any) -> None:
        target = vars(self).get("_object")
        if target is None or name not in target.attributes:
            return super().__setattr__(name, value)
        value = Intake().take(value, target.script_class.attribute_types.get(name, NamedType("Any")), name)
        self._program.host.assign(Slot(target.attributes, name), target, value)

    def __getitem__(self, key: int | str) -> Any:
        """A member of a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        children = {name: child for name, child in self._object.attributes.items() if _is_module(child)}
        return ScriptModel(self._program, children[key] if isinstance(key, str) else list(children.values())[key])

    def __repr__(self) -> str:
        return f"<Fuseline model of {self._object.script_class.name}>"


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
    root = ScriptObject(ScriptClass("Graph", methods={"forward": Function("forward", names, lambda: graph)}))
    return ModuleSource(source.graph, source.inputs[takes_self:], source.outputs, root=root)
