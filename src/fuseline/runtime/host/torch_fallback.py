"""Falling back to PyTorch, and the operators that never run at all."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.interrupts import whole_imports
from fuseline.ir.graph import Block, Node
from fuseline.ir.objects import Device, Item, map_leaves
from fuseline.ir.quantized import any_quantized
from fuseline.ir.registry import split_keywords
from fuseline.lower.calling import as_results
from fuseline.lower.evaluator import unknown_operators
from fuseline.ops.script import autocast
from fuseline.runtime.host.fallback import Fallback
from fuseline.runtime.tensors import to_arrays, to_tensors

_AUTOGRAD = (
    "it takes gradients inside its graph, which needs PyTorch's autograd. Write the derivative with torch.func.grad, "
    "and pass that function to fuseline.compile or torch.compile"
)
_OUTSIDE = "a model may not touch files, other processes or Python"
_MKLDNN = (
    "torch.jit.save leaves out the weights of a module from torch.jit.optimize_for_inference, so PyTorch cannot load "
    "it either. Save the module before it is optimised, or pass the optimised one to fuseline.compile"
)
_FORBIDDEN = {
    "prim::ConstantMKLDNNTensor": _MKLDNN,
    **dict.fromkeys(("aten::grad", "aten::backward"), _AUTOGRAD),
    **dict.fromkeys(("aten::save", "aten::from_file", "prim::PythonOp", "prim::IgnoredPythonOp"), _OUTSIDE),
}
_FORBIDDEN_DOMAINS = ("debugprims::", "c10d", "_c10d", "prim::rpc", "image::", "video_reader::", "torchaudio::sox")


def refuse_forbidden(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.kind in _FORBIDDEN or node.kind.startswith(_FORBIDDEN_DOMAINS):
            raise UnsupportedError(f"the model uses {node.origin or node.kind}: {_FORBIDDEN.get(node.kind, _OUTSIDE)}")


class TorchFallback(Fallback):
    runtime = "PyTorch"
    _unknown: Sequence[str] = ()

    def check(self, graph: Block) -> None:
        """A branch may never be taken, so it is left until it is."""
        refuse_forbidden(node for node in graph.walk() if node.block is graph or _FORBIDDEN.get(node.kind) == _OUTSIDE)
        self._unknown = unknown_operators(graph.walk(), self._session.operators)
        if certain := unknown_operators(graph.nodes, self._session.operators):
            self._require_allowed(certain[0], "")

    def _require_allowed(self, kind: str, reason: str) -> None:
        kinds = ", ".join(dict.fromkeys((kind, *self._unknown)))
        problem = f"the model uses operators that Fuseline cannot compile: {kinds}{reason}"
        if self._session.strict:
            raise UnsupportedError(f"{problem}. Without strict mode they would run in PyTorch")
        if not sys.modules.get("torch") and importlib.util.find_spec("torch") is None:
            raise UnsupportedError(f"{problem}. Install PyTorch, and they will run in it")

    def _find(self, node: Node, args: list[Item], cause: UnsupportedError) -> Callable[[], Sequence[Item]]:
        refuse_forbidden([node])
        if any_quantized(args):  # PyTorch would see plain tuples.
            raise cause.with_traceback(None)
        self._require_allowed(node.kind, "" if node.kind in self._unknown else f" ({cause})")
        if "torch" not in sys.modules:
            with whole_imports():
                importlib.import_module("torch")
        return partial(self._run, _torch_operator(node), node, args)

    def _run(self, operator: Any, node: Node, args: list[Item]) -> Sequence[Item]:
        torch = importlib.import_module("torch")
        converted = map_leaves(to_tensors(args), lambda x: torch.device(x) if isinstance(x, Device) else x)
        positional, named = split_keywords(node, converted)
        self._note_writes(operator, args, None)  # Beforehand too, for whoever must keep what they held.
        try:
            with torch.no_grad(), _autocast_of(node):
                result = operator(*positional, **named)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise RunError(f"{node.origin or node.kind} failed in PyTorch: {error}") from error
        result = to_arrays(result)
        self._note_writes(operator, args, result)
        return as_results(node, result)

    def _note_writes(self, operator: Any, args: list[Item], result: Item) -> None:
        """A weight that PyTorch may have written, or has made a view of, is no longer a constant."""
        schemas = [operator._schema] if hasattr(operator, "_schema") else operator._schemas.values()
        may_write = any(schema.is_mutable for schema in schemas)
        results: list[Item] = []
        map_leaves(result, results.append)

        def note(x: Item) -> None:
            arrays = [y for y in results if isinstance(y, np.ndarray)]
            if isinstance(x, np.ndarray) and (may_write or any(np.may_share_memory(x, y) for y in arrays)):
                self._state.will_write(x)

        map_leaves(args, note)


def _autocast_of(node: Node) -> Any:
    """An exported region also reaches the operators that PyTorch calls from within this one."""
    torch, dtype = importlib.import_module("torch"), node.attrs.get(autocast.REGION)
    if dtype is None or not autocast.is_exported(node):
        return contextlib.nullcontext()
    return torch.autocast("cpu", getattr(torch, dtype, None), enabled=dtype != autocast.OFF)


def _torch_operator(node: Node) -> Any:
    domain, _, name = node.kind.partition("::")
    torch = importlib.import_module("torch")
    try:
        packet = getattr(getattr(torch.ops, domain), name)
        operator = getattr(packet, node.attrs["overload"]) if "overload" in node.attrs else packet
    except (AttributeError, RuntimeError):
        operator = None
    if not isinstance(operator, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        raise UnsupportedError(
            f"neither Fuseline nor PyTorch knows {node.kind}. If a library defines it, import that library first. "
            "If it is your own, give it in `operators`"
        )
    return operator
