"""What a `Model` asks of its source, once that has been read."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fuseline.errors import UnsupportedError
from fuseline.runtime.function import Function

if TYPE_CHECKING:
    from fuseline.export.examples import Dynamic
    from fuseline.formats.source import Port, Source
    from fuseline.ir.graph import Graph
    from fuseline.runtime.code_cache import VersionKey
    from fuseline.runtime.session import Session
    from fuseline.trace import Tensor


class Runner(abc.ABC):
    """`function` has the versions that are a whole call, from arrays to the results. A model tries it first."""

    def __init__(self, session: Session, inputs: Iterable[Port], outputs: Iterable[Port]) -> None:
        self.session, self.inputs, self.outputs = session, tuple(inputs), tuple(outputs)
        self.function = Function(session)

    @abc.abstractmethod
    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def source(self) -> Source:
        """The graph and weights as they are now."""

    def prepare(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> None:
        """Compile what such a call needs, and leave no other mark."""
        from fuseline.runtime.rehearsing import rehearse

        rehearse(self.session, self.call, inputs, named_inputs)

    def prepare_unprompted(self, ports: Sequence[Port]) -> None:
        """As `prepare`, for made-up inputs. `ports` says which are optional."""
        from fuseline.runtime.guessing import prepare_for_samples

        prepare_for_samples(self.prepare, ports, self.session)

    def compile_ahead(self) -> None:  # noqa: B027
        """Compile now what the first call would, if that can be told without one."""

    def whole_call_keys(self) -> Collection[VersionKey]:
        """The keys of the versions that are a whole call of `source`."""
        return ()

    def trace(self, examples: Any, dynamic: Dynamic) -> tuple[Graph, list[str]]:
        """The primitive graph to export, and its outputs' names."""
        raise UnsupportedError("this kind of model cannot be exported")

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        """A call's profiled graph, before or after the user's passes, and the call's arguments as that takes them."""
        raise UnsupportedError("only a module with a forward method and no hooks has one graph")

    def lower(self, inputs: list[Tensor]) -> list[Tensor]:
        """A whole call under the current trace, for a model that is one functional graph."""
        raise UnsupportedError("the model is not one native call")

    # Only a module has attributes and members.

    def names(self) -> Iterable[str]:
        return ()

    def attribute(self, name: str, model: Any) -> Any:
        raise AttributeError(f"the model has no attribute '{name}'")

    def assign(self, name: str, value: Any) -> bool:
        """Tells whether there is such an attribute."""
        return False

    def member(self, key: int | str) -> Any:
        raise TypeError("only a TorchScript module has members")

    def __str__(self) -> str:
        return f"({', '.join(port.name for port in self.inputs)})"
