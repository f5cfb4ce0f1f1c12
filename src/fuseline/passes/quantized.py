"""Keeps quantised tensors in bytes, from one layer to the next.

A product or convolution of dequantised operands becomes one of integers, with its scales applied to the sums. Work that
only moves or picks elements, such as a pool, is done on the bytes. Dividing by the next scale folds into the factors.
A product's weight with a scale for each block of its depth is packed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node
from fuseline.ir.sealed import ask, derive
from fuseline.ir.types import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from fuseline.ops.composites.block_quantization import LEAST_BLOCK, block_matmul
from fuseline.ops.composites.quantization import dequantize, quantize
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.rules import (
    apply_rules,
    fsl,
    is_filled_with,
    is_private,
    operands,
    producer,
    rebuild,
    rule,
    uniform_value,
)
from fuseline.passes.simplifications.views import reshaped
from fuseline.prims.define import Array, Axes, replace_axes
from fuseline.prims.movement import VIEWS
from fuseline.trace import Tensor
from fuseline.weights.quantized import signed_bytes, sum_factors, whole_steps
from fuseline.weights.questions import is_as_finite, is_positive

LONGEST_SUM = 2**31 // (255 * 255)  # A longer one might not fit in int32.
_DEPTH = 12  # Of the searches, which keeps the pass linear.


class Quantized(NamedTuple):
    """The operands of `dequantize`. `scale` and `zero` are scalars, or have the rank of `bytes`."""

    bytes: Tensor
    scale: Tensor
    zero: Tensor

    @property
    def is_per_tensor(self) -> bool:
        return not self.scale.rank and not self.zero.rank

    def varies_along(self, *axes: int) -> bool:
        return any(x.rank and x.shape[axis] != 1 for x in (self.scale, self.zero) for axis in axes)


def keep_bytes(graph: Graph) -> None:
    if any(node.kind in ("fsl::dequantize", "fsl::quantize") for node in graph.walk()):
        for rules in (
            (pool_bytes, gather_bytes, window_bytes, byte_product, block_product, byte_convolution),
            (whole_bias,),
            (requantize,),
        ):
            apply_rules(graph, rules)
            remove_dead_code(graph)


def as_quantized(x: Tensor, depth: int = _DEPTH, for_maximum: bool = False, for_sums: bool = False) -> Quantized | None:
    """`x` in bytes, if it only moves the elements of a dequantised tensor.

    `for_maximum` allows padding with -inf. `for_sums` allows rounding to float16, as a model with float16 scales does.
    """
    node = x.value.node
    if node is not None and node.kind == "fsl::dequantize":
        return Quantized(*operands(node))
    if node is None or depth == 0:
        return None
    is_rounding = for_sums and node.kind == "fsl::cast" and {x.dtype, node.inputs[0].dtype} == {FLOAT16, FLOAT32}
    if not (is_rounding or node.kind in VIEWS or node.kind == "fsl::pad"):
        return None
    if (source := as_quantized(Tensor(node.inputs[0]), depth - 1, for_maximum, for_sums)) is None or is_rounding:
        return source
    if node.kind == "fsl::pad":
        fill, least = (
            uniform_value(Tensor(node.inputs[1])),
            t.constant(np.iinfo(source.zero.dtype).min, source.zero.dtype),
        )
        if source.is_per_tensor and (fill == 0 or (for_maximum and fill == -math.inf)):
            return source._replace(bytes=rebuild(node, source.bytes, source.zero if fill == 0 else least))
        return None
    scale, zero = _moved(source.scale, node), _moved(source.zero, node)
    return None if scale is None or zero is None else Quantized(rebuild(node, source.bytes), scale, zero)


def _moved(parameter: Tensor, view: Node) -> Tensor | None:
    """A scale or zero point for the result of `view`, unless that mixes or cuts the axes that it varies along."""
    if not parameter.rank:
        return parameter
    if view.kind == "fsl::transpose":
        return rebuild(view, parameter)
    before, after = view.inputs[0].shape, view.output.shape
    if view.kind != "fsl::reshape" or [n for n in before if n != 1] != [n for n in after if n != 1]:
        return None
    sizes = (own for own, size in zip(parameter.shape, before, strict=True) if size != 1)
    return reshaped(parameter, tuple(1 if size == 1 else next(sizes) for size in after))


def _is_positive(scale: Tensor) -> bool:
    return scale.is_constant and ask(is_positive, scale.contents)


@rule(lambda x: fsl.reduce(x, combine="max"))
def pool_bytes(x: Tensor, node: Node) -> Tensor | None:
    """A maximum of nothing, or of padding alone, is minus infinity, which no byte stands for."""
    source = as_quantized(x, for_maximum=_windows_reach_image(x, node.attrs["axes"]))
    if source is None or not source.is_per_tensor or not _is_positive(source.scale):
        return None
    if not all(t.holds(dims.less(0, x.shape[axis])) for axis in node.attrs["axes"]):
        return None
    return dequantize(rebuild(node, source.bytes), source.scale, source.zero)


def _windows_reach_image(x: Tensor, reduced: Axes) -> bool:
    """Whether `x` is a pool's windows over a padded image, and none of them lies wholly in the padding."""
    cut = producer(x, "slice")
    window = producer(operands(cut)[0] if cut else x, "window")
    pad = window and producer(operands(window)[0], "pad")
    if not window or not pad or not producer(operands(pad)[0], "dequantize") or set(window.attrs["dilations"]) != {1}:
        return False
    axes, image, before = window.attrs["axes"], pad.inputs[0].shape, pad.attrs["before"]
    taps = range(len(image), x.rank)
    if set(reduced) != set(taps) or (cut and (set(cut.attrs["starts"]) != {0} or set(cut.attrs["steps"]) != {1})):
        return False
    conditions: list[Dim] = [int(size == pad.output.shape[axis]) for axis, size in enumerate(image) if axis not in axes]
    for axis, tap, stride in zip(axes, taps, window.attrs["strides"], strict=True):
        last_start = (x.shape[axis] - 1) * stride - before[axis]
        conditions += dims.less(before[axis], x.shape[tap]), dims.less(dims.maximum(last_start, 0), image[axis])
    return all(map(t.holds, conditions))


@rule("fsl::window")
def window_bytes(node: Node) -> Tensor | None:
    """Windows that overlap would otherwise have the whole tensor dequantised into memory first."""
    source = as_quantized(Tensor(node.output))
    return source and dequantize(*source)


@rule("fsl::gather")
def gather_bytes(node: Node) -> Tensor | None:
    """A table of embeddings stays in bytes."""
    table, *keys = operands(node)
    if (source := as_quantized(table)) is None:
        return None
    picked = {axis: table.shape[axis] for axis in range(node.attrs["axis"], node.attrs["axis"] + len(keys))}
    parts = (rebuild(node, t.broadcast_to(x, replace_axes(x.shape, picked)), *keys) if x.rank else x for x in source)
    return dequantize(*parts)


class _Weight(NamedTuple):
    """A constant weight as int8, with a scale and what is left of its zero point for each output."""

    values: Tensor
    scale: Tensor
    zero: Tensor


def _as_weight(x: Tensor, may_be_wide: bool = False) -> _Weight | None:
    found = as_quantized(x, for_sums=True)
    if found is None or not found.bytes.is_constant or not found.zero.is_constant or 0 in x.shape:
        return None
    depth = math.prod(found.bytes.contents.shape[:-1])
    if found.varies_along(*range(x.rank - 1)) or (x.dtype != INT32 and depth > LONGEST_SUM):
        return None
    values, zero = derive(signed_bytes, found.bytes.contents, found.zero.contents, may_be_wide)
    scale = t.reshape(found.scale, [found.scale.size][: found.scale.rank])
    return _Weight(t.constant(values), scale, t.constant(zero))


def _rescaled(sums: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return t.cast(sums, left.dtype) * (left * right)


@rule(lambda a, b: fsl.matmul(a, b))
def byte_product(a: Tensor, b: Tensor, node: Node) -> Tensor | None:
    """With zero points y and z: (a - y) @ (b - z) = (a - y) @ b - z * (the sum of each row of a - y)."""
    x = as_quantized(a, for_sums=True) if dims.product(b.shape[:-2]) == 1 else None
    if x is None or x.varies_along(-1) or (weight := _as_weight(b)) is None:
        return None
    values = t.reshape(weight.values, b.shape[-2:])
    if x.zero.rank:
        totals = t.reduce(t.cast(values, INT32), "add", [0])
        sums = t.emit("byte_matmul", x.bytes, values, t.constant(0, x.zero.dtype)) - t.cast(x.zero, INT32) * totals
    else:
        sums = t.emit("byte_matmul", x.bytes, values, x.zero)
    if not is_filled_with(weight.zero, 0):
        rows = t.reduce(t.cast(x.bytes, INT32), "add", [-1], keepdims=True) - t.cast(x.zero, INT32) * a.shape[-1]
        sums = sums - rows * weight.zero
    return reshaped(t.cast(_rescaled(sums, x.scale, weight.scale), node.output.dtype), node.output.shape)


@rule(lambda a, b: fsl.matmul(a, b))
def block_product(a: Tensor, b: Tensor, node: Node) -> Tensor | None:
    """A weight in blocks along the depth has no integer sums, and would otherwise be folded to float32."""
    found = as_quantized(b, for_sums=True) if a.dtype == FLOAT32 and dims.product(b.shape[:-2]) == 1 else None
    if found is None or not all(map(_is_constant, found)) or 0 in b.shape or not found.varies_along(-2):
        return None
    values, scales, zeros = (t.to_array(t.reshape(t.broadcast_to(x, b.shape), b.shape[-2:])).T for x in found)
    if (block_size := _block_size(scales, zeros)) < LEAST_BLOCK:
        return None
    scales, zeros = scales[:, ::block_size], zeros[:, ::block_size].astype(INT16)
    low, high = int(min(values.min(), zeros.min())), int(max(values.max(), zeros.max()))
    bits = 4 if (low >= -8 and high < 8) or (low >= 0 and high < 16) else 8
    middle = 2 ** (bits - 1)
    offset = middle if low < 0 else 0
    codes = np.pad((values.astype(INT16) + offset).astype(UINT8), [(0, 0), (0, -values.shape[1] % block_size)])
    parts = [codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4, scales]
    if np.any(zeros + offset != middle):
        parts.append((zeros + offset).astype(UINT8))
    weights = (t.constant(np.ascontiguousarray(part)) for part in parts)
    return reshaped(block_matmul(a, *weights, bits=bits, block_size=block_size, in_bytes=False), node.output.shape)


def _is_constant(x: Tensor) -> bool:
    """A scale that is repeated for each element of its block is a view, since folding would enlarge it."""
    node = x.value.node
    if node is None or not all(isinstance(size, int) for size in x.shape):
        return False
    is_copy = node.kind in VIEWS or node.kind == "fsl::cast"
    return x.is_constant or (is_copy and _is_constant(Tensor(node.inputs[0])))


def _block_size(scales: Array, zeros: Array) -> int:
    """The largest power of two whose multiples are the only columns where either changes. 0 if neither does."""
    changes = ((scales[:, 1:] != scales[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(0)
    divisor = math.gcd(*(np.flatnonzero(changes) + 1).tolist())
    return divisor & -divisor


@rule(lambda image, factors: fsl.conv(image, factors))
def byte_convolution(image: Tensor, factors: Tensor, node: Node) -> Tensor | None:
    """As `byte_product`. A convolution with ones gives the sum of each window."""
    x, groups = as_quantized(image, for_sums=True), node.attrs["groups"]
    if x is None or x.zero.rank or x.varies_along(*range(1, image.rank)):
        return None
    if (weight := _as_weight(factors, may_be_wide=groups == factors.shape[-1] != 1 and factors.shape[-2] == 1)) is None:
        return None
    sums = t.emit("byte_conv", x.bytes, weight.values, x.zero, **node.attrs)
    if not is_filled_with(weight.zero, 0):
        ones = t.constant(np.ones([*map(dims.nominal, factors.shape[:-1]), groups], INT8))
        windows = t.emit("byte_conv", x.bytes, ones, x.zero, **node.attrs)
        if groups > 1:
            windows = t.gather(windows, [t.iota(sums.shape[-1]) / (sums.shape[-1] // groups)], sums.rank - 1)
        sums = sums - windows * weight.zero
    return t.cast(_rescaled(sums, x.scale, weight.scale), node.output.dtype)


@rule(lambda x, bias: fsl.add(x, bias))
def whole_bias(x: Tensor, bias: Tensor, node: Node) -> Tensor | None:
    """A bias that was stored as a whole number of the product's steps joins the integer sums, where nothing rounds."""
    moved = producer(x, "transpose")
    product = producer(operands(moved)[0] if moved else x, "mul")
    if product is None or not bias.is_constant or x.dtype != FLOAT32 or node.output.shape != x.shape:
        return None
    sums, factor = operands(product)
    cast = producer(sums, "cast")
    layer = cast and producer(sums := operands(cast)[0], "byte_conv", "byte_matmul")
    if not layer or not _is_positive(factor):
        return None
    room = 2**31 - 255 * 255 * dims.nominal(dims.product(layer.inputs[1].shape[:-1]))
    axes = moved.attrs["axes"] if moved else tuple(range(x.rank))
    if not (steps := derive(whole_steps, bias.contents, axes, factor.contents, room)):
        return None
    result = t.cast(sums + t.constant(steps[0]), FLOAT32) * factor
    return rebuild(moved, result) if moved else result


@rule(lambda x, scale, zero: fsl.quantize(x, scale, zero))
def requantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """Quantising what came from bytes needs no division. That rounds differently only at a tie, as in every runtime."""
    if scale.rank or zero.rank:
        return None
    if (joined := producer(x, "concat")) is not None and is_private(x):
        return rebuild(joined, *(quantize(part, scale, zero) for part in operands(joined)))
    if not _is_positive(scale):
        return None
    source = as_quantized(x)
    if source and source.zero.dtype == zero.dtype and _is_same(source.scale, scale) and _is_same(source.zero, zero):
        return source.bytes
    if (added := producer(x, "add")) is not None and (total := _added_bytes(added, scale, zero)) is not None:
        return total
    steps = None if is_filled_with(scale, 1) else _divided(x, scale, _DEPTH)
    return None if steps is None else quantize(steps, t.constant(1.0), zero)


def _added_bytes(node: Node, scale: Tensor, zero: Tensor) -> Tensor | None:
    """Two multiply-adds, from one constant that holds all three zero points. onnxruntime rounds the same way."""
    a, b = map(as_quantized, operands(node))
    if a is None or b is None or not (a.is_per_tensor and b.is_per_tensor):
        return None
    parameters = a.scale, a.zero, b.scale, b.zero, scale, zero
    if not all(x.is_constant for x in parameters):
        return None
    if not (factors := derive(sum_factors, *(x.contents for x in parameters))):
        return None
    first, second, start = map(t.constant, factors)
    steps = t.cast(a.bytes, FLOAT32) * first + (t.cast(b.bytes, FLOAT32) * second + start)
    return quantize(steps, t.constant(1.0), t.constant(0, zero.dtype))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.value is b.value or (a.is_constant and b.is_constant and ask(np.array_equal, a.contents, b.contents))


def _divided(x: Tensor, divisor: Tensor, depth: int) -> Tensor | None:
    """`x / divisor` at no cost, if `x` is made of rescaled integers and constants."""
    node = x.value.node
    if x.is_constant:
        quotient = x / divisor
        return quotient if ask(is_as_finite, quotient.contents, x.contents) else None
    if node is None or depth == 0 or x.dtype != FLOAT32:
        return None
    parts = operands(node)
    if node.kind == "fsl::dequantize":
        return dequantize(parts[0], parts[1] / divisor, parts[2])
    if not is_private(x):
        return None
    if node.kind == "fsl::mul":
        for y, factor in parts, parts[::-1]:
            if factor.is_constant and (cast := producer(y, "cast")) and cast.inputs[0].dtype == INT32:
                return y * (factor / divisor)
    if node.kind in VIEWS or node.kind in ("fsl::add", "fsl::sub", "fsl::max", "fsl::min"):
        divided = [new for part in parts if (new := _divided(part, divisor, depth - 1)) is not None]
        return rebuild(node, *divided) if len(divided) == len(parts) else None
    return None
