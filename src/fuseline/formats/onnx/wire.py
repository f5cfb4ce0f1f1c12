"""Parsing a model while leaving its large weights in the file, to be read once and straight into their arrays.

Protobuf's parser would copy each weight into its own memory, and again on the way out.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from fuseline.errors import FormatError
from fuseline.formats.onnx.messages import protos

_LARGE = 1 << 14  # Bytes. A smaller message is left to protobuf.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = 9
# For each message that can hold weights, the numbers of the fields that lead to them.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# A message with one of these fields holds a list, such as a forest's million nodes, in place of a weight's bytes.
_LISTS = {"attribute": (7, 8, 9), "tensor": (4, 5, 6, 7, 10, 11)}
_DEEPEST = 24  # Protobuf takes over below this, and has its own limit on nesting.
_DAMAGED = "it is truncated or corrupt, or not an ONNX model (its protobuf does not parse)"

IN_MODEL_FILE = "fuseline:span"  # An `external_data` key, whose value is the "offset length" of the bytes left out.


def parse_model(file: BinaryIO) -> protos.ModelProto:
    try:
        model: protos.ModelProto = protos.ModelProto.FromString(
            _without_weights(file, 0, file.seek(0, os.SEEK_END), "model", 0)
        )
    except DecodeError:
        raise FormatError(_DAMAGED) from None
    return model


def _without_weights(file: BinaryIO, start: int, end: int, message: str, depth: int) -> bytes:
    pieces, copied = [], start
    for number, field_start, content, field_end in _large_fields(file, start, end, _LISTS.get(message, ())):
        if (message, number) == ("tensor", _RAW_DATA):
            marker = protos.TensorProto()
            marker.external_data.add(key=IN_MODEL_FILE, value=f"{content} {field_end - content}")
            replacement = marker.SerializeToString()
        elif number in _ROUTES[message] and depth < _DEEPEST:
            inner = _without_weights(file, content, field_end, _ROUTES[message][number], depth + 1)
            replacement = _encode_varint(number << 3 | _DELIMITED) + _encode_varint(len(inner)) + inner
        else:
            continue
        pieces += [_read_range(file, copied, field_start), replacement]
        copied = field_end
    return b"".join([*pieces, _read_range(file, copied, end)])


def _large_fields(
    file: BinaryIO, position: int, end: int, lists: Container[int]
) -> Iterator[tuple[int, int, int, int]]:
    """The number, start, start of content and end of each large field before any of `lists`."""
    while end - position >= _LARGE:
        head = _read_range(file, position, position + 20)
        tag, used = _decode_varint(head, 0)
        if tag >> 3 in lists:
            return
        if tag & 7 in (_VARINT, _DELIMITED):
            value, used = _decode_varint(head, used)
            length = value if tag & 7 == _DELIMITED else 0
        elif tag & 7 in (_FIXED32, _FIXED64):
            length = 4 if tag & 7 == _FIXED32 else 8
        else:
            raise FormatError(_DAMAGED)
        if tag < 8 or position + used + length > end:
            raise FormatError(_DAMAGED)
        if length >= _LARGE:
            yield tag >> 3, position, position + used, position + used + length
        position += used + length


def _read_range(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _decode_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise FormatError(_DAMAGED)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
