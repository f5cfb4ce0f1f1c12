"""Has PyTorch trace a module that takes a list of tensors, and explains why where it cannot."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator
from typing import Any

import torch

from fuseline.errors import FuselineError, InputError, UnsupportedError

_RECORDED = ("torch._functorch", "torch._C._functorch", "torch.autograd")


def _has_transforms(graph_module: Any) -> bool:
    graphs = (module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    targets = (node.target for graph in graphs for node in graph.nodes if node.op == "call_function")
    return any((getattr(target, "__module__", None) or "").startswith(_RECORDED) for target in targets)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """When a trace fails, PyTorch logs a traceback and prints the partial graph. The error says enough."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _trace(flat: Any, examples: list[torch.Tensor], dynamic: list[Any]) -> tuple[Any, dict[int, Any], bool]:
    shapes, failure = (dynamic,) if any(dynamic) else None, None
    try:
        exported = torch.export.export(flat, (examples,), dynamic_shapes=shapes, strict=False)
        if not _has_transforms(exported.graph_module):
            return exported.graph_module, _weights(exported), False
    except FuselineError:
        raise
    except Exception as error:  # A transform makes torch.export fail in many ways.
        failure = error
    from fuseline.integrations.transforms import trace_transformed

    if (traced := trace_transformed(flat, examples, dynamic)) is not None:
        return traced, {}, True
    if failure:
        raise failure
    return exported.graph_module, _weights(exported), False


def _weights(exported: Any) -> dict[int, Any]:
    held, specs = {**exported.state_dict, **exported.constants}, exported.graph_signature.input_specs
    if any(isinstance(x, torch.ScriptObject) for x in held.values()):
        raise UnsupportedError(
            "the function holds an object of a C++ class, such as a quantised layer's packed weights. Pass the "
            "quantised module itself to fuseline.compile, or trace the function with torch.jit.trace first"
        )
    return {place: held[spec.target] for place, spec in enumerate(specs) if spec.target is not None}


def trace(flat: Any, examples: list[torch.Tensor], dynamic: list[Any]) -> tuple[Any, dict[int, Any], bool]:
    """The graph module, the weight for each placeholder that is one, and whether autocast's casts are in the graph."""
    torch.clear_autocast_cache()  # Otherwise a cast weight passes from eager code into the trace, or the other way.
    try:
        with torch.no_grad(), _quietly():
            return _trace(flat, examples, dynamic)
    except FuselineError:
        raise
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise UnsupportedError(
            "the function's Python code depends on a tensor's values, so it cannot be captured as one graph. "
            'Use torch.compile(backend="fuseline"), or write the branch with torch.cond'
        ) from error
    except Exception as error:  # The function is the user's own code, and may raise anything.
        shown = ", ".join(str(tuple(x.shape)) for x in examples)
        raise InputError(
            f"the function cannot be captured for inputs of shapes {shown}: {first_line(error)}"
        ) from error
    finally:
        torch.clear_autocast_cache()
