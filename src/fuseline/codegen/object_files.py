"""What llvmlite cannot do with an object file, which is 64-bit little-endian ELF or Mach-O."""

from __future__ import annotations

import struct
from typing import BinaryIO

ELF_HEADER_BYTES = 64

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


def write_around(file: BinaryIO, image: bytes, section: str) -> None:
    """Finish `file` as the ELF object `image`, with what it already holds after the header as the bytes of `section`.

    That is how weights get into an object file without passing through LLVM.
    """
    size = file.seek(0, 2) - ELF_HEADER_BYTES
    shift, patched = ELF_HEADER_BYTES + size + -size % 64, bytearray(image)
    (table,), (count, names) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3C)
    (strings,) = struct.unpack_from("<Q", image, table + 64 * names + 0x18)
    for header in range(table + 64, table + 64 * count, 64):
        name, offset, length = struct.unpack_from("<I20xQQ", image, header)
        is_wanted = image.startswith(f"{section}\0".encode(), strings + name)
        place = (ELF_HEADER_BYTES, size) if is_wanted else (offset + shift, length)
        struct.pack_into("<QQ", patched, header + 0x18, *place)
    struct.pack_into("<Q", patched, 0x28, table + shift)
    file.write(bytes(-size % 64) + patched)
    file.seek(0)
    file.write(patched[:ELF_HEADER_BYTES])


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
