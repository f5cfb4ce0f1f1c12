"""A call's arguments: matched to the model's inputs, made arrays, and checked against what the model declares."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.cpu.launch.executable import canonical_dtype
from fuseline.errors import InputError
from fuseline.formats.source import Port
from fuseline.ir.types import BFLOAT16, BOOL, FLOATS, INT16, INTEGERS, NATIVE_DTYPES

if TYPE_CHECKING:
    from fuseline.prims.define import Array


def match_arguments(ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One argument for each port, in order."""
    names = [port.name for port in ports]
    takes = f"the model takes {', '.join(map(repr, names)) or 'no inputs'}"
    if len(positional) > len(names):
        raise InputError(f"{len(positional)} inputs were given, but {takes}")
    given = dict(zip(names, positional, strict=False))
    for name, value in named.items():
        if name in given or name not in names:
            raise InputError(
                f"input '{name}' was given twice" if name in given else f"there is no input '{name}': {takes}"
            )
        given[name] = value
    if missing := [repr(port.name) for port in ports if port.name not in given and "optional" not in port.containers]:
        raise InputError(f"missing input{'s' * (len(missing) > 1)} {', '.join(missing)}: {takes}")
    return [given.get(name) for name in names]


def is_torch_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def surrounding_autocast() -> str | None:
    """The name of the dtype of the CPU autocast that the caller is in."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_autocast_enabled("cpu"):
        return None
    return str(torch.get_autocast_dtype("cpu")).removeprefix("torch.")


def from_torch(tensor: Any) -> Array:
    torch, tensor = sys.modules["torch"], tensor.detach().cpu().resolve_conj().resolve_neg()
    array: Array = tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    return array


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    return (
        torch.from_numpy(array.view(INT16)).view(torch.bfloat16) if array.dtype == BFLOAT16 else torch.from_numpy(array)
    )


def as_array(value: Any, port: Port) -> Array:
    """An array keeps its dtype. Python's numbers, which have none, take the port's if that loses nothing but digits."""
    if is_torch_tensor(value):
        return from_torch(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"input '{port.name}' is not an array: {error}") from None
    if array.dtype == object:
        raise InputError(f"input '{port.name}' must be an array of numbers, not {type(value).__name__}")
    if port.dtype is None or not isinstance(value, (int, float, list, tuple)) or isinstance(value, np.generic):
        return array
    if array.dtype in NATIVE_DTYPES and port.dtype in FLOATS | INTEGERS | {BOOL}:
        with np.errstate(all="ignore"):
            converted = array.astype(port.dtype)
        return converted if port.dtype in FLOATS or np.array_equal(converted, array) else array
    return array


def row_major(array: Array) -> Array:
    """`array` as a native entry takes it, copied only if it must be."""
    dtype = canonical_dtype(array.dtype) if array.dtype.kind in "biufV" and array.dtype.names is None else array.dtype
    return np.asarray(array, dtype, order="C").view(dtype)


def check_against(port: Port, array: Array) -> None:
    if port.dtype is not None and array.dtype != port.dtype:
        raise InputError(
            f"input '{port.name}' has dtype {array.dtype}, but the model takes {port.dtype}. "
            f"Convert it with .astype('{port.dtype}')"
        )
    if port.shape is None or _fits(array.shape, port.shape):
        return
    shape, hint = array.shape, ""
    if len(shape) > 2 and _fits((shape[0], shape[-1], *shape[1:-1]), port.shape):
        hint = " Is it channels-last?"
    elif _fits((1, *shape), port.shape):
        hint = " Does it lack a batch axis?"
    declared = ", ".join("?" if size is None else str(size) for size in port.shape)
    raise InputError(f"input '{port.name}' has shape {shape}, but the model takes ({declared}).{hint}")


def _fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(size == wanted or not isinstance(wanted, int) for size, wanted in pairs)
