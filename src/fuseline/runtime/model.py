"""What `fuseline.load` and `fuseline.compile` return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline.formats.source import Port
from fuseline.runtime.session import Session, Stats


class Model:
    """A callable model. It is compiled on its first call, and is safe to call from many threads.

    NumPy in gives NumPy out, and torch in gives torch out. One result comes bare, and several as a tuple.
    """

    def __init__(self, session: Session, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._session = session
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    @property
    def stats(self) -> Stats:
        return self._session.stats

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        raise NotImplementedError
