"""What every kernel has: its calling convention, its arguments, and access to tensors a vector at a time.

A kernel is `void kernel(arguments, begin, end, scratch)`. It does the units of work from `begin` up to `end`, which
any threads may share out in any order. `arguments` is an array of words, and `scratch` is private to the thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeAlias

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.codegen.sizes import SizeRegisters
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Symbol, likely
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import INT32, INT64, DType
from fuseline.prims import indices
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.target import LINE

_MOST_SKIPPING = 4  # Up to this stride, loading whole vectors and dropping lanes beats loading each element.
_ALIASING_BYTES = 2048  # Lanes so far apart share a set or two of the first cache, and evict each other's lines.
_EVICTION = 8  # The instructions that one is worth.


class Packing(Protocol):
    """A layout that a kernel wants a constant operand in. Equal packings give equal arrays."""

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array: ...


@frozen
class Input:
    position: int
    packing: Packing | None = None


# "iteration" is that of the innermost loop around the launch, and 0 outside any.
Argument: TypeAlias = Input | Expr | int | Literal["output", "fault", "iteration", "shared"]


@frozen
class Kernel:
    name: str
    arguments: tuple[Argument, ...]
    units: Dim
    work: Dim  # Roughly the cycles that all the units take.
    scratch: Dim
    has_thread_word: bool  # The first word of each thread's scratch must be zero when a launch starts.
    shared: Dim  # Bytes of memory that all the threads of a launch have in common.
    counters: Dim  # So many words at its start must be zero when a launch starts.

    def substitute(self, symbols: Mapping[Symbol, Symbol | int]) -> Kernel:
        """The same code, for a group that has other symbols or numbers in the place of these."""
        if not symbols:
            return self
        names = "units", "work", "scratch", "shared", "counters"
        sizes: dict[str, Any] = {name: dims.substitute(getattr(self, name), symbols) for name in names}
        arguments = tuple(dims.substitute(x, symbols) if isinstance(x, Expr) else x for x in self.arguments)
        return replace(self, arguments=arguments, **sizes)


@frozen
class VectorSite:
    """Where an element is wanted: in which lanes, and under which conditions its index is within its tensor."""

    lanes: int = 1
    position: Symbol | None = None  # The index that differs between lanes. It is `lanes * block + lane`.
    block: Symbol | None = None
    lane: Symbol | None = None
    mask: Register | None = None  # The lanes in use, in a loop's last and partial vector.
    live: Dim | None = None  # How many lanes `mask` has in use. They are the first ones.
    guards: tuple[Dim, ...] = ()

    def expand(self, dim: Dim) -> Dim:
        if self.block is None or self.lane is None or self.position not in dims.symbols_of(dim):
            return dim
        return dims.substitute(dim, {self.position: self.block * self.lanes + self.lane})

    def guarded(self, *conditions: Dim) -> VectorSite:
        return replace(self, guards=self.guards + tuple(condition for condition in conditions if condition != 1))


class Frame:
    """One kernel under construction, for the fused `graph`."""

    def __init__(self, module: Module, graph: Graph) -> None:
        self.graph, self.target = graph, module.target
        self.code = Code(module, [POINTER, INT64, INT64, POINTER], hides_counters=True)
        self._words, self.begin, self.end, self._scratch = self.code.parameters
        self.sizes = SizeRegisters(self.code, fetch=lambda dim: self.argument(dim, INT64))
        self.irregular_accesses = 0
        self._arguments: dict[Argument, int] = {}
        self._scratch_bytes: Dim = 0
        self._has_thread_word = False
        self._shared_bytes: Dim = 0
        self._counters: Dim = 0
        self._numbers = itertools.count()
        self._names: dict[tuple[Dim, Dim | None, str], Symbol] = {}

    def finish(self, units: Dim, work: Dim) -> Kernel:
        needs = self._scratch_bytes, self._has_thread_word, self._shared_bytes, self._counters
        return Kernel(self.code.define(), tuple(self._arguments), units, work, *needs)

    def argument(self, argument: Argument, dtype: DType = POINTER) -> Register:
        field = self._arguments.setdefault(argument, len(self._arguments))
        with self.code.outside(0):
            return memory.read_word(self._words, field, dtype, constant=True)

    def pointer(self, value: Value, packing: Packing | None = None) -> Register:
        return self.argument(Input(self.graph.inputs.index(value), packing))

    def scratch(self, count: Dim, dtype: DType) -> Register:
        """Room for `count` elements, aligned to a cache line."""
        with self.code.outside(0):
            pointer = memory.offset(self._scratch, self.sizes(self._scratch_bytes))
        self._scratch_bytes += dims.ceil_divide(count * dtype.itemsize, LINE) * LINE
        return pointer

    def thread_word(self) -> Register:
        """The address of a word of scratch that is zero when a launch starts, and lasts through a thread's calls."""
        assert self._scratch_bytes == 0
        self._has_thread_word = True
        return self.scratch(1, INT64)

    def shared(self, count: Dim, dtype: DType) -> Register:
        """As `scratch`, but the same memory for every thread."""
        with self.code.outside(0):
            pointer = memory.offset(self.argument("shared"), self.sizes(self._shared_bytes))
        self._shared_bytes += dims.ceil_divide(count * dtype.itemsize, LINE) * LINE
        return pointer

    def counters(self, count: Dim) -> Register:
        """Shared words that are zero when a launch starts."""
        assert self._shared_bytes == 0
        self._counters = count
        return self.shared(count, INT64)

    def symbol(self, value: Register, below: Dim | None = None) -> Symbol:
        """A name for a value that is not negative, so that index arithmetic can reason about it."""
        return self.sizes.bind(Symbol(f"i.{next(self._numbers)}", below=below), value)

    def named(self, dim: Dim, below: Dim | None = None) -> Dim:
        """One symbol for an expression that the caller knows to lie from 0 up to `below`."""
        if isinstance(dim, (int, Symbol)):
            return dim
        value = self.argument(dim, INT64) if self.sizes.is_given(dim) else self.sizes(dim)
        symbol = self._names.get((dim, below, value.text))
        if symbol is None:
            symbol = self._names[dim, below, value.text] = self.symbol(value, below)
        return symbol

    def when(self, condition: Dim, likelihood: float = 1) -> AbstractContextManager[None]:
        return nullcontext() if condition == 1 else self.code.when(self.sizes.condition(condition), likelihood)

    def before_any_fault(self) -> AbstractContextManager[None]:
        """An index out of range is replaced by 0, where a write must not land: the memory may be the caller's."""
        if "fault" not in self._arguments:
            return nullcontext()
        return self.code.when(memory.read_word(self.argument("fault"), 0).eq(0))

    @contextmanager
    def nest(self, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(extent)) for extent in shape)

    @contextmanager
    def loop(self, extent: Dim, trips: int | None = None) -> Iterator[Dim]:
        if extent == 1:
            yield 0
        else:
            with self.code.loop(0, self.sizes(extent), trips=trips or likely(extent)) as position:
                yield self.symbol(position, extent)

    @contextmanager
    def units(self, grid: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        """The loop over this call's share of the units, which are the cells of `grid` in row-major order."""
        count = dims.product(grid)
        with self.code.loop(self.begin, self.end, trips=likely(count)) as unit:
            digits = indices.delinearize(self.symbol(unit, count), grid)
            yield tuple(self.named(digit, size) for digit, size in zip(digits, grid, strict=True))

    @contextmanager
    def on_change(self, key: Dim, thread_word: Register | None = None) -> Iterator[None]:
        """Run only for units whose `key` differs from the one before, in this call or else on this thread."""
        if thread_word is not None:
            with self.code.when((self.sizes(key) + 1).ne(memory.read_word(thread_word, 0))):
                memory.write_word(thread_word, 0, self.sizes(key) + 1)
                yield
            return
        with self.code.outside(0):
            previous = self.code.variable(-1)
        with self.code.when(self.sizes(key).ne(previous.get())):
            previous.set(self.sizes(key))
            yield

    def site(self, block: Register, lanes: int, extent: Dim, partial: bool = False) -> tuple[Dim, VectorSite]:
        """The index and site of vector number `block` along an axis. A `partial` one may reach past `extent`."""
        if lanes == 1:
            return self.symbol(block, extent), VectorSite()
        lane = self.symbol(self.code.vector(range(lanes), INT32), lanes)
        position, number = self.symbol(block, extent), self.symbol(block, dims.ceil_divide(extent, lanes))
        if not partial:
            return position, VectorSite(lanes, position, number, lane)
        left = self.code.intrinsic("smin", self.sizes(extent) - block * lanes, lanes)
        mask = self.sizes.compact(lane) < self.code.convert(left, INT32)
        return position, VectorSite(lanes, position, number, lane, mask, self.symbol(left, lanes + 1))

    def vectors(
        self, extent: Dim, lanes: int, body: Callable[[Dim, VectorSite], None], share: tuple[Dim, int] | None = None
    ) -> None:
        """Run `body` over an axis, a vector at a time. `share` limits it to a first vector and a count of them."""
        code, sizes, whole = self.code, self.sizes, extent // lanes
        first, last = (0, whole) if share is None else (share[0], dims.minimum(share[0] + share[1], whole))
        trips = likely(extent) // lanes if share is None else min(share[1], likely(extent) // lanes)
        if (first, last) == (0, 1):
            body(*self.site(sizes(0), lanes, extent))
        elif whole != 0:
            with code.loop(sizes(first), sizes(last), trips=trips) as block:
                body(*self.site(block, lanes, extent))
        has_tail = dims.less(whole * lanes, extent) * (1 if share is None else dims.less(whole, share[0] + share[1]))
        if has_tail != 0:
            with self.when(has_tail):
                body(*self.site(sizes(whole), lanes, extent, partial=True))

    def varies(self, site: VectorSite, *index: Dim) -> bool:
        return any(self.sizes.is_vector(site.expand(position)) for position in index)

    def mask(self, site: VectorSite, lanes: int) -> Register | None:
        """Which of `lanes` may touch memory: a scalar where they all agree, and None where all may."""
        tests = [self.sizes.condition(site.expand(guard)) for guard in site.guards]
        tests += [site.mask] if site.mask is not None and lanes > 1 else []
        mask = None
        for test in sorted(tests, key=lambda test: (test.lanes, test.depth)):
            mask = test if mask is None else mask & test
        return self.code.any(mask) if mask is not None and lanes == 1 else mask

    def _stride(self, offset: Dim, site: VectorSite) -> tuple[Dim, Dim | None]:
        """The first lane's offset and the distance between lanes, which is None where they are not evenly spaced."""
        assert site.lane is not None
        stride = dims.coefficient(offset, site.lane)
        first = offset if stride is None else offset - stride * site.lane
        return first, None if stride is None or self.sizes.is_vector(first) or self.sizes.is_vector(stride) else stride

    def read(self, pointer: Register, offset: Dim, dtype: DType, site: VectorSite, constant: bool = True) -> Register:
        """Elements at `offset`: a scalar if every lane wants the same one. Lanes that are masked off get junk."""
        code, sizes, offset = self.code, self.sizes, site.expand(offset)
        if not sizes.is_vector(offset):
            return memory.load(sizes.address(pointer, offset, dtype), dtype, 1, self.mask(site, 1), constant)
        (first, stride), mask = self._stride(offset, site), self.mask(site, site.lanes)
        if stride == 1:
            return memory.load(sizes.address(pointer, first, dtype), dtype, site.lanes, mask, constant)
        self.irregular_accesses += 1
        if isinstance(stride, int) and 1 < stride <= _MOST_SKIPPING and dtype.itemsize >= 4:
            return memory.load_strided(sizes.address(pointer, first, dtype), dtype, site.lanes, stride, mask, constant)
        if stride is not None and mask is None:
            return self.read_lanes(pointer, first, stride, dtype, site.lanes, constant)
        offsets = sizes.compact(offset)
        if mask is not None:  # Idle lanes read the first element, since a masked gather is a branch for each lane.
            pointer, offsets = code.select(code.any(mask), pointer, memory.zeros(code)), code.select(mask, offsets, 0)
        return memory.gather(pointer, offsets, dtype, constant)

    def write(self, pointer: Register, offset: Dim, x: Register, dtype: DType, site: VectorSite) -> None:
        code, sizes, offset = self.code, self.sizes, site.expand(offset)
        x = code.spread(x, x.dtype, site.lanes)
        first, stride = (offset, 1) if site.lanes == 1 else self._stride(offset, site)
        if stride == 1:
            memory.store(sizes.address(pointer, first, dtype), x, dtype, site.mask)
            return
        self.irregular_accesses += 1
        if stride is not None and site.mask is None:
            self.write_lanes(pointer, first, stride, x, dtype)
        else:
            memory.store(memory.offset(pointer, sizes.compact(offset), dtype), x, dtype, site.mask)

    def prefetch(self, start: Register, size: int, level: int) -> None:
        """Ask for `size` bytes in cache `level`."""
        for line in range(0, size, LINE):
            memory.prefetch(memory.offset(start, line), level)

    def read_lanes(
        self, pointer: Register, first: Dim, stride: Dim, dtype: DType, lanes: int, constant: bool
    ) -> Register:
        addresses = self._lane_addresses(pointer, first, stride, dtype, lanes)
        return self.code.assemble([memory.load(address, dtype, constant=constant) for address in addresses])

    def write_lanes(self, pointer: Register, first: Dim, stride: Dim, x: Register, dtype: DType) -> None:
        for lane, address in enumerate(self._lane_addresses(pointer, first, stride, dtype, x.lanes)):
            memory.store(address, self.code.extract(x, lane), dtype)

    def _lane_addresses(self, pointer: Register, first: Dim, stride: Dim, dtype: DType, lanes: int) -> list[Register]:
        if not isinstance(stride, int):
            self.code.count(_EVICTION * lanes / 2)  # Images' sides are often powers of two.
            return [self.sizes.address(pointer, first + stride * lane, dtype) for lane in range(lanes)]
        if stride * dtype.itemsize % _ALIASING_BYTES == 0:
            self.code.count(_EVICTION * lanes)
        constant = dims.terms_of(first).get((), 0)
        base = self.sizes.address(pointer, first - constant, dtype)
        return [memory.offset(base, constant + stride * lane, dtype) for lane in range(lanes)]
