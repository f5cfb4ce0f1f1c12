"""Loads and stores in generated code. Tensors are read and written by their dtype, whatever registers hold."""

from __future__ import annotations

import functools

from fuseline.codegen import halves
from fuseline.codegen.builder import Code
from fuseline.codegen.registers import POINTER, Operand, Register, type_suffix, type_text
from fuseline.ir.types import BOOL, FLOAT32, INT32, INT64, UINT8, UINT16, DType

WORD = 8
_LARGEST_VECTOR = 1024
_AVX2_BYTES = 32


def offset(pointer: Register, elements: Operand, dtype: DType = UINT8) -> Register:
    """`pointer` moved on by elements of `dtype`. A vector of counts gives a vector of pointers."""
    code = pointer.code
    count = elements if isinstance(elements, Register) else code.constant(elements, INT64)
    if count.literal == 0:
        return pointer
    text = f"getelementptr {type_text(_stored(dtype))}, {pointer.type} {pointer.text}, {count.type} {count.text}"
    return code.pure(text, POINTER, max(pointer.lanes, count.lanes), pointer, count, weight=count.literal is None)


def zeros(code: Code, size: int = _LARGEST_VECTOR) -> Register:
    """The address of at least `size` zero bytes, read in place of padding or of memory that must not be touched."""
    size = 1 << (max(size, _LARGEST_VECTOR) - 1).bit_length()
    name = f"zeros{size}"
    code.module.declarations[name] = f"@{name} = private constant [{size} x i8] zeroinitializer, align 64"
    return code.address_of(name)


@functools.cache
def _stored(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else UINT16 if dtype in halves.HALVES else dtype


def _decode(bits: Register, dtype: DType) -> Register:
    return bits.ne(0) if dtype == BOOL else halves.widen(bits, dtype) if dtype in halves.HALVES else bits


def encode(x: Register, dtype: DType) -> Register:
    """What memory holds for `x`, as an element of `dtype`."""
    return x.code.convert(x, UINT8) if dtype == BOOL else halves.narrow(x, dtype) if dtype in halves.HALVES else x


def load(
    pointer: Register, dtype: DType, lanes: int = 1, mask: Register | None = None, constant: bool = False
) -> Register:
    """Consecutive elements, or one through each of a vector of pointers. Where `mask` is false it gives zero.

    `constant` promises that nothing writes this memory while the function runs, so the load may leave a loop.
    """
    code, stored = pointer.code, _stored(dtype)
    lanes, weight = max(lanes, pointer.lanes), 1
    if mask is not None and mask.lanes == 1 and pointer.lanes == 1:
        pointer, mask = code.select(mask, pointer, zeros(code)), None
    text = f"load {type_text(stored, lanes)}, {pointer}, align 1"
    if mask is not None or pointer.lanes > 1:
        mask = code.spread(1 if mask is None else mask, BOOL, lanes)
        mask, weight = (mask, 2 * lanes) if pointer.lanes > 1 else (_hidden(mask, stored), 2)
        arguments = [pointer, code.constant(1, INT32), mask, code.constant(0, stored, lanes)]
        text = _masked_call(code, "gather" if pointer.lanes > 1 else "load", arguments[-1], pointer, arguments)
    operands = [pointer] if mask is None else [pointer, mask]
    bits = code.pure(text, stored, lanes, *operands, weight=weight) if constant else code.effect(text, stored, lanes)
    # LLVM 22 folds a masked load into a user with the same mask, and may later split it off again without the mask.
    return _decode(fenced(bits) if mask is not None and code.target.level == "avx512" else bits, dtype)


def fenced(x: Register) -> Register:
    """The same bits, which LLVM cannot trace to their source. It is no instruction."""
    code = x.code
    floats = code.bitcast(x, FLOAT32)
    fence = f"llvm.arithmetic.fence.{type_suffix(FLOAT32, floats.lanes)}"
    return code.bitcast(code.pure_call(fence, floats, floats, weight=0), x.dtype)


def _hidden(mask: Register, dtype: DType, is_store: bool = False) -> Register:
    """`mask`, for an access to consecutive elements of `dtype`.

    On AVX2, LLVM 22 may split a wide access in two, find a half's mask all false, and then load that half whole.
    A store's mask is hidden too, as a precaution. On AVX-512, where it finds that one lane of a narrowed integer
    is stored, it may write that at its earlier width.
    """
    code = mask.code
    is_split = code.target.level == "avx2" and dtype.itemsize >= 4 and mask.lanes * dtype.itemsize > _AVX2_BYTES
    may_narrow = code.target.level == "avx512" and is_store and dtype.kind in "iu" and dtype.itemsize < WORD
    if not (is_split or may_narrow):
        return mask
    return fenced(code.select(mask, -1, 0, INT64 if dtype.itemsize == WORD else INT32)) < 0


def gather(pointer: Register, offsets: Register, dtype: DType, constant: bool) -> Register:
    """An element for each of a vector of `offsets`."""
    code = pointer.code
    if code.target.gathers_quickly:
        return load(offset(pointer, offsets, dtype), dtype, constant=constant)
    # Moving offsets out of a vector is the slow part, so narrow ones go two at a time.
    with code.counted_as(0.4):  # A lane's address, load and insertion become one instruction.
        # Where LLVM 22 knows some lanes to be zero, it may take a whole word for its lower half.
        words = code.bitcast(fenced(offsets), INT64)
        places = [code.extract(words, lane) for lane in range(words.lanes)]
        if offsets.dtype == INT32:
            places = [half for word in places for half in (word << 32 >> 32, word >> 32)]
        bits = [load(offset(pointer, place, dtype), _stored(dtype), constant=constant) for place in places]
        return _decode(code.assemble(bits), dtype)


def load_strided(
    pointer: Register, dtype: DType, lanes: int, stride: int, mask: Register | None, constant: bool
) -> Register:
    """Every `stride`th element, picked out of whole vectors. None reaches past the last element that is wanted."""
    code, span = pointer.code, (lanes - 1) * stride + 1
    result = code.constant(0, dtype, lanes)
    for start in (min(start, span - lanes) for start in range(0, span, lanes)):
        live = mask
        if mask is not None and mask.lanes > 1:
            owners = [lanes if place % stride else place // stride for place in range(start, start + lanes)]
            live = code.shuffle(mask, code.constant(0, BOOL, lanes), owners)
        piece = load(offset(pointer, start, dtype), dtype, lanes, live, constant)
        places = (lane * stride - start for lane in range(lanes))
        result = code.shuffle(
            result, piece, [lanes + at if 0 <= at < lanes else lane for lane, at in enumerate(places)]
        )
    return result


def store(pointer: Register, x: Register, dtype: DType | None = None, mask: Register | None = None) -> None:
    """Write consecutive elements, or one through each of a vector of pointers, lowest lane first."""
    code = pointer.code
    bits = encode(x, x.dtype if dtype is None else dtype)
    if mask is None and pointer.lanes == 1:
        code.statement(f"store {bits}, {pointer}, align 1")
        return
    mask = code.spread(1 if mask is None else mask, BOOL, x.lanes)
    mask = mask if pointer.lanes > 1 else _hidden(mask, bits.dtype, is_store=True)
    arguments = [bits, pointer, code.constant(1, INT32), mask]
    text = _masked_call(code, "scatter" if pointer.lanes > 1 else "store", bits, pointer, arguments)
    code.statement(text, weight=3 * x.lanes if pointer.lanes > 1 else 4)


def _masked_call(code: Code, action: str, data: Register, pointer: Register, arguments: list[Register]) -> str:
    name = f"llvm.masked.{action}.{type_suffix(data.dtype, data.lanes)}.{type_suffix(POINTER, pointer.lanes)}"
    result = data.type if action in ("load", "gather") else "void"
    code.declare(name, result, arguments)
    return f"call {result} @{name}({', '.join(map(str, arguments))})"


def read_word(record: Register, field: Operand, dtype: DType = INT64, constant: bool = False) -> Register:
    """An integer or pointer from an array of machine words."""
    return load(offset(record, field, INT64), dtype, constant=constant)


def write_word(record: Register, field: Operand, value: Operand) -> None:
    store(offset(record, field, INT64), record.code.spread(value, INT64, 1))


def prefetch(pointer: Register, level: int) -> None:
    """Ask for a line in cache `level`. Any address is safe."""
    code = pointer.code
    code.call("llvm.prefetch.p0", None, pointer, *(code.constant(n, INT32) for n in (0, 4 - level, 1)))


def address(pointer: Register) -> Register:
    return pointer.code.pure(f"ptrtoint {pointer} to i64", INT64, 1, pointer)


def atomic_load(pointer: Register, dtype: DType = INT64) -> Register:
    return pointer.code.effect(f"load atomic {type_text(dtype)}, {pointer} seq_cst, align 8", dtype)


def atomic_update(action: str, pointer: Register, operand: Operand) -> Register:
    """Apply "add", "and", "or" or "xchg" to a word, and give what it held before."""
    code = pointer.code
    return code.effect(f"atomicrmw {action} {pointer}, {code.spread(operand, INT64, 1)} seq_cst", INT64)


def compare_and_swap(pointer: Register, expected: Operand, replacement: Operand) -> Register:
    """Whether the word held `expected`, and so was replaced."""
    code = pointer.code
    old, new = code.spread(expected, INT64, 1), code.spread(replacement, INT64, 1)
    pair = code.effect(f"cmpxchg {pointer}, {old}, {new} seq_cst seq_cst", INT64)
    return code.effect(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL)


def atomic_store(pointer: Register, word: Operand) -> None:
    """A thread that reads this word sees all that was written before it."""
    pointer.code.statement(f"store atomic {pointer.code.spread(word, INT64, 1)}, {pointer} release, align 8")
