"""A model's inputs, from the files and values on a command line."""

from __future__ import annotations

import ast
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.ir.types import BFLOAT16, FLOATS, DType
from fuseline.prims.define import Array

_WORDS = {"true": True, "false": False, "nan": np.nan, "inf": np.inf, "-inf": -np.inf}


def read_inputs(specs: Sequence[str], ports: Sequence[Port]) -> dict[str, Any]:
    """The inputs that `specs` give, by name. Whether they fit is for the model to say."""
    by_name, inputs, unnamed = {port.name: port for port in ports}, dict[str, Any](), list[Array]()
    for spec in specs:
        for name, value in _read_spec(spec, ports):
            if name is None:
                unnamed.append(value)
            elif name in inputs:
                raise InputError(f"input '{name}' is given twice")
            else:
                inputs[name] = value
    free = [name for name in by_name if name not in inputs]
    if len(unnamed) > len(free):
        raise InputError(f"too many inputs: the model takes {listed(ports)}")
    inputs.update(zip(free, unnamed, strict=False))
    return {name: _restore_dtype(value, by_name.get(name)) for name, value in inputs.items()}


def listed(ports: Sequence[Port]) -> str:
    return ", ".join(f"'{port.name}'" for port in ports) or "no inputs"


def _read_spec(spec: str, ports: Sequence[Port]) -> Iterator[tuple[str | None, Any]]:
    port = next((port for port in ports if spec.startswith(f"{port.name}=")), None)
    if port is None and ("=" not in spec or os.path.isfile(spec)):
        contents = _load(spec)
        yield from _match_archive(spec, contents, ports) if isinstance(contents, dict) else [(None, contents)]
        return
    port = port or Port(spec.partition("=")[0])
    text = spec[len(port.name) + 1 :]
    is_path = text.lower().endswith((".npy", ".npz"))
    if not is_path and ((value := _parse_value(text, port)) is not ...):
        yield port.name, value
        return
    if not is_path and not os.path.isfile(text):
        raise InputError(f"input '{port.name}': '{text}' is neither a file nor a value such as 3, 0.5 or [[1, 2]]")
    contents = _load(text)
    if isinstance(contents, dict):
        if port.name not in contents and len(contents) != 1:
            raise InputError(f"'{text}' has no array called '{port.name}'; it holds {', '.join(contents) or 'none'}")
        contents = contents.get(port.name, next(iter(contents.values())))
    yield port.name, contents


def _load(path: str) -> Array | dict[str, Array]:
    try:
        with open(os.path.expanduser(path), "rb") as file:  # Some shells leave the ~ of x=~/in.npy alone.
            if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise InputError(f"'{path}' is not a NumPy .npy or .npz file. Write one with numpy.save")
            contents = np.load(file)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        problem = "it holds Python objects, not numbers or text" if "allow_pickle" in str(error) else error
        raise InputError(f"cannot read '{path}': {problem}") from None


def _match_archive(path: str, arrays: dict[str, Array], ports: Sequence[Port]) -> list[tuple[str, Array]]:
    names = {f"arr_{place}": port.name for place, port in enumerate(ports)} | {port.name: port.name for port in ports}
    extra = [key for key in arrays if key not in names]
    if len(extra) == len(arrays) or any(re.fullmatch(r"arr_\d+", key) for key in extra):
        raise InputError(f"'{path}' holds {', '.join(arrays) or 'no arrays'}, but the model takes {listed(ports)}")
    if extra:
        print(f"fuseline: ignoring {', '.join(extra)} in '{path}': the model takes {listed(ports)}", file=sys.stderr)
    return [(names[key], array) for key, array in arrays.items() if key in names]


def _parse_value(text: str, port: Port) -> Any:
    """The literal as what `port` takes, or `...` if it is not one."""
    holds_text = port.dtype is not None and port.dtype.kind in "OSU"
    try:
        value = ast.literal_eval(text if holds_text else re.sub(r"\b(true|false)\b", lambda m: m[0].title(), text))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        value = text if holds_text else _WORDS.get(text.lower(), ...)
    if value is ... or value is None or port.dtype is None or port.containers not in ((), ("optional",)):
        return value
    if holds_text:
        array = np.array(value if isinstance(value, (str, list)) else text, object)
    else:
        array = _as_numbers(value, port.dtype, f"input '{port.name}' holds {port.dtype}, which {text} does not fit")
    return array.reshape((1,) * len(port.shape)) if array.ndim == 0 and port.shape else array


def _as_numbers(value: Any, dtype: DType, problem: str) -> Array:
    try:
        array = np.array(value, dtype)
    except (ValueError, TypeError, OverflowError):
        raise InputError(problem) from None
    if dtype not in FLOATS and not np.array_equal(array, value):
        raise InputError(problem)
    return array


def _restore_dtype(value: Any, port: Port | None) -> Any:
    """A NumPy file cannot hold bfloat16, so float32 stands in for it."""
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(BFLOAT16) if is_float and port and port.dtype == BFLOAT16 else value
