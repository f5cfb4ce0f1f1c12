"""How generated code reads its table of links."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu.launch.links import Link, Service
from fuseline.ir.types import INT64, DType


class Links:
    def __init__(self) -> None:
        self.places: dict[Link, int] = {Service.WORKSPACES: 0}

    def field(self, table: Register, link: Link) -> Register:
        return memory.offset(table, self.places.setdefault(link, len(self.places)), INT64)

    def read(self, table: Register, link: Link, dtype: DType = POINTER) -> Register:
        return memory.load(self.field(table, link), dtype)
