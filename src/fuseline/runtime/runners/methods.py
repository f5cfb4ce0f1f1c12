"""A module's objects while they run: their methods, and the host that all of those share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import UnsupportedError
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir.graph import Graph, Value
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject, map_leaves, members
from fuseline.ir.quantized import any_quantized
from fuseline.ops.script.autocast import under_autocast
from fuseline.passes.bounds_deduction import bounded_shape
from fuseline.runtime.arguments import ArgumentReader, match_arguments
from fuseline.runtime.compiler import COMPILING, compiling
from fuseline.runtime.function import Function, Version
from fuseline.runtime.host import reshapes
from fuseline.runtime.host.interpreter import Host
from fuseline.runtime.host.torch_fallback import TorchFallback
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import is_torch_tensor, surrounding_autocast, to_tensors

if TYPE_CHECKING:
    from fuseline.runtime.profiling.modules import ModuleProfiles


class Method:
    """A method bound to its object.

    `whole_calls` has each version that turned out to be all of a call, so that the next can skip the interpreter.
    """

    def __init__(self, module: LoadedModule, owner: ScriptObject, function: ScriptFunction) -> None:
        self.whole_calls = Function(module.session)
        self._module, self._owner, self.function = module, owner, function
        self._inputs = function.graph.inputs[1:]
        self._defaults = {name: value for name, value in function.defaults.items() if name in function.parameters}
        optional = dict.fromkeys(self._defaults, ("optional",))
        self._ports = [Port(name, containers=optional.get(name, ())) for name in function.parameters[1:]]
        for value, port in zip(self._inputs, Source.from_graph(function.graph).inputs[1:], strict=True):
            is_open = module.session.bounds and port.shape is None
            module.ports[value] = replace(port, shape=bounded_shape(value)) if is_open else port

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        found = None if named_inputs else self.whole_calls.run(inputs)
        return found[1] if found else self.call(inputs, named_inputs)

    def arguments(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any], reader: ArgumentReader) -> list[Item]:
        module, args = self._module, []
        is_complete = len(inputs) == len(self._ports) and not named_inputs
        given = inputs if is_complete else match_arguments(self._ports, inputs, named_inputs)
        for place, (value, port, item) in enumerate(zip(self._inputs, self._ports, given, strict=True)):
            if place >= len(inputs) and port.name not in named_inputs:
                module.host.state.adopt(default := self._defaults[port.name])
                args.append(default)
            else:
                args.append(reader.take(item, value.type, port.name))
        return args

    def call(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any]) -> Any:
        module, reader, generation = self._module, ArgumentReader(), self.whole_calls.generation
        is_complete = len(inputs) == len(self._ports) and not named_inputs
        args = [self._owner, *self.arguments(inputs, named_inputs, reader)]
        gives_tensors = reader.has_torch or (module.prefers_torch and not reader.has_arrays)
        dtype = surrounding_autocast() if gives_tensors else None
        function = self._under_autocast(dtype) if dtype else self.function
        try:
            results, version = module.call(function, args)
        finally:
            if changes := reshapes.CHANGES.get():
                reshapes.CHANGES.set(())
                for given, array in reader.converted.values():  # An array keeps its shape, as one does in PyTorch.
                    if is_torch_tensor(given) and (changed := reshapes.apply(changes, array)) is not array:
                        given.data = to_tensors(changed)
        if version is not None and is_complete and not dtype and (inputs or not module.prefers_torch):
            self.whole_calls.add(version, generation)
            module.note_whole_call(self, version)
        result = results[0] if len(results) == 1 else tuple(results) or None
        if version is None:
            _refuse_quantized(result)
            result = map_leaves(result, module.hand_out)
        return to_tensors(result) if gives_tensors else result

    def graph_for(self, /, *inputs: Any, **named_inputs: Any) -> Graph:
        return self.profiled(inputs, named_inputs, rewritten=False)[0]

    def profiled(self, inputs: tuple[Any, ...], named: Mapping[str, Any], rewritten: bool) -> tuple[Graph, list[Item]]:
        reader = ArgumentReader()
        args, dtype = self.arguments(inputs, named, reader), surrounding_autocast()
        function = self._under_autocast(dtype) if dtype and reader.has_torch else self.function
        return self._module.profiles.graph_for(self._owner, function, args, rewritten), args

    def _under_autocast(self, dtype: str) -> ScriptFunction:
        function, ports = under_autocast(self.function, dtype, dtype), self._module.ports
        ports.update(zip(function.graph.inputs[1:], map(ports.__getitem__, self._inputs), strict=True))
        return function


def _refuse_quantized(result: Item) -> None:
    if any_quantized([result]):
        raise UnsupportedError("the model returns a quantised tensor. End it with a DeQuantStub, or call .dequantize()")
    for member in () if isinstance(result, ScriptObject) else members(result):
        _refuse_quantized(member)


class LoadedModule:
    """A module's source, with the host and the methods that it and its submodules share.

    stored_method: the root's `forward`, if a warm start may answer with its whole calls without reading the module.
    as_model: wraps one of the module's objects for a caller.
    prefers_torch: a call without any array or tensor gives tensors.
    """

    def __init__(self, source: ModuleSource, session: Session, prefers_torch: bool = False) -> None:
        self.source, self.session, self.prefers_torch = source, session, prefers_torch
        self.ports: dict[Value, Port] = {}
        self.stored_method: Method | None = None
        self.as_model: Callable[[ScriptObject], Any] = lambda target: target
        self._methods: dict[tuple[ScriptObject, str], Method] = {}
        self.host = Host(session, self.ports, TorchFallback, self._forget_whole_calls)
        session.state = self.host.state
        self.check(source.graph)
        for target, state in source.unrestored:
            restorer = Host(session, {}, TorchFallback, runs_once=True)
            restorer.state.adopt(target)
            restorer.call(target.script_class.methods["__setstate__"].graph, [target, state])
        self.host.state.adopt(source.root)
        if source.profiles:  # Now, so that they hear of every change to the module.
            self.profiles.drop_stale()

    @cached_property
    def profiles(self) -> ModuleProfiles:
        with compiling():
            from fuseline.runtime.profiling.modules import ModuleProfiles

        return ModuleProfiles(self.host, self.session, self.ports, self.source.profiles)

    def check(self, graph: Graph) -> None:
        """Refuse what cannot run. Passes may yet replace that, so their graphs are checked instead."""
        if not self.session.is_rewritten:
            self.host.fallback.check(graph)

    def call(self, function: ScriptFunction, args: Sequence[Item]) -> tuple[list[Item], Version | None]:
        """As `Host.call`. The first argument is the method's object."""
        if self.session.is_rewritten:
            return self.profiles.call(args[0], function, args[1:])
        return self.host.call(function.graph, args)

    def with_profiles(self, source: ModuleSource, owner: ScriptObject | None = None) -> ModuleSource:
        """`source`, with the graphs that passes have made. With `owner`, only that object's, which is its root."""
        stored = self.profiles.to_store() if self.session.is_rewritten else []
        if owner is not None:
            stored = [(source.root, *rest) for other, *rest in stored if other is owner]
        return replace(source, profiles=tuple(stored)) if self.session.is_rewritten else source

    def _forget_whole_calls(self) -> None:
        if "profiles" in vars(self):
            self.profiles.drop_stale()
        for method in list(self._methods.values()):
            method.whole_calls.clear()

    def note_whole_call(self, method: Method, version: Version) -> None:
        """With such a version, the next process can answer the call without reading the module."""
        code = self.session.code
        if method is self.stored_method and version.key not in code.whole_calls and self.is_as_loaded:
            with COMPILING:
                code.whole_calls.add(version.key)
                self.session.on_new_code(self.session)

    def source_to_cache(self) -> Source | None:
        """Cache the graph only for a module that runs as one native call. Any other is traced at each start anyway."""
        return self.source if self.is_as_loaded and self.session.code.whole_calls else None

    @property
    def is_as_loaded(self) -> bool:
        """Whether its file would give this state again. A `__setstate__` may have drawn random numbers."""
        return not self.host.state.has_changed and not self.source.unrestored

    def method(self, owner: ScriptObject, name: str) -> Method:
        if (owner, name) not in self._methods:
            self._methods.setdefault((owner, name), Method(self, owner, owner.script_class.methods[name]))
        return self._methods[owner, name]

    def hand_out(self, value: Item) -> Item:
        """A leaf as a caller gets it. Compiled code has folded the weights, so a caller never gets their memory."""
        if isinstance(value, np.ndarray) and self.host.state.is_constant(value):
            return value.copy()
        return self.as_model(value) if isinstance(value, ScriptObject) else value
