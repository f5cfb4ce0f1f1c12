"""Each version's code for each level: the entry and kernels of `cpu/launch/program.py`, without the builtin."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from fuseline import system
from fuseline.codegen import memory
from fuseline.codegen.builder import Module
from fuseline.codegen.registers import Operand, Register
from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.descriptors import MOST_DETAILS
from fuseline.cpu.launch.entry import Entry, entry_symbols
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import Callout, Counters, KeyStream, Link, Service, Weight
from fuseline.cpu.launch.schedule import Schedule
from fuseline.cpu.size_classes import SizeClasses
from fuseline.embed.coverage import Version
from fuseline.embed.linking import Joined, Word
from fuseline.embed.messages import Messages, Tensor, as_comparison, literal, quoted
from fuseline.embed.native.threads import POOL
from fuseline.embed.operators import symbol_of
from fuseline.embed.platforms import Platform, with_byte_products
from fuseline.embed.probes import Symbols
from fuseline.embed.weights import PlacedWeights, StoredWeights
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.passes.buffers import MemoryPlan
from fuseline.passes.memory import plan_memory
from fuseline.passes.pipeline import run_passes
from fuseline.random_streams import seed_of
from fuseline.target import Target

PROGRESS = MOST_DETAILS  # The word after the details, in which an entry that refuses a call says how far it got.


class Base(IntEnum):
    """What `open` adds to a link's word."""

    NOTHING = 0
    STORED = auto()
    PLACED = auto()
    THREADS = auto()
    TABLES = auto()  # The start of the handle's links.
    RANDOM = auto()


@dataclass
class Level:
    """`links` has every version's table in turn. A `programs` row is an entry, its `release`, and its table's start."""

    target: Target
    weights: PlacedWeights
    links: list[tuple[Base, Word]] = field(default_factory=list)
    programs: list[tuple[str, str, int]] = field(default_factory=list)
    streams: dict[KeyStream, int] = field(default_factory=dict)


class _ExplainingEntry(Entry):
    """It refuses a call with a negative status, which is minus that of a message. Nothing can compile again."""

    def explain(self, messages: Messages, inputs: Sequence[Tensor], version: Version) -> Entry:
        self._messages, self._inputs, self._version, self._tests = messages, inputs, version, 0
        self._symbols = Symbols(self.graph, len(inputs))
        return self

    def _refuse_if(self, condition: Register, message: str, *details: Operand, is_telling: bool = True) -> None:
        self._tests += 1
        with self.code.when(condition):
            for place, detail in *enumerate(details[:MOST_DETAILS]), (PROGRESS, self._tests * is_telling):
                memory.write_word(self.details, place, detail)
            self.code.finish(-self._messages.status(message))

    def _test_size(self, number: int, axis: int, actual: Register, is_wrong: Register) -> None:
        value, declared = self.graph.inputs[number], self._inputs[number] if number < len(self._inputs) else None
        size, subject = value.shape[axis], f"{'input' if declared else 'the state'} '{value.name}'"
        others = [name for name in self._owners(size) if name != value.name]
        rules = [f"takes {declared}"] if declared else []
        if others:
            rules.append(f"needs that size to agree with {quoted(others)}")
        is_special = not declared or declared.shape[axis] != size  # This version is for only some of the sizes.
        rule = "needs {} there, given the other sizes" if is_special and not others else literal(" and ".join(rules))
        message = f"{literal(subject)} has size {{}} on axis {axis}, but the model {rule}"
        self._refuse_if(is_wrong, message, actual, self.sizes(size), is_telling=bool(others) or not is_special)

    def _owners(self, size: dims.Dim) -> list[str]:
        """The inputs whose sizes or elements `size` depends on."""
        places = sorted(set(map(self._symbols.owner, dims.symbols_of(size))))
        return [self.graph.inputs[place].name for place in places]

    def _test_guard(self, guard: Node, has_failed: Register) -> None:
        origin = literal(guard.origin) or "the model"
        if guard.kind == "fsl::guard_value":
            name, value = literal(guard.inputs[0].name), guard.attrs["value"].tolist()
            self._refuse_if(has_failed, f"input '{name}' must be {value}, which was compiled into {origin}")
            return
        condition = guard.attrs["condition"]
        symbols, names = sorted(dims.symbols_of(condition), key=str), self._owners(condition)
        subject = f"input {quoted(names)} does" if len(names) == 1 else f"inputs {quoted(names)} do"
        given = ", ".join(f"{symbol}={{}}" for symbol in symbols)
        message = f"{literal(subject)} not fit the model: with {given}, {origin} needs {as_comparison(condition)}"
        is_telling = condition not in self._version.covered
        self._refuse_if(has_failed, message, *map(self.sizes, symbols), is_telling=is_telling)


@dataclass
class Programs:
    """Compiles versions into `joined`. `services` has the names there of what their code calls."""

    joined: Joined
    services: Mapping[str, str]
    stored: StoredWeights
    messages: Messages
    inputs: Sequence[Tensor]
    threads: int
    precision: str | None
    operators: dict[str, str] = field(default_factory=dict)  # The symbol of each kind that the user must link.

    def levels(self, platform: Platform, versions: Sequence[Version]) -> list[Level]:
        """Best first. A level's optional product of bytes makes another level, if the model has a use for it."""
        levels = []
        for plain in platform.levels:
            better = with_byte_products(plain)
            if better and any(version.may_multiply_bytes for version in versions):
                levels.append(self._level(better, platform.tuned, versions))
            levels.append(self._level(plain, platform.tuned, versions))
        return levels

    def _level(self, target: Target, tuned: Target, versions: Sequence[Version]) -> Level:
        tuned = replace(tuned, memory_speed=tuned.memory_speed / 2)  # Winograd's larger filters are shipped too.
        level, backend = Level(target, PlacedWeights(self.stored)), CpuBackend(target, self.threads, self.precision)
        for version in versions:
            graph = version.graph.copy()
            _optimize(graph, backend, CpuBackend(tuned, self.threads, self.precision))
            module, links, plan = Module(target), Links(), plan_memory(graph, False)
            workspace.define_copy(module)
            workspace.define_reserve(module)
            schedule = Schedule(module, backend.kernels, plan, links, self.threads, timed=False)
            schedule.messages = self.messages.texts
            schedule.define(graph, entry_symbols(graph))
            _ExplainingEntry(module, graph, schedule).explain(self.messages, self.inputs, version).define()
            names = self.joined.add(module, {x: name for x, name in self.services.items() if x not in module.functions})
            self._link(level, links.places, plan, names)
            graph.clear()
            for constant in plan.constants:  # Nothing collects cycles now, and these hold folded weights.
                assert constant.node is not None
                constant.node.attrs = {}
        return level

    def _link(self, level: Level, links: Collection[Link], plan: MemoryPlan, names: Mapping[str, str]) -> None:
        """A link to words that code changes points at some that are added after the table."""
        start = len(level.links)
        level.programs.append((names["entry"], names["release"], start))
        level.links += [(Base.NOTHING, 0)] * len(links)
        for place, link in enumerate(links, start):
            level.links[place] = self._resolve(level, link, plan)

    def _resolve(self, level: Level, link: Link, plan: MemoryPlan) -> tuple[Base, Word]:
        match link:
            case Weight(number, packing):
                constant = plan.constants[number].node
                assert constant is not None
                array = constant.attrs["value"]
                if packing is None and array.nbytes > system.HUGE_PAGE:  # Embeddings, which are read where they lie.
                    return Base.STORED, self.stored.add(array)
                return Base.PLACED, level.weights.add(array, packing)
            case KeyStream(name):
                if link not in level.streams:
                    level.streams[link] = len(level.links)
                    start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
                    level.links.append((Base.RANDOM if seed_of(name) is None else Base.NOTHING, start))
                return Base.TABLES, level.streams[link] * memory.WORD
            case Counters():
                level.links += [(Base.NOTHING, 0)] * 2
                return Base.TABLES, (len(level.links) - 2) * memory.WORD
            case Callout(site):
                symbol = self.operators[site.operator.name] = symbol_of(site.operator)
                self.joined.module.declarations[symbol] = f"declare i32 @{symbol}(ptr, ptr)"
                return Base.NOTHING, symbol
        services: dict[Link, tuple[Base, Word]] = {
            Service.WORKSPACES: (Base.NOTHING, 0),
            Service.POOL: (Base.NOTHING, POOL),
            Service.DISPATCH: (Base.NOTHING, self.services["dispatch"]),
            Service.THREADS: (Base.THREADS, 0),
            Service.MADVISE: (Base.NOTHING, "madvise"),
        }
        return services[link]


def _optimize(graph: Graph, backend: CpuBackend, tuned: CpuBackend) -> None:
    """Winograd's method changes a weight's values, so all levels use it for the same layers, and at every size."""
    for step in backend.passes:
        before = set(_guards(graph))
        run_passes(graph, tuned if step.name == "winograd" else backend, [step])
        if added := set(_guards(graph)) - before:
            tuning = SizeClasses(graph).guards
            for guard in added:
                if guard.attrs["condition"] in tuning and step.name != "expand":
                    guard.erase()


def _guards(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.kind == "fsl::guard"]
