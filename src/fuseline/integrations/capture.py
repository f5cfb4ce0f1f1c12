"""A PyTorch function as a model, captured with torch.export, and again when a call breaks what a capture assumed."""

from __future__ import annotations

import contextlib
import inspect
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
from fuseline.integrations import caches
from fuseline.integrations.saving import LiveCapture, as_source, guard_of, input_ports, operations_of
from fuseline.integrations.scripting import as_torchscript
from fuseline.integrations.single_sizes import neighbouring_calls
from fuseline.integrations.tracing import trace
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
    if (archive := as_torchscript(function)) is not None:
        return ModuleRunner.of(formats.read(archive), session, prefers_torch=True)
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
            given = structure.unflatten([next(pending) if isinstance(x, _TENSORS) else x for x in leaves])
            args, kwargs = caches.closed(given)
            result = function(*args, **kwargs)
            results, result_structure = pytree.tree_flatten(caches.opened(result))
            changed, cache_structure = pytree.tree_flatten(caches.opened(caches.caches_in((args, kwargs))))
            if ranks != [x.dim() for x in tensors]:
                raise UnsupportedError(
                    "the function changes an argument's rank in place, which torch.export cannot capture. "
                    'Write `x = x.unsqueeze(0)` for `x.unsqueeze_(0)`, or use torch.compile(backend="fuseline")'
                )
            found.append((result_structure, cache_structure, bool(caches.caches_in((args, kwargs, result)))))
            return [*results, *changed]

        self.call = call
        self.structures: Callable[[], tuple[Any, Any, bool]] = lambda: found[-1]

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
        self._unvaried: list[tuple[LiveCapture, Hashable, list[Any], list[list[int]]]] = []
        self._root = module_of(FxBuilder().finish(()))
        self._module = LoadedModule(ModuleSource.of(self._root), session)
        first, _, _ = self._prepare(tuple(args), kwargs)
        outputs = Source.from_graph(first.method.function.graph).outputs
        super().__init__(session, input_ports(function, *self._by_position(tuple(args), kwargs)), outputs)

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        chosen, arrays, gives_arrays = self._prepare(inputs, named_inputs)
        results = chosen.method(*arrays)
        if chosen.has_caches:
            return _with_caches(chosen, to_tensors(results), self._by_position(inputs, named_inputs))
        results = results if gives_arrays else to_tensors(results)
        if chosen.result_structure.is_leaf():
            return results
        count = chosen.result_structure.num_leaves
        return chosen.result_structure.unflatten([results] if count == 1 else results or ())

    def prepare(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> None:
        chosen, arrays, _ = self._prepare(inputs, named_inputs)
        rehearse(self.session, chosen.method, *arrays)

    def prepare_unprompted(self, ports: Sequence[Port]) -> None:
        self._capture_neighbours()
        for made in [made for captures in self._captures.values() for made in captures]:
            prepare_capture(made.method, made.leaves, self.session)

    def source(self) -> Source:
        self._capture_neighbours()
        return self._module.with_profiles(as_source(self._root, self._function, self._made, self), self._root)

    def _bounds(self) -> dict[int, int]:
        bounds = self.session.bounds
        return {axis: bounds[name] for axis, name in enumerate(BOUNDED_AXES) if name in bounds}

    def _capture_neighbours(self) -> None:
        """Capture the same calls at the small sizes that PyTorch treats apart, and at a large one."""
        with _EXPORTING:
            while self._unvaried:
                made, form, leaves, may_vary = self._unvaried.pop(0)
                autocast = torch.autocast("cpu", getattr(torch, made.autocast or "bfloat16"), bool(made.autocast))
                for resized in neighbouring_calls(made.traced, leaves, may_vary, self._bounds()):
                    with contextlib.suppress(FuselineError), autocast:  # The function may refuse these sizes.
                        self._choose(form, resized, made.structure, is_a_call=False)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        chosen, arrays, _ = self._prepare(inputs, named_inputs)
        return chosen.method.profiled(tuple(arrays), {}, rewritten)

    def trace(self, examples: Any, dynamic: Any) -> Any:
        from fuseline.integrations.export import trace_captured

        args, kwargs = caches.opened(self._by_position(*split_examples(examples)))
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
        given, structure = (args, None) if is_flat else pytree.tree_flatten(caches.opened((args, dict(kwargs))))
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

    def _choose(self, form: Hashable, leaves: Sequence[Any], structure: Any, is_a_call: bool = True) -> LiveCapture:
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
        dynamic, may_vary = [], []
        for example, axes in zip(examples, seen, strict=True):
            for size, sizes in zip(example.shape, axes, strict=True):
                sizes.add(size)
            varying = [axis for axis, sizes in enumerate(axes) if len(sizes) > 1 or axis in self._bounds()]
            may_vary.append(varying)
            dynamic.append({axis: torch.export.Dim.AUTO for axis in varying if example.shape[axis] > 1} or None)
        made = self._capture(_Flattened(self._function, leaves, structure), examples, dynamic)
        self._captures.setdefault(form, []).append(made)
        if is_a_call and any(may_vary):
            stand_ins = [np.empty_like(x) if isinstance(x, np.ndarray) else x for x in leaves]
            self._unvaried.append((made, form, stand_ins, may_vary))
        return made

    def _capture(self, flat: _Flattened, examples: list[torch.Tensor], dynamic: list[Any]) -> LiveCapture:
        module, constants, has_casts = trace(flat, examples, dynamic)
        converter = Converter(self._weight)
        _, results = converter.convert(module, constants)
        function = converter.builder.finish(results)
        if (autocast := surrounding_autocast()) and not has_casts:  # torch.export records only inner regions.
            apply_region(function.graph.nodes, autocast)
        self._module.check(function.graph)
        name = f"capture{len(self._root.script_class.methods)}"
        self._root.script_class.methods[name] = function
        placeholders = module.graph.find_nodes(op="placeholder")
        traced = [node.meta["val"] for place, node in enumerate(placeholders) if place not in constants]
        result_structure, cache_structure, has_caches = flat.structures()
        made = LiveCapture(
            name,
            self._module.method(self._root, name),
            flat.structure,
            flat.types,
            *guard_of(traced, examples),
            result_structure,
            autocast,
            reshapes=any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in module.graph.nodes),
            traced=traced,
            operations=operations_of(module.graph),
            cache_structure=cache_structure,
            has_caches=has_caches,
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


def _with_caches(chosen: LiveCapture, results: Any, arguments: Any) -> Any:
    """A call's result, once the caches among its arguments have been changed as the function changes them."""
    count = chosen.result_structure.num_leaves
    leaves = [results] if count + chosen.cache_structure.num_leaves == 1 else results or ()
    changed = caches.closed(chosen.cache_structure.unflatten(leaves[count:]))
    for cache, new in zip(caches.caches_in(arguments), changed, strict=True):
        caches.update(cache, new)
    return caches.closed(chosen.result_structure.unflatten(leaves[:count]))
