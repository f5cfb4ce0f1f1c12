"""Capturing a function for export: keeping its sizes dynamic, and finding out whether the capture holds at others."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.export.modules import trace_method
from fuseline.ir import dims
from fuseline.ir.objects import ScriptFunction, ScriptObject
from fuseline.ir.types import FLOATS
from fuseline.prims.define import Array
from fuseline.prims.interpreter import interpret
from fuseline.runtime.tensors import from_torch


@contextlib.contextmanager
def general_capture() -> Iterator[None]:
    """By default torch assumes that no size is 1, not even a slice's, and unrolls a recurrent layer to type it."""
    import torch
    from torch.export._patches import _register_rnn_while_loop_decomposition as typed_by
    from torch.fx.experimental import _config

    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("torch._subclasses.fake_tensor")  # It logs each size tried that the model refuses.
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(_config.patch(backed_size_oblivious=True))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            operator = getattr(torch.ops.aten, name).input
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(typed_by(operator, _recurrent_results))
            operator._dispatch_cache.clear()
        yield


def agree(root: ScriptObject, captured: Any, other: Any, samples: list[Any]) -> bool:
    """Whether two captures give the same results at the sizes of `samples`."""
    try:
        ours, theirs = (_results(root, x.method.function, samples) for x in (captured, other))
    except FuselineError:
        return False
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _results(root: ScriptObject, function: ScriptFunction, samples: list[Any]) -> list[Array]:
    """For seeded floats, and for ones where a tensor may hold indices or a mask."""
    names = [f"input{place}" for place in range(len(samples))]
    graph, _ = trace_method(root, function, names, list(map(from_torch, samples)), {})
    random, arrays = np.random.default_rng(0), []
    for value in graph.inputs:
        shape = list(map(dims.traced_value, value.shape))
        arrays.append(np.asarray(random.normal(size=shape) if value.dtype in FLOATS else np.ones(shape), value.dtype))
    return list(interpret(graph, arrays))


def _is_close(a: Array, b: Array) -> bool:
    is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and np.allclose(a.astype(float), b.astype(float), rtol=1e-3, atol=1e-4, equal_nan=True)


def _recurrent_results(x: Any, hidden: Any, *options: Any) -> tuple[Any, ...]:
    """Only their types count: the captured graph keeps the operator itself."""
    *_, bidirectional, batch_first = options
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    return y.transpose(0, 1) if batch_first else y, *(state.new_empty(state.shape) for state in states)
