"""Letting AOTAutograd's own disk cache keep the backend's inference graphs, which spares a later process their tracing.

It keeps any `OutputCode` that it can pickle, if it is told to bundle them. Dynamo has no such cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode

from fuseline.errors import FuselineError
from fuseline.runtime.store import native

_RESTORE: ContextVar[Callable[[Any], Any]] = ContextVar("restore")


class Cacheable(OutputCode):  # type: ignore[misc]
    """A compiled graph. `describe` gives what is stored for it, and is None for one that must not be."""

    def __init__(self, run: Callable[[list[Any]], Any], describe: Callable[[], Any] | None) -> None:
        super().__init__()
        self._run: Any = run
        self._describe, self._description, self._boxed_call = describe, None, True

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        """It is called on a copy."""
        if self._describe is None:
            raise BypassAOTAutogradCache("the graph runs in PyTorch")
        try:
            native.require_one_build()
            self._description, self._run, self._describe = self._describe(), None, None
        except FuselineError as error:
            raise BypassAOTAutogradCache(str(error)) from None

    def post_compile(self, example_inputs: Sequence[Any], constants: Any, graph_kwargs: Any) -> None:
        self._run, self._description = _RESTORE.get()(self._description), None


@contextmanager
def caching(restore: Callable[[Any], Any], *options: object) -> Iterator[None]:
    """AOTAutograd's key says nothing of the backend, so a tag adds the build and `options`."""
    tag = f"{torch.compiler.config.cache_key_tag} fuseline {native.running_build()} {options}"
    token = _RESTORE.set(restore)
    try:
        with (
            torch._functorch.config.patch(force_autograd_cache=True, bundled_autograd_cache=True),
            torch.compiler.config.patch(cache_key_tag=tag),
        ):
            yield
    finally:
        _RESTORE.reset(token)
