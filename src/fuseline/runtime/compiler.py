"""From a primitive graph to something to call. The compiler is imported late, since stored code needs none."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.launch.links import Program, Service, Weight
from fuseline.cpu.launch.pool import shared_pool
from fuseline.errors import InputError
from fuseline.formats.fsl.container import checksum
from fuseline.runtime.inputs import row_major
from fuseline.runtime.premises import Premises
from fuseline.runtime.shelf import Compiled, Label, Symbols

if TYPE_CHECKING:
    from fuseline.ir.graph import Graph
    from fuseline.passes.buffers import MemoryPlan
    from fuseline.prims.define import Array
    from fuseline.runtime.session import Session

# One compilation at a time in a process, and none under way at a fork, whose child would inherit LLVM half-way.
COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


def place_weights(program: Program, plan: MemoryPlan, session: Session) -> dict[Weight, Array]:
    """Takes the arrays out of the plan's constants, so that a folded weight is freed as soon as it is packed."""
    from fuseline.cpu.launch.guard_pages import guarded_copy

    weights, links = {}, [link for link in program.links if isinstance(link, Weight)]
    last_links = {link.number: link for link in links}
    for link in links:
        constant = plan.constants[link.number].node
        assert constant is not None
        weights[link] = session.weights.place(constant.attrs["value"], link.packing)
        if session.target.guard_pages:
            weights[link] = guarded_copy(weights[link], session.target.guard_pages)
        if link is last_links[link.number]:
            constant.attrs = {}
    return weights


def _compile(graph: Graph, session: Session, is_whole_call: bool, trace: str | None, symbols: Symbols) -> Compiled:
    compilation = CpuBackend(session.target, session.threads).compile(graph)
    program, plan, launches = compilation.program, compilation.plan, compilation.launches
    weights = place_weights(program, plan, session)
    borrowed = {link: array for link, array in weights.items() if trace and session.weights.is_borrowed(array)}
    checksums = {link: checksum(array) for link, array in borrowed.items()}
    label = Label(Premises.of(graph), is_whole_call, trace, symbols)
    graph.clear()  # Nodes form cycles, which would keep folded weights alive until the next collection.
    pool = shared_pool(session.threads).image if Service.POOL in program.links else b""
    return Compiled(label, program, weights, len(launches), plan.arena_bytes, checksums, pool)


class Version:
    """One compilation of a function. It serves every call that meets its premises."""

    def __init__(
        self,
        graph: Graph,
        session: Session,
        note: Any = None,
        is_whole_call: bool = False,
        trace: str | None = None,
        symbols: Symbols = (),
    ) -> None:
        """The last three arguments are those of its `Label`. Without them it is never stored."""
        compiled = _compile(graph, session, is_whole_call, trace, symbols)
        self._link(compiled, session, note)
        session.stats.compilations += 1
        if (is_whole_call or trace) and not session.target.guard_pages:
            session.shelf.add(compiled)
            session.on_new_code(session)

    @classmethod
    def load(cls, compiled: Compiled, session: Session, note: Any = None) -> Version:
        for weight in compiled.weights.values():
            session.weights.adopt(weight)
        if compiled.pool:
            shared_pool(session.threads, compiled.pool)
        version = cls.__new__(cls)
        version._link(compiled, session, note)
        return version

    def _link(self, compiled: Compiled, session: Session, note: Any) -> None:
        self.note, self.label, self.premises = note, compiled.label, compiled.label.premises
        self.executable = CpuBackend(session.target, session.threads).load(compiled.program, compiled.weights)
        self.entry = self.executable.entry
        stats = session.stats
        stats.guards, stats.kernels, stats.arena_bytes = len(self.premises), compiled.launches, compiled.arena_bytes

    def __call__(self, *arrays: Array) -> Any:
        result = self.entry(*arrays)
        if result.__class__ is bytes and not result:
            result = self.entry(*map(row_major, arrays))
        if result.__class__ is not bytes:
            return result
        if not result:
            raise InputError(f"the call does not fit this version: {self.premises.objection(arrays)}")
        self.executable.fail(result)
