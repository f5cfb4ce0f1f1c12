"""Settings under which torch.export keeps the sizes dynamic that an exported file can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def general_capture() -> Iterator[None]:
    """By default torch assumes that no size is 1, not even a slice's, and unrolls a recurrent layer to type it."""
    import torch
    from torch.export._patches import _register_rnn_while_loop_decomposition as typed_by
    from torch.fx.experimental import _config

    with contextlib.ExitStack() as stack:
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            operator = getattr(torch.ops.aten, name).input
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(typed_by(operator, _recurrent_results))
            operator._dispatch_cache.clear()
        yield


def _recurrent_results(x: Any, hidden: Any, *options: Any) -> tuple[Any, ...]:
    """Only their types count: the captured graph keeps the operator itself."""
    *_, bidirectional, batch_first = options
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    return y.transpose(0, 1) if batch_first else y, *(state.new_empty(state.shape) for state in states)
