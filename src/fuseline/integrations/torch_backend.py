"""`torch.compile(backend="fuseline")`. AOTAutograd makes the forward and backward graphs, and each becomes a model."""

from __future__ import annotations

import functools
import io
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from fuseline.errors import FuselineError, UnsupportedError
from fuseline.formats.fx.builder import FxBuilder, module_of
from fuseline.formats.fx.live import Converter
from fuseline.formats.program import ModuleSource
from fuseline.ir import registry
from fuseline.ir.graph import Graph
from fuseline.ir.objects import ScriptFunction
from fuseline.runtime.loading import read_source
from fuseline.runtime.model import Model, model_of
from fuseline.runtime.runners.module import ModuleRunner
from fuseline.runtime.session import Session, Stats
from fuseline.runtime.store import file
from fuseline.runtime.store.cache import store_for
from fuseline.runtime.tensors import from_torch, to_tensors

stats = Stats()  # Of every graph that the backend has been given in this process.

_OPTIONS = ("freeze", "precision", "strict", "threads")
_MOST_FROZEN = 256  # Modules of one class share a graph. Past this many, their weights are ordinary inputs.


def backend(graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **modes: Any) -> Any:
    """`options` are `freeze`, a promise that the weights will not change, `precision`, `strict` and `threads`."""
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise FuselineError(f"the fuseline backend has no option '{unknown[0]}'. It has {', '.join(_OPTIONS)}")
    threads = options.get("threads") or torch.get_num_threads()
    session = Session(threads, strict=bool(options.get("strict")), precision=options.get("precision"))
    if session.precision and not options.get("freeze"):
        raise FuselineError(
            f"precision '{session.precision}' needs constant weights. Add \"freeze\": True to the options, "
            "which promises that they will not change"
        )
    session.stats, session.caches_programs = stats, bool(options.get("freeze"))
    session.caches_partitions = not session.caches_programs

    is_cacheable = not _may_train(graph, example_inputs) and not _has_custom_operator(graph)
    is_cached = is_cacheable and store_for(session) is not None
    if is_cached:
        from fuseline.integrations.aot_cache import Cacheable, caching

    def compile_graph(module: Any, frozen: Sequence[int], visible: int) -> Any:
        compiled = _compile(module, session, frozen, visible)
        return Cacheable(compiled, getattr(compiled, "describe", None)) if is_cached else compiled

    def compile_forward(module: Any, inputs: Sequence[Any], freeze: bool = False) -> Any:
        if session.precision and not freeze:
            warnings.warn(
                f"a graph that needs gradients has no constant weights, so precision '{session.precision}' leaves "
                "them as they are. Call the model under torch.no_grad()",
                stacklevel=2,
            )
        facts = TracingContext.get().fw_metadata
        return compile_graph(module, facts.static_input_indices if freeze else (), facts.num_forward_returns)

    compilers = aot_autograd(
        fw_compiler=compile_forward,
        inference_compiler=functools.partial(compile_forward, freeze=bool(options.get("freeze"))),
        bw_compiler=lambda module, inputs: compile_graph(module, (), 0),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    if not is_cached:
        return compilers(graph, example_inputs)
    with caching(functools.partial(_CompiledGraph.restore, session), bool(options.get("freeze"))):
        return compilers(graph, example_inputs)


def _has_custom_operator(graph: Any) -> bool:
    """AOTAutograd may trace through one, but its cache's key has only the name, which outlives a change to the body."""
    modules = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    targets = (getattr(node.target, "overloadpacket", node.target) for module in modules for node in module.graph.nodes)
    names = (target._qualified_op_name for target in targets if isinstance(target, torch._ops.OpOverloadPacket))
    return any(not name.startswith(("aten::", "prims::")) for name in names)


def _may_train(graph: Any, inputs: Sequence[Any]) -> bool:
    """A backward graph is compiled when it first runs, and by then AOTAutograd's cache is no longer ours to direct."""
    turns_gradients_on = any(node.target is torch._C._set_grad_enabled and node.args[0] for node in graph.graph.nodes)
    return (torch.is_grad_enabled() or turns_gradients_on) and any(getattr(x, "requires_grad", False) for x in inputs)


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """A checkpoint keeps its random draws. To replay them it would restore PyTorch's generator in mid-graph."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for kept in node, *(user for user in node.users if user.target is operator.getitem):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, inputs, **options)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the operators that Fuseline does not have."""
    gradients = {op: rule for op, rule in decomposition_table.items() if "backward" in str(op)}
    offered = {**gradients, **_core_aten_decompositions_post_autograd()}
    ours = {op: registry.find(op.name().partition(".")[0]) for op in offered}
    return {op: offered[op] for op, found in ours.items() if found is None or found.lower is None}


def _compile(module: Any, session: Session, frozen: Sequence[int], visible: int) -> Any:
    try:
        return _CompiledGraph(_convert(module, frozen, visible), session)
    except UnsupportedError as error:
        if session.strict:
            raise
        warnings.warn(f"a whole graph runs in PyTorch, outside Fuseline's generated code: {error}", stacklevel=2)
        names = (str(node.target) for node in module.graph.nodes if node.op == "call_function")
        stats.fallback_ops[:] = dict.fromkeys((*stats.fallback_ops, *names))
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)


def _memory_orders(module: Any, visible: int) -> dict[int, list[int]]:
    """The order in memory of the axes of each result that the caller sees, where eager's would not be row-major."""
    results: list[Any] = [getattr(node, "meta", {}).get("val") for node in module.graph.output_node().args[0]]
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    storages = [StorageWeakRef(x.untyped_storage()) if isinstance(x, torch.Tensor) else None for x in results + inputs]
    orders = {}
    for place, (x, storage) in enumerate(zip(results[:visible], storages, strict=False)):
        if storage is not None and sum(other is not None and other.cdata == storage.cdata for other in storages) == 1:
            steps = [step if isinstance(step, int) else step.node.hint for step in x.stride()]
            if None not in steps and (order := sorted(range(x.ndim), key=lambda axis: -steps[axis])) != sorted(order):
                orders[place] = order
    return orders


class _Converted(NamedTuple):
    """An fx graph as a method. It takes the arguments at `places`, and those at `frozen` are to be compiled in."""

    method: ScriptFunction
    places: list[int]
    frozen: list[int]
    results: int
    orders: dict[int, list[int]]


def _convert(module: Any, frozen: Sequence[int], visible: int) -> _Converted:
    """`visible` counts the results that the caller sees."""
    converter, orders = Converter(from_torch), _memory_orders(module, visible)
    with unset_fake_temporarily():  # AOTAutograd is still tracing, and the graph's own constants are real.
        places, results = converter.convert(module, {})
    for place, order in orders.items():
        results[place] = converter.builder.call("torch.ops.aten.permute.default", [results[place], order], {})
    return _Converted(converter.builder.finish(results), places, list(frozen), len(results), orders)


def _with_constants(graph: Graph, constants: Mapping[int, Any]) -> ScriptFunction:
    """A method's graph, with arrays in the place of some inputs. Those are numbered from after `self`."""
    builder, (owner, *inputs) = FxBuilder(), graph.inputs
    values = {owner: builder.graph.inputs[0]}
    for number, x in enumerate(inputs):
        values[x] = builder.value(constants[number]) if number in constants else builder.graph.add_input(x.type, x.name)
    for node in graph.nodes:
        builder.graph.append(node.copy(values))
    return builder.finish([values[x] for x in graph.outputs])


class _CompiledGraph:
    def __init__(self, converted: _Converted, session: Session) -> None:
        self._converted, self._session = converted, session
        _, places, self._frozen, self._count, self._orders = converted
        self._boxed_call = True  # Asks AOTAutograd for one list of arguments.
        self._general = places, self._load(converted.method)
        self._by_weights: dict[tuple[int, ...], tuple[list[int], Model]] = {}

    def describe(self) -> tuple[Any, ...]:
        """What `restore` takes. The method becomes the bytes of a `.fsl` file."""
        source = ModuleSource(Graph(), (), (), root=module_of(self._converted.method))
        file.write(stream := io.BytesIO(), source, (), (), self._session)
        return stream.getvalue(), *self._converted[1:]

    @classmethod
    def restore(cls, session: Session, description: tuple[Any, ...]) -> _CompiledGraph:
        source = read_source(description[0])
        assert isinstance(source, ModuleSource)
        return cls(_Converted(source.root.script_class.methods["forward"], *description[1:]), session)

    def _load(self, method: ScriptFunction) -> Model:
        return model_of(ModuleRunner.of(ModuleSource.of(module_of(method)), self._session))

    def _build(self, constants: Mapping[int, torch.Tensor]) -> tuple[list[int], Model]:
        method, places = self._converted[:2]
        arrays = {number: from_torch(constants[place]) for number, place in enumerate(places) if place in constants}
        return [place for place in places if place not in constants], self._load(_with_constants(method.graph, arrays))

    def _model_for(self, args: Sequence[Any]) -> tuple[list[int], Model]:
        key = tuple([args[place].data_ptr() for place in self._frozen])
        if key not in self._by_weights and len(self._by_weights) < _MOST_FROZEN:
            self._by_weights[key] = self._build({place: args[place] for place in self._frozen})
        return self._by_weights.get(key, self._general)

    def __call__(self, args: list[Any]) -> list[Any]:
        places, model = self._model_for(args) if self._frozen else self._general
        given = [args[place] for place in places]
        args.clear()
        result = to_tensors(model(*[from_torch(x) if isinstance(x, torch.Tensor) else x for x in given]))
        results = [result] if self._count == 1 else list(result or ())
        for place, order in self._orders.items():
            results[place] = results[place].movedim(tuple(range(len(order))), tuple(order)).detach()
        return results
