"""Finding the versions that a library needs. Python compiles again when a guard fails, and a library cannot.

Each guard of each version is tried from its other side. If the model takes such a call, that is another version.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from fuseline import log
from fuseline import trace as t
from fuseline.cpu.backend import CpuBackend
from fuseline.embed.messages import Tensor
from fuseline.embed.probes import Need, Probe, Symbols
from fuseline.embed.reasons import refusal
from fuseline.embed.state import Form, StateChanged
from fuseline.embed.whole_calls import Traced, WholeCall
from fuseline.errors import FuselineError, InputError, OperandError, RunError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item
from fuseline.passes.pipeline import run_passes
from fuseline.prims.define import Array
from fuseline.runtime.signature import Signature
from fuseline.target import Target
from fuseline.trace.folding import SMALL

# For each kind of call. A version of a graph with few nodes costs little, so that gets the first limit for every kind.
_MOST_VERSIONS = {Need.REQUIRED: 24, Need.UNUSUAL: 6, Need.EMPTY: 12}
_FEW_NODES = 100
_MOST_TRIES = 3  # For the other side of one guard, by changing the same sizes.
_LONGEST_SIZE = 40  # In characters. The header has a question mark for a longer one.


@dataclass
class Version:
    """`graph` is as traced, and `signature` as the passes leave it. `before` and `after` number the state's forms.

    `guards` has the origin of each condition. Another version takes calls that fail one of those that are `covered`.
    """

    graph: Graph
    examples: Sequence[t.Example]
    symbols: Symbols
    signature: Signature
    guards: dict[Dim, str]
    before: int
    after: int
    may_multiply_bytes: bool
    covered: set[Dim] = field(default_factory=set)

    @cached_property
    def probes(self) -> list[Probe]:
        return self.symbols.probes(list(self.guards))


@dataclass
class Coverage:
    """A new handle has the first form, and `first_state` as its tensors. No form has more than `most_state`."""

    versions: list[Version]
    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: dict[str, Item]
    first_state: list[Array]
    most_state: int
    has_state: bool
    warnings: list[str]


class _TooManyVersions(Exception):
    """`origin` keeps asking for more, most often as this `symbol` of the inputs changes. With none, it is the state."""

    def __init__(self, origin: str, symbol: Symbol | None) -> None:
        self.origin, self.symbol = origin, symbol


def cover(call: WholeCall, target: Target, precision: str | None) -> Coverage:
    """Where sizes keep asking for versions, it tries code that assumes nothing, and then fixes one at a time."""
    backend, fixed = CpuBackend(target, 1, precision), dict[Symbol, str]()
    while True:
        try:
            return _search(call, backend, fixed, is_general=False)
        except _TooManyVersions as error:
            if not fixed:
                with suppress(FuselineError, _TooManyVersions):
                    return _search(call, backend, {}, is_general=True)
            if (symbol := error.symbol) is None:
                raise refusal([f"{error.origin} needs other code for each state that the module can be in"]) from None
            fixed[symbol] = f"{symbol} is fixed at {symbol.hint}, since {error.origin} needs other code for each value"


def _search(call: WholeCall, backend: CpuBackend, fixed: Mapping[Symbol, str], is_general: bool) -> Coverage:
    while True:
        with suppress(StateChanged):
            return _Search(call, backend, fixed, is_general).run()


def _key(examples: Sequence[t.Example], form: int) -> Hashable:
    """All that lowering can see of a call."""
    return form, *((x.array.shape, x.array.size <= SMALL and x.array.tobytes()) for x in examples)


def _shapes(examples: Sequence[t.Example]) -> str:
    """A few integers are shown whole, since they may be sizes themselves."""
    shown = (
        x.array.tolist() if x.array.dtype.kind == "i" and 0 < x.array.size <= 4 else x.array.shape for x in examples
    )
    return ", ".join(f"'{example.name}' {what}" for example, what in zip(examples[:8], shown, strict=False))


class _Search:
    """If it `is_general`, each version but the example's own assumes nothing: it is slower, but has no guards."""

    def __init__(self, call: WholeCall, backend: CpuBackend, fixed: Mapping[Symbol, str], is_general: bool) -> None:
        self._call, self._backend, self._fixed, self._is_general = call, backend, fixed, is_general
        # By a guard's origin, the symbols that had changed for each version that it asked for.
        self._asked: dict[str, list[frozenset[Symbol]]] = collections.defaultdict(list)
        self._versions: list[Version] = []
        self._counts = collections.Counter[Need]()
        self._forms: dict[Hashable, Form] = {}
        self._outputs: list[str] = []
        self._refused: dict[Hashable, object] = {}  # Calls that are errors, each with the condition that it fails.
        self._skipped: dict[Hashable, tuple[Sequence[t.Example], int]] = {}  # Calls with no version, and their forms.

    def run(self) -> Coverage:
        call, first = self._call, self._call.state.first()
        examples, form = [*call.inputs, *first.examples], self._number(first)
        self._add(examples, form, Need.REQUIRED, hinted=True)
        if self._is_general:
            self._add(examples, form, Need.REQUIRED, hinted=False)
        for need in () if self._is_general else Need:
            for version in self._versions:  # The list grows on the way.
                for condition in version.guards:
                    self._try_other_side(version, condition, need)
        inputs, forms = [self._input(place) for place in range(len(call.inputs))], self._forms.values()
        return Coverage(
            self._versions,
            inputs,
            [self._output(place, inputs) for place in range(len(self._outputs))],
            call.constants,
            [example.array for example in first.examples],
            max(len(form.examples) for form in forms),
            any(form.slots for form in forms),
            [*self._fixed.values(), *self._warn_of_skipped()],
        )

    def _number(self, form: Form) -> int:
        self._forms.setdefault(form.key, form)
        return list(self._forms).index(form.key)

    def _has_code(self, examples: Sequence[t.Example], form: int) -> bool:
        arrays = [example.array for example in examples]
        return any(x.before == form and x.signature.failed_guard(arrays) is None for x in self._versions)

    def _add(self, examples: Sequence[t.Example], form: int, need: Need, hinted: bool) -> None:
        """Adds the version for a call, and then any that the same call needs in the state that this one leaves."""
        traced = self._call.trace(examples, list(self._forms.values())[form], hinted)
        if self._versions and traced.outputs != self._outputs:
            raise refusal(["which results it gives depends on its inputs or its state"])
        self._outputs = traced.outputs
        self._versions.append(version := self._version(traced, examples, form))
        self._counts[need] += 1
        log.write("guards", f"version {len(self._versions)}, of form {form}: {'; '.join(version.signature.in_words())}")
        following = [*examples[: len(self._call.inputs)], *traced.after.examples]
        if not self._has_code(following, version.after):
            self._try(following, version.after, need)

    def _version(self, traced: Traced, examples: Sequence[t.Example], form: int) -> Version:
        graph, inputs = traced.graph.copy(), len(self._call.inputs)
        # The passes that follow these add no guard but for speed.
        run_passes(graph, self._backend, [*itertools.takewhile(lambda x: x.name != "winograd", self._backend.passes)])
        signature, guards = Signature.of(graph), {}
        for guard in (*Signature.of(traced.graph).guards, *signature.guards):
            if guard.kind == "value" and guard.place >= inputs:
                raise refusal(
                    [f"{guard.origin} needs the value of attribute '{examples[guard.place].name}' to be fixed"]
                )
            if guard.kind == "guard":
                guards[guard.sizes[0]] = guard.origin
        has_bytes = any(node.kind.startswith("fsl::byte_") or node.attrs.get("in_bytes") for node in graph.walk())
        graph.clear()
        symbols, after = Symbols(traced.graph, inputs, self._fixed), self._number(traced.after)
        return Version(traced.graph, examples, symbols, signature, guards, form, after, has_bytes)

    def _try_other_side(self, version: Version, condition: Dim, need: Need) -> None:
        failures = collections.Counter[Hashable]()
        for probe in version.probes:
            if probe.need > need or condition not in probe.failed or failures[probe.moved] >= _MOST_TRIES:
                continue
            examples = version.symbols.examples(version.examples, probe.values)
            if not self._has_code(examples, version.before):
                if not self._try(examples, version.before, need):
                    is_demanded = probe.failed == {self._refused.get(_key(examples, version.before))}
                    failures[probe.moved] += _MOST_TRIES if is_demanded else 1
                    continue
                self._asked[version.guards[condition]].append(probe.moved & dims.symbols_of(condition))
            version.covered.add(condition)

    def _too_many(self) -> _TooManyVersions:
        origin = max(self._asked, key=lambda name: len(self._asked[name]), default="")
        first, count = self._versions[0].symbols, len(self._call.inputs)
        moves = collections.Counter(itertools.chain(*self._asked[origin]))
        # Backwards, so that a tie leaves the batch dynamic.
        sizes = [x for x in reversed(first.axes) if moves[x] and first.owner(x) < count]
        return _TooManyVersions(origin or "the model", max(sizes, key=moves.__getitem__, default=None))

    def _try(self, examples: Sequence[t.Example], form: int, need: Need) -> bool:
        """Tells whether there is now a version for the call."""
        if (key := _key(examples, form)) in self._refused or key in self._skipped:
            return False
        is_small = len([*self._versions[0].graph.walk()]) < _FEW_NODES
        if self._counts[need] >= _MOST_VERSIONS[Need.REQUIRED if is_small else need]:
            if need == Need.REQUIRED:
                raise self._too_many()
            self._skipped[key] = examples, form
            return False
        call = f"a call with {_shapes(examples)}"
        try:
            self._add(examples, form, need, hinted=not self._is_general)
            return True
        except (InputError, OperandError, RunError) as error:
            log.write("guards", f"{call} is an error: {error}")
            self._refused[key] = getattr(error, "condition", None)
        except UnsupportedError as error:
            if need == Need.REQUIRED:
                if "\nThat is" not in str(error):
                    advice = "Leave such calls out with a fixed size in --shape, or with --max-batch or --max-seq"
                    error.args = (f"{error}\nThat is for {call}. {advice}",)
                raise
            self._skipped[key] = examples, form
        return False

    def _warn_of_skipped(self) -> list[str]:
        """Names the first that is no error, and that no later version takes."""
        for examples, form in self._skipped.values():
            with suppress(InputError, OperandError, RunError):
                if not self._has_code(examples, form):
                    with suppress(UnsupportedError, StateChanged):
                        self._call.trace(examples, list(self._forms.values())[form])
                    return [f"some kinds of call have no code, such as one with {_shapes(examples)}"]
        return []

    def _input(self, place: int) -> Tensor:
        """A size that was to be dynamic is given as a number if the model takes no other."""
        value = self._versions[0].graph.inputs[place]
        sizes = zip(*(version.signature.inputs[place][2] for version in self._versions), strict=True)
        shape = [
            x[0] if isinstance(x[0], int) and len(set(x)) == 1 else y for x, y in zip(sizes, value.shape, strict=True)
        ]
        return Tensor(value.name, value.dtype, shape)

    def _output(self, place: int, inputs: Sequence[Tensor]) -> Tensor:
        """As the version that is most general has it."""
        values = [version.graph.outputs[place] for version in self._versions]
        if len({value.dtype for value in values}) > 1:
            raise refusal([f"the dtype of output '{self._outputs[place]}' depends on its inputs or its state"])
        value = max(values, key=lambda x: (len(x.shape), sum(not isinstance(size, int) for size in x.shape)))
        known = {  # Each of the inputs' sizes, as the header gives it.
            size: listed
            for traced, x in zip(self._versions[0].graph.inputs, inputs, strict=False)
            for size, listed in zip(traced.shape, x.shape, strict=True)
            if isinstance(size, Symbol) and listed is not None
        }
        shape: list[Dim | None] = []
        for axis, size in enumerate(value.shape):
            others = (x.shape[axis] for x in values if len(x.shape) == len(value.shape))
            differs = isinstance(size, int) and any(isinstance(other, int) and other != size for other in others)
            is_plain = dims.symbols_of(size) <= known.keys() and len(str(size)) <= _LONGEST_SIZE and not differs
            shape.append(dims.substitute(size, known) if is_plain else None)
        return Tensor(self._outputs[place], value.dtype, shape)
