"""`Tensor` and its functions, which operators are written against: `from fuseline import trace as t`."""

from fuseline.trace.composite import composite
from fuseline.trace.context import Trace, current, is_tracing
from fuseline.trace.contractions import conv, matmul
from fuseline.trace.control import IrregularControlFlow, cond, loop
from fuseline.trace.elementwise import (
    atan2,
    bitcast,
    ceil,
    clamp,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    fmod,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    power,
    round_even,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    where,
)
from fuseline.trace.indexing import gather, indices_along, scatter, true_positions
from fuseline.trace.movement import (
    assume_shape,
    broadcast_shapes,
    broadcast_to,
    concat,
    flip,
    full,
    move_axis,
    narrow,
    pad,
    positions,
    reshape,
    slice_region,
    squeeze,
    stack,
    strided_slice,
    swap_axes,
    transpose,
    unsqueeze,
    update_slice,
    windows,
    wrap_position,
    write_back,
)
from fuseline.trace.reductions import arg_extreme, argsort, mean, reduce, require_all, scan, widen
from fuseline.trace.signature import Example, trace_function
from fuseline.trace.sizes import (
    bind,
    bind_size,
    decide,
    holds,
    known_dims,
    require,
    require_if_reached,
    specialize,
    to_array,
    to_dims,
    to_ints,
)
from fuseline.trace.tensor import Operand, Tensor, as_tensor, cast, constant, emit, from_dims, iota, normalize_axis
