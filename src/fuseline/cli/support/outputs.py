"""A call's results as named arrays: described, compared and saved."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fuseline import files
from fuseline.errors import FuselineError
from fuseline.formats import Port
from fuseline.prims.define import Array


def name_outputs(result: Any, ports: Sequence[Port]) -> dict[str, Array]:
    """Every array in `result`, in order. One inside a container has its place after its name: "boxes.0"."""
    parts = [result] if len(ports) == 1 else result or ()
    named: dict[str, Array] = {}
    for port, part in zip(ports, parts, strict=True):
        for name, array in leaves(part, port.name):
            while name in named:
                name += "_"
            named[name] = array
    return named


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}")
    elif value is not None:
        yield name, np.asarray(value)


def describe(name: str, value: Any) -> str:
    return f"{name}: {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"{name}: {value!r}"


def portable(array: Array) -> Array:
    """`array` in a dtype that NumPy's files can hold without pickling."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # 2 marks another library's, as bfloat16.


def save(path: Path, outputs: Mapping[str, Array]) -> None:
    single = path.suffix == ".npy"
    if single and len(outputs) != 1:
        raise FuselineError(f"a .npy file holds one array, but the model gave {len(outputs)}. Write to a .npz file")
    with output_file(path) as file:
        if single:
            np.save(file, portable(*outputs.values()))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take an output called "file" for its own.
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, portable(array))


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """A file is replaced whole. A pipe or a device, such as /dev/stdout, is written to."""
    with (
        files.reporting_failure(path),
        path.open("wb") if path.is_fifo() or path.is_char_device() else files.writing(path) as file,
    ):
        yield file


def difference(actual: Array, expected: Array) -> float:
    """The largest difference, as a fraction of the largest finite value expected. All but floats must be equal."""
    actual, expected = portable(actual), portable(expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(np.where(np.isfinite(actual), 0, actual), np.where(finite, 0, expected), equal_nan=True):
        return math.inf
    wanted = expected[finite].astype(np.float64)
    return float(abs(actual[finite] - wanted).max(initial=0) / (abs(wanted).max(initial=0) or 1))


def rms_error(actual: Array, expected: Array) -> float:
    """As `difference`, for the root mean square of the differences and of what is expected."""
    if (largest := difference(actual, expected)) in (0, math.inf):
        return largest
    finite = np.isfinite(portable(expected))
    got, wanted = (portable(x)[finite].astype(np.float64) for x in (actual, expected))
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1))
