"""Checking the tensors that a C caller gives, and making those row-major that are not."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.cpu.launch import descriptors
from fuseline.cpu.launch.descriptors import OUT_OF_MEMORY, SUCCESS
from fuseline.embed.linking import Joined
from fuseline.embed.messages import Messages, Tensor, literal
from fuseline.embed.native.services import item_bytes, rank_of
from fuseline.ir.types import BOOL, INT32, INT64

# What can be wrong with any input. Its record has the type word that it must have, and then a status for each.
_FAULTS = {
    "rank": "has rank {{}}, but the model takes {}",
    "dtype": "has dtype (code {{}}, {{}} bits, {{}} lanes), but the model takes {}",
    "device": "is on a device of type {{}}, and not in the CPU's memory",
    "shape": "has a null pointer for its shape",
    "size": "has size {{}} on axis {{}}, but the model takes {}",
    "data": "has a null pointer for its data",
}
RECORD_WORDS = 1 + len(_FAULTS)
_CUDA_HOST = 3  # DLPack's device for the CPU's pinned memory.


def input_records(joined: Joined, messages: Messages, inputs: Sequence[Tensor]) -> str:
    words = []
    for x in inputs:
        texts = (f"input '{literal(x.name)}' {fault.format(literal(x))}" for fault in _FAULTS.values())
        words += [descriptors.type_word(x.dtype, len(x.shape)), *map(messages.status, texts)]
    return joined.table(words)


def define_take_input(module: Module) -> None:
    """`take_input(record, given, taken, copy, details)` gives a status. `copy` starts empty, and is for freeing."""
    _define_gather(module)
    code = Code(module, [POINTER] * 5, INT64)
    record, given, taken, copy, details = code.parameters

    def refuse_if(condition: Register, fault: str, *numbers: Operand) -> None:
        with code.when(condition):
            for place, number in enumerate(numbers):
                memory.write_word(details, place, number)
            code.finish(memory.read_word(record, 1 + list(_FAULTS).index(fault)))

    wanted, type, rank = memory.read_word(record, 0), memory.read_word(given, descriptors.TYPE), rank_of(given)
    refuse_if(rank.ne(wanted & 0xFFFFFFFF), "rank", rank)
    refuse_if(type.ne(wanted), "dtype", (type >> 32) & 0xFF, (type >> 40) & 0xFF, (type >> 48) & 0xFFFF)
    device = code.convert(memory.read_word(given, descriptors.DEVICE, INT32), INT64)
    refuse_if(device.ne(0) & device.ne(descriptors.CPU) & device.ne(_CUDA_HOST), "device", device)
    data, shape, strides = (
        memory.read_word(given, field, POINTER) for field in (descriptors.DATA, descriptors.SHAPE, descriptors.STRIDES)
    )
    refuse_if(shape.eq(0) & (rank > 0), "shape")
    count, is_empty, is_row_major = code.variable(1), code.variable(0, BOOL), code.variable(1, BOOL)
    with code.loop(0, rank) as back:
        size = memory.read_word(shape, axis := rank - 1 - back)
        refuse_if(size < 0, "size", size, axis)
        with code.when(strides.ne(0) & size.ne(1)):
            is_row_major.set(is_row_major.get() & memory.read_word(strides, axis).eq(count.get()))
        count.set(count.get() * size)
        is_empty.set(is_empty.get() | size.eq(0))
    refuse_if(data.eq(0) & ~is_empty.get(), "data")
    start = memory.offset(data, memory.read_word(given, descriptors.BYTE_OFFSET))
    # A kernel may compute an address in an empty tensor, which then must not be null.
    fields: list[Operand] = [code.select(data.eq(0), given, start), descriptors.CPU, type, shape, 0, 0]
    for field, word in enumerate(fields):
        memory.write_word(taken, field, word)
    with code.when(~is_row_major.get() & ~is_empty.get()):
        for field, word in (descriptors.TYPE, type), (descriptors.SHAPE, shape):
            memory.write_word(copy, field, word)
        with code.when(~code.call("new_output", BOOL, code.constant(0, POINTER), 0, copy)):
            memory.write_word(details, 0, count.get() * item_bytes(given))
            code.finish(OUT_OF_MEMORY)
        memory.write_word(taken, descriptors.DATA, target := memory.read_word(copy, descriptors.DATA, POINTER))
        code.call("gather_rows", None, target, start, shape, strides, rank, count.get(), item_bytes(given))
    code.finish(SUCCESS)
    code.define("take_input")


def _define_gather(module: Module) -> None:
    code = Code(module, [POINTER] * 4 + [INT64] * 3)
    target, source, shape, strides, rank, count, item = code.parameters
    length, step = memory.read_word(shape, rank - 1), memory.read_word(strides, rank - 1) * item
    with code.loop(0, count / length) as row:
        rest, first = code.variable(row), code.variable(0)
        with code.loop(2, rank + 1) as back:
            size, left = memory.read_word(shape, rank - back), rest.get()
            first.set(first.get() + left % size * memory.read_word(strides, rank - back))
            rest.set(left / size)
        to, start = memory.offset(target, row * length * item), memory.offset(source, first.get() * item)
        with code.loop(0, length) as column:
            code.call("copy", None, memory.offset(to, column * item), memory.offset(start, column * step), item)
    code.define("gather_rows")
