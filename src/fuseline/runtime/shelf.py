"""A model's compilations as plain data: those made in this process, and those that a file offers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakSet

from fuseline import log
from fuseline.errors import FormatError

if TYPE_CHECKING:
    from fuseline.cpu.launch.links import Program, Weight
    from fuseline.prims.define import Array
    from fuseline.runtime.premises import Premises

Symbols: TypeAlias = tuple[tuple[str | None, ...], ...]  # For each input, the name of each axis that may vary.

_MOST_KEPT = 256


@dataclass(frozen=True, eq=False)
class Label:
    """How a compilation is found again.

    One that `is_whole_call` takes the model's inputs and gives its outputs, so its premises are all that need to hold.
    Any other is a part of a call, which the host finishes. That part is traced again, with the same `symbols`, and the
    code is used if the trace has the same digest.
    """

    premises: Premises
    is_whole_call: bool = False
    trace: str | None = None
    symbols: Symbols = ()


@dataclass(frozen=True)
class Compiled:
    """`checksums` are of the weights that the model could still write to, as they were when it was compiled."""

    label: Label
    program: Program
    weights: Mapping[Weight, Array]
    launches: int
    arena_bytes: int
    checksums: Mapping[Weight, int] = field(default_factory=dict)
    pool: bytes = b""  # The thread pool's code, if the program uses it.


class Shelf:
    def __init__(self) -> None:
        self._stored: dict[Label, Callable[[], Compiled]] = {}
        self._made: list[Compiled] = []
        self.whole_parts: WeakSet[Label] = WeakSet()  # Parts that a call of the module, as it was loaded, came down to.

    def stock(self, stored: Iterable[tuple[Label, Callable[[], Compiled]]]) -> None:
        self._stored.update(stored)

    @property
    def has_whole_call(self) -> bool:
        return any(label.is_whole_call for label in self._stored)

    def add(self, compiled: Compiled) -> None:
        trace = compiled.label.trace
        others = [other for other in self._made if trace is None or other.label.trace != trace]
        self._made = [*others, compiled][-_MOST_KEPT:]

    def everything(self) -> list[Compiled]:
        return [*filter(None, map(self.take, list(self._stored))), *self._made][-_MOST_KEPT:]

    def around(self, whole_call: Label | None) -> list[Compiled]:
        """Everything, for a module whose `forward` comes down to `whole_call` in its present state."""
        return self._marked(lambda label: label is whole_call)

    def as_loaded(self) -> list[Compiled]:
        """Everything, for a model whose state has never changed."""
        return self._marked(lambda label: label.is_whole_call or label in self.whole_parts)

    def _marked(self, is_whole: Callable[[Label], bool]) -> list[Compiled]:
        return [replace(x, label=replace(x.label, is_whole_call=is_whole(x.label))) for x in self.everything()]

    def stored_for(self, arrays: Sequence[Array]) -> list[Label]:
        return [label for label in list(self._stored) if label.premises.objection(arrays) is None]

    def whole_call(self, arrays: Sequence[Array]) -> Compiled | None:
        labels = [label for label in self.stored_for(arrays) if label.is_whole_call]
        return next(filter(None, map(self.take, labels)), None)

    def take(self, label: Label) -> Compiled | None:
        """None for one that turns out to be damaged, which is forgotten."""
        read = self._stored.get(label)
        try:
            return read() if read else None
        except FormatError as error:
            log.write("cache", str(error))
            self._stored.pop(label, None)
            return None
