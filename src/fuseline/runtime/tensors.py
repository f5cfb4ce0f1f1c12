"""Arrays as native code takes them, and to and from PyTorch's tensors."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fuseline.cpu.launch.executable import canonical_dtype
from fuseline.errors import InputError
from fuseline.ir.objects import Item, map_leaves, memory_owner
from fuseline.ir.types import BFLOAT16, INT16

if TYPE_CHECKING:
    from fuseline.prims.define import Array


def row_major(array: Array) -> Array:
    """`array` as a native entry takes it, copied only if it must be."""
    dtype = canonical_dtype(array.dtype) if array.dtype.kind in "biufV" and array.dtype.names is None else array.dtype
    return np.asarray(array, dtype, order="C").view(dtype)


def can_write_in_place(arrays: Sequence[Array], written: Collection[int]) -> bool:
    """Whether native code can write to the arrays at these places, as they are, and change none of the others."""
    if not all(
        x.flags.c_contiguous and x.flags.writeable and x.dtype.isnative for x in map(arrays.__getitem__, written)
    ):
        return False
    end_of_any = end_of_written = 0
    for (start, end), place in sorted((byte_bounds(x), place) for place, x in enumerate(arrays) if x.size):
        if start < (end_of_any if place in written else end_of_written):
            return False
        end_of_any, end_of_written = max(end_of_any, end), end if place in written else end_of_written
    return True


def is_torch_tensor(value: object) -> bool:
    """`sys.modules` holds None for a module that is blocked, and an incomplete one while another thread imports it."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def surrounding_autocast() -> str | None:
    """The name of the dtype of the CPU autocast that the caller is in."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_autocast_enabled("cpu"):
        return None
    return str(torch.get_autocast_dtype("cpu")).removeprefix("torch.")


def from_torch(tensor: Any) -> Array:
    """The tensor's own memory where NumPy can share it. A copy is read-only, since a write to it would be lost."""
    torch = sys.modules["torch"]
    try:
        plain = tensor.detach()
        if is_copy := not plain.is_cpu or plain.is_neg() or plain.is_conj():
            plain = plain.cpu().resolve_conj().resolve_neg()
        array: Array = (
            plain.view(torch.int16).numpy().view(BFLOAT16) if plain.dtype == torch.bfloat16 else plain.numpy()
        )
    except (TypeError, RuntimeError) as error:
        raise InputError(f"a tensor must be dense and hold its elements. {_remedy(tensor) or error}") from None
    if is_copy:
        array.flags.writeable = False
    return array


def _remedy(tensor: Any) -> str:
    if tensor.is_meta:
        return "This one is on the meta device, so it has none"
    if tensor.is_nested:
        return "This one is nested: pad it with torch.nested.to_padded_tensor"
    if tensor.is_quantized:
        return "This one is quantised: call .dequantize()"
    return "" if tensor.layout == sys.modules["torch"].strided else f"This one is {tensor.layout}: call .to_dense()"


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    return (
        torch.from_numpy(array.view(INT16)).view(torch.bfloat16) if array.dtype == BFLOAT16 else torch.from_numpy(array)
    )


def to_arrays(value: Item) -> Item:
    return map_leaves(value, lambda x: from_torch(x) if is_torch_tensor(x) else x)


def to_tensors(value: Item) -> Item:
    """Arrays that share memory become views that PyTorch knows to share it."""
    owners: dict[int, Item] = {}
    return map_leaves(value, lambda x: _to_tensor(x, owners) if isinstance(x, np.ndarray) else x)


def _to_tensor(array: Item, owners: dict[int, Item]) -> Item:
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        return to_torch(array.copy())
    owner, tensor = memory_owner(array), to_torch(array)
    if owner is array:
        return owners.setdefault(id(owner), tensor)
    if isinstance(owner, np.ndarray) and owner.dtype == array.dtype and owner.flags.c_contiguous:
        owner = owners.setdefault(id(owner), to_torch(owner))
    if not is_torch_tensor(owner) or owner.dtype != tensor.dtype or not array.size:
        return tensor
    offset = owner.storage_offset() + (tensor.data_ptr() - owner.data_ptr()) // array.itemsize
    return owner.as_strided(tensor.shape, tensor.stride(), offset)
