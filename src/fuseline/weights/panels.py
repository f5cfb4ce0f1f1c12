"""The layout in which a register tile reads a constant right operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fuseline.ir.types import DType
from fuseline.structs import frozen

if TYPE_CHECKING:
    from fuseline.prims.define import Array


@frozen
class Panels:
    """Packs a constant right operand as (batch, panel, depth, width), with zeros in the last panel's spare columns."""

    width: int
    stored: DType
    together: int  # Neighbours in depth that are stored side by side.
    batch_rank: int
    groups: int

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
        batch, columns = math.prod(array.shape[: self.batch_rank]), array.shape[-1] // self.groups
        # A convolution's weight is a transposed view, which would be copied if its axes of depth were merged.
        depths = array.shape[self.batch_rank : -1] if self.together == 1 else (-1,)
        matrices = np.moveaxis(array.reshape(batch, *depths, self.together, self.groups, columns), (-2, -3), (1, -1))
        panels = math.ceil(columns / self.width)
        packed = allocate((batch, self.groups, panels, *matrices.shape[2:-2], self.width, self.together), self.stored)
        whole, rest = divmod(columns, self.width)
        pieces = matrices[..., : columns - rest, :].reshape(*matrices.shape[:-2], whole, self.width, self.together)
        _copy_rows(packed[:, :, :whole], np.moveaxis(pieces, -3, 2))
        if rest:
            np.copyto(packed[:, :, whole, ..., :rest, :], matrices[..., columns - rest :, :], casting="unsafe")
            packed[:, :, whole, ..., rest:, :] = 0
        return packed

    def unpack(self, packed: Array, array: Array) -> None:
        """Fill `array` again from the bytes of its packed form."""
        batch, columns = math.prod(array.shape[: self.batch_rank]), array.shape[-1] // self.groups
        split = array.reshape(batch, -1, self.together, self.groups, columns)
        matrices = split.transpose(0, 3, 1, 4, 2)
        panels = packed.view(self.stored).reshape(batch, self.groups, -1, matrices.shape[2], self.width, self.together)
        for panel in range(panels.shape[2]):
            piece = matrices[:, :, :, panel * self.width : (panel + 1) * self.width]
            np.copyto(piece, panels[:, :, panel, :, : piece.shape[3]], casting="unsafe")
        if not np.may_share_memory(split, array):
            array[...] = split.reshape(array.shape)


def _copy_rows(panels: Array, source: Array) -> None:
    """NumPy is several times quicker if it can take each row of a panel for one element."""
    if source.dtype == panels.dtype and source.shape[-1] == 1 and source.strides[-2] == source.itemsize:
        row = np.dtype((np.void, source.shape[-2] * source.itemsize))
        panels, source = panels[..., 0].view(row), source[..., 0].view(row)
    np.copyto(panels, source, casting="unsafe")
