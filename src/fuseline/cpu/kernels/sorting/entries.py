"""The functions that order (key, position) entries, which every sorting kernel shares. All are stable."""

from __future__ import annotations

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.ir.types import BOOL, INT64, UINT64

KEY, POSITION = range(2)
ENTRY_WORDS = 2
WIDEST_DIGIT = 11  # Bits.
_SPARE_LEVELS = 2  # A pass of the radix sort costs as much as a level of merging, and starting it as much as two.


def entry(entries: Register, number: Register) -> Register:
    return memory.offset(entries, number * ENTRY_WORDS, INT64)


def move(target: Register, source: Register) -> None:
    memory.store(target, memory.load(source, INT64, ENTRY_WORDS))


def define_sorts(module: Module) -> None:
    if "sort" not in module.functions:
        for define in _define_sort, _define_radix_sort, _define_keep_best:
            define(module)


def _define_radix_sort(module: Module) -> None:
    """`radix_sort(entries, spare, count, places)` is as `sort`, which it calls where that is quicker.

    It takes only the digits in which the keys differ, lowest first. `places` has a word for each value of a digit.
    """
    code = Code(module, [POINTER, POINTER, INT64, POINTER], POINTER)
    entries, spare, count, places = code.parameters
    least, most = code.variable(2**63 - 1), code.variable(-(2**63))
    with code.loop(0, count) as place:
        key = memory.read_word(entry(entries, place), KEY)
        least.set(code.intrinsic("smin", least.get(), key))
        most.set(code.intrinsic("smax", most.get(), key))
    base, bits, levels = least.get(), _bit_length(most.get() - least.get()), _bit_length(count)
    widest = code.intrinsic("smin", code.intrinsic("smax", levels - 1, 1), WIDEST_DIGIT)
    passes = code.intrinsic("smax", (bits + widest - 1) / widest, 1)
    with code.when(passes + _SPARE_LEVELS >= levels):
        code.finish(code.call("sort", POINTER, entries, spare, count))
    width = (bits + passes - 1) / passes
    current, other = code.variable(entries), code.variable(spare)
    with code.loop(0, bits, width) as shift:
        source, target = current.get(), other.get()

        def place_of(number: Register) -> Register:
            key = code.bitcast(memory.read_word(entry(source, number), KEY) - base, UINT64)
            return memory.offset(places, code.bitcast(key >> shift, INT64) & ((1 << width) - 1), INT64)

        with code.loop(0, 1 << width) as digit:
            memory.write_word(places, digit, 0)
        with code.loop(0, count) as number:
            memory.store(word := place_of(number), memory.load(word, INT64) + 1)
        total = code.variable(0)
        with code.loop(0, 1 << width) as digit:
            size = memory.read_word(places, digit)
            memory.write_word(places, digit, total.get())
            total.set(total.get() + size)
        with code.loop(0, count) as number:
            memory.store(word := place_of(number), (place := memory.load(word, INT64)) + 1)
            move(entry(target, place), entry(source, number))
        current.set(target)
        other.set(source)
    code.finish(current.get())
    code.define("radix_sort")


def _bit_length(x: Register) -> Register:
    return 64 - x.code.pure_call("llvm.ctlz.i64", x, x, x.code.constant(0, BOOL))


def _define_sort(module: Module) -> None:
    """`sort(entries, spare, count)` gives whichever of the two holds the entries in order."""
    code = Code(module, [POINTER, POINTER, INT64], POINTER)
    entries, spare, count = code.parameters
    current, other, run = code.variable(entries), code.variable(spare), code.variable(1)
    with code.forever():
        source, target, width = current.get(), other.get(), run.get()
        code.leave_if(width >= count)
        with code.loop(0, count, width * 2) as start:
            middle, end = (code.intrinsic("smin", start + width * runs, count) for runs in (1, 2))
            left, right = code.variable(start), code.variable(middle)
            with code.loop(start, end) as place:
                i, j = left.get(), right.get()
                # Arithmetic, since a branch here is mispredicted every other time. It may read one entry too far.
                first, second = (memory.read_word(entry(source, at), KEY) for at in (i, j))
                from_right = code.convert((i >= middle) | ((j < end) & (second < first)), INT64)
                move(entry(target, place), entry(source, i + ((j - i) & -from_right)))
                left.set(i + 1 - from_right)
                right.set(j + from_right)
        current.set(target)
        other.set(source)
        run.set(width * 2)
    code.finish(current.get())
    code.define("sort")


def _define_keep_best(module: Module) -> None:
    """`keep_best(entries, count, wanted)` moves the `wanted` best to the front, in the order that they had.

    It gives a key that none of them exceeds, found by bisection: counting has no branch to mispredict.
    """
    code = Code(module, [POINTER, INT64, INT64], INT64)
    entries, count, wanted = code.parameters

    def key(place: Register) -> Register:
        return memory.read_word(entry(entries, place), KEY)

    low, high = code.variable(key(count - 1)), code.variable(key(count - 1))
    with code.loop(0, count) as place:
        low.set(code.intrinsic("smin", low.get(), key(place)))
        high.set(code.intrinsic("smax", high.get(), key(place)))
    spare = code.variable(wanted)  # Places that the keys below `low` leave. Those from `low` to `high` can fill them.
    with code.forever():
        code.leave_if(low.get().eq(high.get()))
        middle = low.get() + code.bitcast(code.bitcast(high.get() - low.get(), UINT64) >> 1, INT64)
        reached = _count_up_to(middle, entries, count)
        enough = reached >= wanted
        low.set(code.select(enough, low.get(), middle + 1))
        high.set(code.select(enough, middle, high.get()))
        spare.set(code.select(enough, spare.get(), wanted - reached))
        code.leave_if(reached.eq(wanted))
    kept = code.variable(0)
    with code.loop(0, count) as place:
        is_sure = key(place) < low.get()
        is_close = ~is_sure & (key(place) <= high.get()) & (spare.get() > 0)
        move(entry(entries, kept.get()), entry(entries, place))
        kept.set(kept.get() + code.convert(is_sure | is_close, INT64))
        spare.set(spare.get() - code.convert(is_close, INT64))
    code.finish(high.get())
    code.define("keep_best")


def _count_up_to(limit: Register, entries: Register, count: Register) -> Register:
    """How many keys are at most `limit`. It reads up to a vector past the last entry."""
    code, lanes = limit.code, limit.code.target.lanes // 2
    totals = code.variable(0, INT64, lanes)
    with code.loop(0, count, lanes) as first:
        words = memory.load(entry(entries, first), INT64, lanes * ENTRY_WORDS)
        keys = code.shuffle(words, words, range(KEY, words.lanes, ENTRY_WORDS))
        is_counted = (keys <= limit) & (code.vector(range(lanes), INT64) < count - first)
        totals.set(totals.get() + code.convert(is_counted, INT64))
    return arithmetic.fold_lanes("add", totals.get())
