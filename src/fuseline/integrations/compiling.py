"""`fuseline.compile`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import fuseline.runtime.loading  # noqa: F401  # It makes models picklable.
from fuseline.errors import FuselineError, reporting_memory
from fuseline.interrupts import whole_imports
from fuseline.runtime.model import Model, model_of
from fuseline.runtime.session import Session, UserPass


def compile(
    module_or_function: Callable[..., Any],
    example_inputs: Any,
    threads: int | None = None,
    bounds: Mapping[str, int] | None = None,
    strict: bool = False,
    *,
    precision: str | None = None,
    passes: Iterable[UserPass] = (),
    operators: Mapping[str, Any] | None = None,
) -> Model:
    """Capture a PyTorch module or function, with its weights as they are now. The options are those of `load`.

    `example_inputs` is a tuple of arguments, a dictionary of named ones, or a single tensor.
    """
    session = Session(threads, bounds, strict, precision, passes, operators)
    session.caches_programs = not session.is_extended
    if importlib.util.find_spec("torch") is None:
        raise FuselineError("fuseline.compile needs PyTorch. Install it, or use fuseline.load on a saved model")
    with whole_imports(), reporting_memory():
        from fuseline.integrations.capture import capture

        runner = capture(module_or_function, example_inputs, session)
    session.warn_of_unused_bounds(runner.inputs)
    return model_of(runner)
