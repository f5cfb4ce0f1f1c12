"""Finding the versions that a library needs. Python compiles again when a guard fails, and a library cannot.

Each guard of each version is tried from its other side. If the model takes such a call, that is another version.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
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

_MOST_VERSIONS = {Need.REQUIRED: 24, Need.EMPTY: 24, Need.UNUSUAL: 8}  # Past these, it looks for no more such calls.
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
    """`origin` keeps asking for more, as these `symbols` of the inputs change. With none, the state is at fault."""

    def __init__(self, origin: str, symbols: Collection[Symbol]) -> None:
        self.origin, self.symbols = origin, symbols


def cover(call: WholeCall, target: Target, precision: str | None) -> Coverage:
    """Where sizes keep asking for versions, it tries code that assumes nothing, and failing that fixes those sizes."""
    backend, fixed = CpuBackend(target, 1, precision), dict[Symbol, str]()
    while True:
        try:
            return _search(call, backend, fixed, is_general=False)
        except _TooManyVersions as error:
            with suppress(FuselineError, _TooManyVersions):
                return _search(call, backend, {}, is_general=True)
            if not error.symbols:
                raise refusal([f"{error.origin} needs other code for each state that the module can be in"]) from None
            for symbol in error.symbols:
                fixed[symbol] = (
                    f"{symbol} is fixed at {symbol.hint}, since {error.origin} needs other code for each value"
                )


def _search(call: WholeCall, backend: CpuBackend, fixed: Mapping[Symbol, str], is_general: bool) -> Coverage:
    while True:
        with suppress(StateChanged):
            return _Search(call, backend, fixed, is_general).run()


def _key(examples: Sequence[t.Example], form: int) -> Hashable:
    """All that lowering can see of a call."""
    return form, *((x.array.shape, x.array.size <= SMALL and x.array.tobytes()) for x in examples)


def _shapes(examples: Sequence[t.Example]) -> str:
    return ", ".join(f"'{example.name}' {example.array.shape}" for example in examples[:8])


class _Search:
    """If it `is_general`, each version but the example's own assumes nothing: it is slower, but has no guards."""

    def __init__(self, call: WholeCall, backend: CpuBackend, fixed: Mapping[Symbol, str], is_general: bool) -> None:
        self._call, self._backend, self._fixed, self._is_general = call, backend, fixed, is_general
        # By a guard's origin, the symbols that had changed for each version that it asked for.
        self._asked: dict[str, list[frozenset[Symbol]]] = collections.defaultdict(list)
        self._versions: list[Version] = []
        self._forms: dict[Hashable, Form] = {}
        self._outputs: list[str] = []
        self._refused: dict[Hashable, object] = {}  # Calls that are errors, each with the condition that it fails.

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
        count, forms = len(call.inputs), self._forms.values()
        return Coverage(
            self._versions,
            [self._input(place) for place in range(count)],
            [self._output(place) for place in range(len(self._outputs))],
            call.constants,
            [example.array for example in first.examples],
            max(len(form.examples) for form in forms),
            any(form.slots for form in forms),
            list(self._fixed.values()),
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
        moved = frozenset[Symbol]().union(*self._asked[origin])
        return _TooManyVersions(origin or "the model", [x for x in first.axes if x in moved and first.owner(x) < count])

    def _try(self, examples: Sequence[t.Example], form: int, need: Need) -> bool:
        """Tells whether there is now a version for the call."""
        if (key := _key(examples, form)) in self._refused:
            return False
        if len(self._versions) >= _MOST_VERSIONS[need]:
            if need == Need.REQUIRED:
                raise self._too_many()
            return False
        try:
            self._add(examples, form, need, hinted=not self._is_general)
            return True
        except (InputError, OperandError, RunError) as error:
            log.write("guards", f"a call with {_shapes(examples)} is an error: {error}")
            self._refused[key] = getattr(error, "condition", None)
        except UnsupportedError as error:
            if need == Need.REQUIRED:
                if "\nThat is" not in str(error):
                    error.args = (f"{error}\nThat is for a call with {_shapes(examples)}",)
                raise
            self._refused[key] = None
        return False

    def _input(self, place: int) -> Tensor:
        """A size that was to be dynamic is given as a number if the model takes no other."""
        value = self._versions[0].graph.inputs[place]
        sizes = zip(*(version.signature.inputs[place][2] for version in self._versions), strict=True)
        shape = [
            x[0] if isinstance(x[0], int) and len(set(x)) == 1 else y for x, y in zip(sizes, value.shape, strict=True)
        ]
        return Tensor(value.name, value.dtype, shape)

    def _output(self, place: int) -> Tensor:
        """As the version that is most general has it."""
        values = [version.graph.outputs[place] for version in self._versions]
        if len({value.dtype for value in values}) > 1:
            raise refusal([f"the dtype of output '{self._outputs[place]}' depends on its inputs or its state"])
        value = max(values, key=lambda x: (len(x.shape), sum(not isinstance(size, int) for size in x.shape)))
        inputs = self._versions[0].graph.inputs[: len(self._call.inputs)]
        known = {symbol for x in inputs for size in x.shape for symbol in dims.symbols_of(size)}
        shape: list[Dim | None] = []
        for axis, size in enumerate(value.shape):
            others = (x.shape[axis] for x in values if len(x.shape) == len(value.shape))
            differs = isinstance(size, int) and any(isinstance(other, int) and other != size for other in others)
            is_plain = dims.symbols_of(size) <= known and len(str(size)) <= _LONGEST_SIZE and not differs
            shape.append(size if is_plain else None)
        return Tensor(self._outputs[place], value.dtype, shape)
