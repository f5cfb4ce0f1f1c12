"""The symbols that an object file needs, which llvmlite does not list: 64-bit little-endian ELF or Mach-O."""

from __future__ import annotations

import struct

_ELF_SYMBOL_TABLE = 2
_MACH_O_SYMBOL_TABLE = 2
_MACH_O_UNDEFINED = 1  # An external symbol in no section.


def undefined_symbols(*images: bytes) -> set[str]:
    """Those that one of the files uses, and none defines."""
    used: set[str] = set()
    defined: set[str] = set()
    for image in images:
        for start, is_defined in _elf_names(image) if image.startswith(b"\x7fELF") else _mach_o_names(image):
            (defined if is_defined else used).add(image[start : image.index(0, start)].decode())
    return used - defined


def _elf_names(image: bytes) -> list[tuple[int, bool]]:
    (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", image, start + 64 * number) for number in range(count)]
    _, offset, size, strings = next(section for section in sections if section[0] == _ELF_SYMBOL_TABLE)
    symbols = struct.iter_unpack("<I2xH16x", image[offset : offset + size])
    return [(sections[strings][1] + name, section != 0) for name, section in symbols if name]


def _mach_o_names(image: bytes) -> list[tuple[int, bool]]:
    command = 32
    while (header := struct.unpack_from("<II", image, command))[0] != _MACH_O_SYMBOL_TABLE:
        command += header[1]
    offset, count, strings = struct.unpack_from("<III", image, command + 8)
    symbols = struct.iter_unpack("<IB11x", image[offset : offset + 16 * count])
    return [(strings + name + len("_"), kind != _MACH_O_UNDEFINED) for name, kind in symbols]
