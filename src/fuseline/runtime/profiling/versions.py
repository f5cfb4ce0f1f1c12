"""A function's profiled graphs, each as the user's passes left it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fuseline import log
from fuseline.errors import GraphError, InputError
from fuseline.formats.graphs import detached
from fuseline.ir.constants import CONSTANT
from fuseline.ir.custom import assuming_pure
from fuseline.ir.effects import GUARD
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, map_leaves
from fuseline.ir.verifier import verify
from fuseline.lower import guards
from fuseline.lower.state import Slot
from fuseline.runtime.compiler import compiling
from fuseline.runtime.function import MOST_VERSIONS
from fuseline.runtime.profiling.profiler import Profile, Subject, profile, pure_kinds


class Runnable(Protocol):
    def run(self, args: Sequence[Item]) -> Any: ...

    def discard(self) -> None: ...


@dataclass(frozen=True, eq=False)
class _Version:
    profile: Profile
    runnable: Runnable
    folded: Sequence[tuple[Slot, Item]]


class ProfiledFunction:
    """`link` makes a graph ready to run. Without passes, it has only the `stored` profiles, and makes no others."""

    def __init__(
        self, subject: Subject, link: Callable[[Graph], Runnable], stored: Iterable[Sequence[Any]] = ()
    ) -> None:
        self._subject, self._link = subject, link
        self._changed: dict[str, None] = {}  # The attributes for which a version was dropped.
        self._versions = () if subject.session.passes else tuple(self._version(Profile(*each)) for each in stored)

    @property
    def profiles(self) -> list[Profile]:
        return [version.profile for version in self._versions]

    def call(self, args: Sequence[Item]) -> Any:
        """A call fails its own profile if the passes change the numbers that a size comes from.

        It is then profiled without a run, which leaves such sizes open.
        """
        failed: list[_Version] = []
        added = 0
        while True:
            if (version := self._find(args, failed)) is None:
                version, added = self._add(args, failed, may_run=not added), added + 1
            try:
                results = version.runnable.run(args)
            except guards.MidwayGuardFailed as failure:
                if added > 1:  # The guard is the source's own, or a pass put it in.
                    raise
                log.write("guards", f"starting again, because {failure}")
                failed.append(version)
                continue
            if version in self._versions[1:]:
                self._versions = version, *(other for other in self._versions if other is not version)
            return results

    def rewritten(self, args: Sequence[Item], may_run: bool = True) -> Graph:
        return (self._find(args, ()) or self._add(args, (), may_run)).profile.graph

    def drop_stale(self) -> None:
        """Drop each version that took an attribute for a constant which has changed since."""
        state, versions = self._subject.host.state, self._versions
        changed = {
            version: [slot.name for slot, item in version.folded if slot.get() is not item or not state.fold(slot)]
            for version in versions
        }
        self._changed |= {name: None for names in changed.values() for name in names}
        self._keep([version for version in versions if not changed[version]], versions)

    def _keep(self, kept: Sequence[_Version], among: Sequence[_Version]) -> None:
        self._versions = tuple(kept)
        for version in among:
            if version not in kept:
                version.runnable.discard()

    def _find(self, args: Sequence[Item], failed: Sequence[_Version]) -> _Version | None:
        return next((x for x in self._versions if x not in failed and self._admits(x.profile.entry, args)), None)

    def _admits(self, entry: Graph, args: Sequence[Item]) -> bool:
        env, sees_strides = dict(zip(entry.inputs, args, strict=True)), not self._subject.host.is_functional
        for node in entry.nodes:
            if node.kind == CONSTANT:
                env[node.output] = node.attrs["value"]
            elif node.kind != GUARD:
                env[node.output] = env[node.inputs[0]].attributes.get(node.attrs["name"])
            elif guards.passes(node, env[node.inputs[0]], env, sees_strides) != 1:
                return False
        return True

    def _add(self, args: Sequence[Item], failed: Sequence[_Version], may_run: bool = True) -> _Version:
        session = self._subject.session
        if not session.passes and self._changed:
            raise InputError(
                f"the model was saved as its passes had rewritten it, with {', '.join(map(repr, self._changed))} as "
                "a constant, which has changed since. Load it with those `passes`"
            )
        if not session.passes:
            given = map_leaves(list(args), lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else x)
            raise InputError(
                f"the model was saved as its passes had rewritten it, and a call with {given} fits none of its "
                f"{len(self._versions)} profiles. Load it with those `passes`, or make such a call before you save it"
            )
        with compiling():
            if may_run and (version := self._find(args, failed)):  # Another thread was first.
                return version
            made = profile(self._subject, args, may_run)
            self._apply_passes(made.graph)
            version = self._version(made._replace(graph=made.graph.copy()))  # A pass may have kept the graph.
            session.stats.guard_failures += bool(self._versions)
            self._keep((version, *self._versions)[:MOST_VERSIONS], self._versions)
            return version

    def _apply_passes(self, graph: Graph) -> None:
        ports = len(graph.inputs), len(graph.outputs)
        with assuming_pure(pure_kinds(self._subject, graph)):
            for apply in self._subject.session.passes:
                result, name = apply(graph), getattr(apply, "__name__", repr(apply))
                if isinstance(result, Graph) and result is not graph:
                    raise GraphError(f"the pass {name} returned another graph. A pass edits the one that it is given")
                if ports != (len(graph.inputs), len(graph.outputs)):
                    raise GraphError(f"the pass {name} changed the number of the graph's inputs or outputs")
                try:
                    verify(graph, types=False)
                except GraphError as error:
                    raise GraphError(f"the pass {name} left the graph damaged: {error}") from None

    def _version(self, made: Profile) -> _Version:
        slots = [Slot(owner.attributes, name) for owner, name in made.folded]
        for slot in slots:  # So that the state reports a change to it.
            self._subject.host.state.fold(slot)
        return _Version(made, self._link(made.graph), [(slot, slot.get()) for slot in slots])


def graph_for(subject: Subject, args: Sequence[Item]) -> Graph:
    """The profiled graph, with a state of its own."""
    with compiling():
        return detached(profile(subject, args).graph, subject.host.state.is_constant)
