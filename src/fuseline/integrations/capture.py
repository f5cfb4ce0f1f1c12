"""A PyTorch function as a model, captured with torch.export, and again when a call breaks what a capture assumed."""

from __future__ import annotations

import contextlib
import inspect
import io
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fuseline import formats
from fuseline.errors import FuselineError, InputError, UnsupportedError
from fuseline.formats.fx.builder import FxBuilder, module_of
from fuseline.formats.fx.live import Converter
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.integrations.saving import LiveCapture, as_source, guard_of, input_ports
from fuseline.ir.graph import Graph
from fuseline.ir.types import TensorType
from fuseline.ops.script.autocast import apply_region
from fuseline.prims.define import Array
from fuseline.runtime.arguments import split_examples
from fuseline.runtime.rehearsing import rehearse
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.captures import prepare_capture
from fuseline.runtime.runners.methods import LoadedModule
from fuseline.runtime.runners.module import ModuleRunner
from fuseline.runtime.session import BOUNDED_AXES, Session
from fuseline.runtime.tensors import from_torch, surrounding_autocast, to_tensors

_REMEMBERED_CALLS = 4096
_FORMS_BEFORE_WARNING = 16
_TENSORS = (torch.Tensor, np.ndarray)
_EXPORTING = threading.RLock()  # torch.export patches global state while it traces.


def capture(function: Any, examples: Any, session: Session) -> Runner:
    if isinstance(function, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        saved = io.BytesIO()
        torch.jit.save(function, saved)
        return ModuleRunner.of(formats.read(saved.getvalue()), session, prefers_torch=True)
    if isinstance(function, torch.export.ExportedProgram):
        function = function.module()
    if not callable(function):
        raise InputError(f"fuseline.compile takes a module or a function, not {type(function).__name__}")
    return CaptureRunner(function, *split_examples(examples), session)


class _Flattened(torch.nn.Module):  # type: ignore[misc]
    """The function as torch.export sees it: from tensors to leaves, with every other argument built in."""

    def __init__(self, function: Any, leaves: Sequence[Any], structure: Any) -> None:
        super().__init__()
        owner = getattr(function, "__self__", function)
        self.owner = owner if isinstance(owner, torch.nn.Module) else None
        self.structure = structure
        self.types = [TensorType(x.dtype, x.shape) if isinstance(x, np.ndarray) else x for x in leaves]
        found: list[Any] = []  # Not an attribute, since torch.export undoes what a module assigns.

        def call(tensors: Sequence[torch.Tensor]) -> list[Any]:
            pending, ranks = iter(tensors), [x.dim() for x in tensors]
            args, kwargs = structure.unflatten([next(pending) if isinstance(x, _TENSORS) else x for x in leaves])
            results, result_structure = pytree.tree_flatten(function(*args, **kwargs))
            if ranks != [x.dim() for x in tensors]:
                raise UnsupportedError(
                    "the function changes an argument's rank in place, which torch.export cannot capture. "
                    'Write `x = x.unsqueeze(0)` for `x.unsqueeze_(0)`, or use torch.compile(backend="fuseline")'
                )
            found.append(result_structure)
            return list(results)

        self.call = call
        self.result_structure: Callable[[], Any] = lambda: found[-1]

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self.call(tensors)


def _argument_key(leaf: Any) -> tuple[Any, ...]:
    """What must be equal for two arguments to share a capture. A tensor's sizes are left to the guard."""
    if not isinstance(leaf, np.ndarray):
        return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf
    return leaf.dtype, leaf.ndim, leaf.flags.c_contiguous


class CaptureRunner(Runner):
    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], session: Session) -> None:
        self._function, self.session = function, session
        self._weights: dict[Hashable, tuple[torch.Tensor, Array]] = {}
        self._captures: dict[Hashable, list[LiveCapture]] = {}
        self._sizes: dict[Hashable, list[list[set[int]]]] = {}  # The sizes seen on each axis of each tensor.
        self._by_layout: dict[Hashable, LiveCapture] = {}
        self._made: list[LiveCapture] = []  # Those for export included.
        self._root = module_of(FxBuilder().finish(()))
        self._module = LoadedModule(ModuleSource.of(self._root), session)
        first, _, _ = self._prepare(tuple(args), kwargs)
        outputs = Source.from_graph(first.method.function.graph).outputs
        super().__init__(session, input_ports(function, *self._by_position(tuple(args), kwargs)), outputs)

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        chosen, arrays, gives_arrays = self._prepare(inputs, named_inputs)
        results = chosen.method(*arrays)
        results = results if gives_arrays else to_tensors(results)
        if chosen.result_structure.is_leaf():
            return results
        count = chosen.result_structure.num_leaves
        return chosen.result_structure.unflatten([results] if count == 1 else results or ())

    def prepare(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> None:
        chosen, arrays, _ = self._prepare(inputs, named_inputs)
        rehearse(self.session, chosen.method, *arrays)

    def prepare_unprompted(self, ports: Sequence[Port]) -> None:
        for made in [made for captures in self._captures.values() for made in captures]:
            prepare_capture(made.method, made.leaves, self.session)

    def source(self) -> Source:
        return self._module.with_profiles(as_source(self._root, self._function, self._made, self), self._root)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        chosen, arrays, _ = self._prepare(inputs, named_inputs)
        return chosen.method.profiled(tuple(arrays), {}, rewritten)

    def trace(self, examples: Any, dynamic: Any) -> Any:
        from fuseline.integrations.export import trace_captured

        args, kwargs = self._by_position(*split_examples(examples))
        given, structure = pytree.tree_flatten((args, kwargs))
        leaves = [from_torch(x) if isinstance(x, torch.Tensor) else x for x in given]

        def capture(samples: list[torch.Tensor], axes: list[Any]) -> LiveCapture:
            with _EXPORTING:
                return self._capture(_Flattened(self._function, leaves, structure), samples, axes)

        return trace_captured(self._function, self._root, capture, args, kwargs, dynamic)

    def _prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[LiveCapture, list[Array], bool]:
        """The capture for a call, its arrays, and whether the caller gave arrays alone."""
        if kwargs:
            args, kwargs = self._by_position(args, kwargs)
        is_flat = not kwargs and all(isinstance(x, _TENSORS) for x in args)
        given, structure = (args, None) if is_flat else pytree.tree_flatten((args, dict(kwargs)))
        converted = {id(x): from_torch(x) for x in given if isinstance(x, torch.Tensor)}
        leaves = [converted.get(id(x), x) for x in given]
        arrays = [x for x in leaves if isinstance(x, np.ndarray)]
        form = (structure, surrounding_autocast(), *map(_argument_key, leaves))
        key = (form, *[(array.shape, array.strides) for array in arrays])
        try:
            chosen = self._by_layout.get(key)
        except TypeError as error:
            raise InputError(f"an argument must be a tensor, a container or a constant: {error}") from None
        if chosen is None:
            with _EXPORTING:
                chosen = self._choose(form, leaves, structure or pytree.tree_structure((args, {})))
            if len(self._by_layout) >= _REMEMBERED_CALLS:
                self._by_layout.clear()
            self._by_layout[key] = chosen
        if chosen.reshapes:
            arrays = [x for x in given if isinstance(x, _TENSORS)]
        return chosen, arrays, bool(arrays) and not converted

    def _by_position(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Pass by position whatever can be, so that naming an argument does not cost another capture."""
        try:
            bound = inspect.signature(getattr(self._function, "forward", self._function)).bind(*args, **kwargs)
        except ValueError:
            return args, dict(kwargs)
        except TypeError as error:
            raise InputError(f"the arguments do not fit the function: {error}") from None
        return bound.args, dict(sorted(bound.kwargs.items()))

    def _choose(self, form: Hashable, leaves: Sequence[Any], structure: Any) -> LiveCapture:
        # Tensors of their own, since torch.export would take one that is passed twice for a single input.
        examples = [_example(x) for x in leaves if isinstance(x, np.ndarray)]
        for existing in self._captures.get(form, ()):
            if existing.admits(examples):
                return existing
        if form not in self._sizes and len(self._sizes) == _FORMS_BEFORE_WARNING:
            warnings.warn(
                f"the function has been captured for {_FORMS_BEFORE_WARNING} kinds of call. Each new value of an "
                "argument that is not a tensor costs a capture, so pass a number that keeps changing as a tensor",
                stacklevel=5,
            )
        seen = self._sizes.setdefault(form, [[set() for _ in x.shape] for x in examples])
        bounded = [axis for axis, name in enumerate(BOUNDED_AXES) if name in self.session.bounds]
        dynamic = []
        for example, axes in zip(examples, seen, strict=True):
            for size, sizes in zip(example.shape, axes, strict=True):
                sizes.add(size)
            varying = [axis for axis, sizes in enumerate(axes) if len(sizes) > 1 or axis in bounded]
            dynamic.append({axis: torch.export.Dim.AUTO for axis in varying if example.shape[axis] > 1} or None)
        made = self._capture(_Flattened(self._function, leaves, structure), examples, dynamic)
        self._captures.setdefault(form, []).append(made)
        return made

    def _capture(self, flat: _Flattened, examples: list[torch.Tensor], dynamic: list[Any]) -> LiveCapture:
        exported = _export(flat, examples, dynamic)
        held = {**exported.state_dict, **exported.constants}
        specs = exported.graph_signature.input_specs
        constants = {place: held[spec.target] for place, spec in enumerate(specs) if spec.target is not None}
        converter = Converter(self._weight)
        _, results = converter.convert(exported.graph_module, constants)
        function = converter.builder.finish(results)
        if autocast := surrounding_autocast():  # torch.export records only the regions that begin inside the function.
            apply_region(function.graph.nodes, autocast)
        self._module.check(function.graph)
        name = f"capture{len(self._root.script_class.methods)}"
        self._root.script_class.methods[name] = function
        placeholders = exported.graph.find_nodes(op="placeholder")
        traced = [node.meta["val"] for place, node in enumerate(placeholders) if place not in constants]
        made = LiveCapture(
            name,
            self._module.method(self._root, name),
            flat.structure,
            flat.types,
            *guard_of(traced, examples),
            flat.result_structure(),
            autocast,
            reshapes=any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in exported.graph.nodes),
        )
        self._made.append(made)
        return made

    def _weight(self, tensor: torch.Tensor) -> Array:
        """A copy, made once, so that every capture has the weights as they first were."""
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._weights:
            self._weights[key] = tensor.detach(), from_torch(tensor).copy(order="K")
        return self._weights[key][1]


def _example(array: Array) -> torch.Tensor:
    tensor = to_tensors(array)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _export(flat: _Flattened, examples: list[torch.Tensor], dynamic: list[Any]) -> Any:
    shapes = (dynamic,) if any(dynamic) else None
    try:
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):  # It prints the partial graph when it fails.
            return torch.export.export(flat, (examples,), dynamic_shapes=shapes, strict=False)
    except FuselineError:
        raise
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise UnsupportedError(
            "the function's Python code depends on a tensor's values, so it cannot be captured as one graph. "
            'Use torch.compile(backend="fuseline"), or write the branch with torch.cond'
        ) from error
    except Exception as error:  # The function is the user's own code, and may raise anything.
        shown = ", ".join(str(tuple(x.shape)) for x in examples)
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(f"the function cannot be captured for inputs of shapes {shown}: {reason}") from error
