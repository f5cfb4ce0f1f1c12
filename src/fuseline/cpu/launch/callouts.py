"""Between descriptors and a custom operator: Python called from native code, and C called from the host."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.cpu.launch import descriptors
from fuseline.errors import RunError

if TYPE_CHECKING:
    from fuseline.ir.call_sites import CallSite
    from fuseline.prims.define import Array

_MEMORY: Any = ctypes.c_char * 2**48  # All that follows an address. Only the elements of a tensor are ever touched.
_OPERATOR = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


def c_address(site: CallSite) -> int:
    return ctypes.cast(site.operator.function, ctypes.c_void_p).value or 0


def python_callback(site: CallSite) -> Callable[[bytes], None]:
    """It takes the descriptors, followed by each one's sizes and strides."""
    types, count = (*site.inputs, *site.outputs), len(site.inputs)
    starts = [*itertools.accumulate((2 * rank for _, rank in types), initial=len(types) * descriptors.WORDS)]
    places = [(n * descriptors.WORDS, slice(starts[n], starts[n] + rank), x) for n, (x, rank) in enumerate(types)]
    unpack = struct.Struct(f"{starts[-1]}q").unpack

    def call(described: bytes) -> None:
        words = unpack(described)
        arrays = [np.ndarray(words[shape], dtype, _MEMORY.from_address(words[data])) for data, shape, dtype in places]
        # Copies, since the operator may keep what it is given, and this memory is used again or freed.
        returned = site.call_python(site.operands([array.copy() for array in arrays[:count]]))
        for result, output in zip(site.as_results(returned, len(types) - count), arrays[count:], strict=True):
            output[...] = site.as_array(result, output.dtype, output.shape)

    return call


def call_c(site: CallSite, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """All the arrays are row-major."""
    arrays = *inputs, *outputs
    sizes = [np.array([x.shape, [math.prod(x.shape[n + 1 :]) for n in range(x.ndim)]], np.int64) for x in arrays]
    fields = [
        (x.ctypes.data, descriptors.CPU, descriptors.type_word(x.dtype, x.ndim), *(row.ctypes.data for row in rows), 0)
        for x, rows in zip(arrays, sizes, strict=True)
    ]
    table, start = np.array(fields, np.uint64), time.perf_counter()
    status = _OPERATOR(c_address(site))(table.ctypes.data, table.ctypes.data + table[: len(inputs)].nbytes)
    site.operator.tally.add(time.perf_counter() - start)
    if status:
        raise RunError(f"{site.label} failed with status {status}")
