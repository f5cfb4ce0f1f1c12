"""Run a function of registers over arrays, as native code."""

import ctypes

import llvmlite.binding as llvm
import numpy as np

from fuseline import target
from fuseline.codegen import linker, memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER
from fuseline.ir.types import INT64

LEVELS = target.host_levels()


def new_module(level):
    return Module(target.generic_target(level, llvm.get_process_triple()))


def map_registers(function, arrays, level, lanes=None, dtype=None):
    """`function` of each vector of `arrays`. `dtype` is how its result is stored, if not as the register holds it."""
    module = new_module(level)
    lanes = lanes or module.target.lanes
    code = Code(module, [INT64] + [POINTER] * (len(arrays) + 1))
    count, output, *inputs = code.parameters
    with code.loop(0, count, lanes) as position:
        pairs = zip(inputs, arrays, strict=True)
        result = function(*(memory.load(memory.offset(at, position, x.dtype), x.dtype, lanes) for at, x in pairs))
        dtype = result.dtype if dtype is None else dtype
        memory.store(memory.offset(output, position, dtype), code.spread(result, dtype, lanes), dtype)
    code.define("mapped")
    library = linker.Library(linker.assemble(module), ["mapped"])

    size = arrays[0].size
    padded = [np.resize(x, size + -size % lanes) for x in arrays]
    results = np.empty(padded[0].size, dtype)
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(arrays) + 1))(library["mapped"])
    call(results.size, results.ctypes.data, *(x.ctypes.data for x in padded))
    return results[:size]
