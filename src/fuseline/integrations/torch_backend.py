"""`torch.compile(backend="fuseline")`. AOTAutograd makes the forward and backward graphs, and each becomes a model."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from fuseline.errors import FuselineError, UnsupportedError
from fuseline.formats.fx.builder import module_of
from fuseline.formats.fx.live import Converter
from fuseline.formats.program import ModuleSource
from fuseline.ir import registry
from fuseline.runtime.model import Model, model_of
from fuseline.runtime.runners.module import ModuleRunner
from fuseline.runtime.session import Session, Stats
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
    session.stats, session.caches_partitions = stats, not options.get("freeze")

    def compile_forward(module: Any, inputs: Sequence[Any], freeze: bool = False) -> Any:
        if session.precision and not freeze:
            warnings.warn(
                f"a graph that needs gradients has no constant weights, so precision '{session.precision}' leaves "
                "them as they are. Call the model under torch.no_grad()",
                stacklevel=2,
            )
        facts = TracingContext.get().fw_metadata
        return _compile(module, session, facts.static_input_indices if freeze else (), facts.num_forward_returns)

    compilers = aot_autograd(
        fw_compiler=compile_forward,
        inference_compiler=functools.partial(compile_forward, freeze=bool(options.get("freeze"))),
        bw_compiler=lambda module, inputs: _compile(module, session, (), 0),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    return compilers(graph, example_inputs)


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
        return _CompiledGraph(module, session, frozen, visible)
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


class _CompiledGraph:
    """`frozen` are the places of the inputs to compile in, and `visible` counts the results that the caller sees."""

    def __init__(self, module: Any, session: Session, frozen: Sequence[int], visible: int) -> None:
        self._module, self._session, self._frozen = module, session, list(frozen)
        self._boxed_call = True  # Asks AOTAutograd for one list of arguments.
        self._count = len(module.graph.output_node().args[0])
        self._orders = _memory_orders(module, visible)
        self._general = self._build({})
        self._by_weights: dict[tuple[int, ...], tuple[list[int], Model]] = {}

    def _build(self, constants: Mapping[int, torch.Tensor]) -> tuple[list[int], Model]:
        converter = Converter(from_torch)
        with unset_fake_temporarily():  # AOTAutograd is still tracing, and the graph's own constants are real.
            places, results = converter.convert(self._module, constants)
        for place, order in self._orders.items():
            results[place] = converter.builder.call("torch.ops.aten.permute.default", [results[place], order], {})
        source = ModuleSource.of(module_of(converter.builder.finish(results)))
        return places, model_of(ModuleRunner.of(source, self._session))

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
