"""The block formats of GGUF files. Each is read as small codes, with a scale for each run of 16 or more.

`dequantize_gguf` stays whole through lowering, so that `passes/packed.py` can join it with a product or a gather.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fuseline import trace as t
from fuseline.ir.dims import Shape
from fuseline.ir.types import FLOAT16, FLOAT32, INT32, UINT8, UINT16, UINT32, TensorType
from fuseline.trace import Tensor
from fuseline.trace.composite import register

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_FLOAT4 = np.array([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)])


class Coded(NamedTuple):
    """`(codes - zero) * scales + offsets`, a row for each block. The codes are uint8, and fit in `bits`."""

    codes: Tensor
    bits: int
    zero: int
    scales: Tensor
    offsets: Tensor | None = None


class Format(NamedTuple):
    elements: int  # In a block.
    size: int  # Of a block, in bytes.
    read: Callable[[Tensor], Coded]

    def coded(self, payload: Tensor) -> Coded:
        return self.read(t.reshape(payload, (payload.size // self.size, self.size)))

    def decoded_shape(self, payload: Shape) -> Shape:
        return (*payload[:-1], payload[-1] // self.size * self.elements)


def _fields(packed: Tensor, bits: int, group: int) -> Tensor:
    """Of each `group` of bytes: the lowest field of every byte, then the next field of every byte, and so on."""
    count, size = packed.shape
    groups = t.reshape(packed, (count, size // group, 1, group))
    return t.reshape((groups >> t.iota(8 // bits, UINT8)[:, None] * bits) & (2**bits - 1), (count, size * (8 // bits)))


def _half(blocks: Tensor, at: int) -> Tensor:
    low, high = (t.cast(blocks[:, at + n, None], UINT16) for n in range(2))
    return t.cast(t.bitcast(low | high << 8, FLOAT16), FLOAT32)


def _single(blocks: Tensor) -> Tensor:
    a, b, c, d = (t.cast(blocks[:, n, None], UINT32) << 8 * n for n in range(4))
    return t.bitcast(a | b | c | d, FLOAT32)


def _times(scale: Tensor, codes: Tensor, zero: int = 0) -> Tensor:
    return scale * (t.cast(codes, FLOAT32) - zero)


def _looked_up(table: np.typing.NDArray[np.int64], nibbles: Tensor, scales: Tensor) -> Coded:
    return Coded(t.gather(t.constant(table + 128, UINT8), [t.cast(nibbles, INT32)]), 8, 128, scales)


def _five_bits(blocks: Tensor, at: int) -> Tensor:
    return _fields(blocks[:, at + 4 :], 4, 16) | _fields(blocks[:, at : at + 4], 1, 1) << 4


def _q2_k(b: Tensor) -> Coded:
    scales, offsets = _times(_half(b, 80), b[:, :16] & 15), -_times(_half(b, 82), b[:, :16] >> 4)
    return Coded(_fields(b[:, 16:80], 2, 32), 2, 0, scales, offsets)


def _q3_k(b: Tensor) -> Coded:
    scales = _times(_half(b, 108), _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4, 32)
    return Coded(_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2, 4, 4, scales)


def _six_bit_scaled(b: Tensor, codes: Tensor, bits: int) -> Coded:
    """Twelve bytes hold eight scales and eight minima. The last four of each are split over two bytes."""
    scales, minima = (
        t.concat([first & 63, last | first >> 6 << 4], 1)
        for first, last in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return Coded(codes, bits, 0, _times(_half(b, 0), scales), -_times(_half(b, 2), minima))


def _q6_k(b: Tensor) -> Coded:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return Coded(codes, 8, 32, _times(_half(b, 208), b[:, 192:208] ^ 128, 128))


def _iq4_xs(b: Tensor) -> Coded:
    scales = _times(_half(b, 0), _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4, 32)
    return _looked_up(_NONLINEAR, _fields(b[:, 8:], 4, 16), scales)


def _tq1_0(b: Tensor) -> Coded:
    """A byte is a fraction in base 3. Multiplying by 3, with overflow, brings its next digit to the front."""
    groups = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    fractions = t.concat([group * 3**digit for group, digits in groups for digit in range(digits)], 1)
    return Coded(t.cast(t.cast(fractions, UINT16) * 3 >> 8, UINT8), 2, 1, _half(b, 52))


def _mxfp4(b: Tensor) -> Coded:
    halved_powers = t.constant(2.0 ** (np.arange(256) - 128), FLOAT32)
    return _looked_up(_TWICE_FLOAT4, _fields(b[:, 1:], 4, 16), t.gather(halved_powers, [t.cast(b[:, :1], INT32)]))


def _nvfp4(b: Tensor) -> Coded:
    """A scale is a float8 whose sign is ignored. Its code for NaN counts as 0."""
    codes = np.arange(256)
    exponents, fractions = codes >> 3 & 15, (codes & 7) / 8
    halved = np.where(codes == 127, 0, (fractions + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 8))
    scales = t.gather(t.constant(halved, FLOAT32), [t.cast(b[:, :4], INT32)])
    return _looked_up(_TWICE_FLOAT4, _fields(b[:, 4:], 4, 8), scales)


FORMATS = {
    "q1_0": Format(128, 18, lambda b: Coded(_fields(b[:, 2:], 1, 1) * 2, 2, 1, _half(b, 0))),
    "q2_0": Format(64, 18, lambda b: Coded(_fields(b[:, 2:], 2, 1), 2, 1, _half(b, 0))),
    "q4_0": Format(32, 18, lambda b: Coded(_fields(b[:, 2:], 4, 16), 4, 8, _half(b, 0))),
    "q4_1": Format(32, 20, lambda b: Coded(_fields(b[:, 4:], 4, 16), 4, 0, _half(b, 0), _half(b, 2))),
    "q5_0": Format(32, 22, lambda b: Coded(_five_bits(b, 2), 8, 16, _half(b, 0))),
    "q5_1": Format(32, 24, lambda b: Coded(_five_bits(b, 4), 8, 0, _half(b, 0), _half(b, 2))),
    "q8_0": Format(32, 34, lambda b: Coded(b[:, 2:] ^ 128, 8, 128, _half(b, 0))),
    "q8_1": Format(32, 36, lambda b: Coded(b[:, 4:] ^ 128, 8, 128, _half(b, 0))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b: _six_bit_scaled(b, _fields(b[:, 16:], 4, 32), 4)),
    "q5_k": Format(
        256, 176, lambda b: _six_bit_scaled(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, 8)
    ),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b: Coded(b[:, 4:260] ^ 128, 8, 128, _single(b))),
    "iq4_nl": Format(32, 18, lambda b: _looked_up(_NONLINEAR, _fields(b[:, 2:], 4, 16), _half(b, 0))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b: Coded(_fields(b[:, :64], 2, 32), 2, 1, _half(b, 64))),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}


def _dequantize_gguf(payload: Tensor, *, format: str) -> Tensor:
    """float32 from bytes whose last axis holds whole blocks."""
    layout = FORMATS[format]
    codes, _, zero, scales, offsets = layout.coded(payload)
    values = _times(scales[..., None], t.reshape(codes, (*scales.shape, layout.elements // scales.shape[1])), zero)
    return t.reshape(values if offsets is None else values + offsets[..., None], layout.decoded_shape(payload.shape))


register(
    _dequantize_gguf,
    "dequantize_gguf",
    lambda node: [TensorType(FLOAT32, FORMATS[node.attrs["format"]].decoded_shape(node.inputs[0].shape))],
)
