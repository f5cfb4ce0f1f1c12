"""The symbols that an object file needs, which llvmlite does not list: 64-bit little-endian ELF or Mach-O."""

from __future__ import annotations

import struct

_ELF_SYMBOL_TABLE = 2
_MACH_O_SYMBOL_TABLE = 2
_MACH_O_UNDEFINED = 1  # An external symbol in no section.


def undefined_symbols(image: bytes) -> set[str]:
    starts = _elf_names(image) if image.startswith(b"\x7fELF") else _mach_o_names(image)
    return {image[start : image.index(0, start)].decode() for start in starts}


def _elf_names(image: bytes) -> list[int]:
    (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", image, start + 64 * number) for number in range(count)]
    _, offset, size, strings = next(section for section in sections if section[0] == _ELF_SYMBOL_TABLE)
    symbols = struct.iter_unpack("<I2xH16x", image[offset : offset + size])
    return [sections[strings][1] + name for name, section in symbols if name and not section]


def _mach_o_names(image: bytes) -> list[int]:
    command = 32
    while (header := struct.unpack_from("<II", image, command))[0] != _MACH_O_SYMBOL_TABLE:
        command += header[1]
    offset, count, strings = struct.unpack_from("<III", image, command + 8)
    symbols = struct.iter_unpack("<IB11x", image[offset : offset + 16 * count])
    return [strings + name + len("_") for name, kind in symbols if kind == _MACH_O_UNDEFINED]
