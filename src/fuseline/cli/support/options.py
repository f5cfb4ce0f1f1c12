"""The arguments that several commands take."""

from __future__ import annotations

import argparse
import re
import runpy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fuseline.cli.support.inputs import listed
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.ir.dims import LARGEST_SIZE
from fuseline.ir.types import NATIVE_DTYPES, DType
from fuseline.runtime.session import BOUNDED_AXES, PRECISIONS

_DTYPES = {dtype.name: dtype for dtype in NATIVE_DTYPES}
_BATCH, _OTHER_SIZE = 2, 128  # Not 1, which broadcasts, and so would hide whether two sizes must be equal.
_CALL_SHAPE = "an input's shape, with a dtype if need be (ids=1x128:int64), or the value of a named size (batch=8)"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, in any format that Fuseline reads")


def add_call(parser: argparse.ArgumentParser) -> None:
    """The model, its inputs, and how to load it."""
    add_model(parser)
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        default=[],
        help="NAME=FILE.npy, NAME=VALUE, a FILE.npz of several inputs, or a FILE.npy for the next input",
    )
    parser.add_argument("--threads", metavar="N", type=_count, help="threads to run on (default: every usable core)")
    parser.add_argument("--strict", action="store_true", help="refuse a model that needs any fallback")
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="run large products and convolutions in bytes: faster, less accurate"
    )
    parser.add_argument(
        "--operators",
        metavar="FILE.py",
        type=_operators_in,
        help="run this file, whose dictionary `operators` has the model's custom operators",
    )


def _operators_in(path: str) -> Any:
    try:
        return runpy.run_path(path)["operators"]
    except Exception as error:  # The file is the user's own code, and may raise anything.
        raise argparse.ArgumentTypeError(f"'{path}' gave no `operators`: {type(error).__name__}: {error}") from None


def add_shape(parser: argparse.ArgumentParser, metavar: str = "NAME=1x3x224x224", help: str = _CALL_SHAPE) -> None:
    parser.add_argument("--shape", metavar=metavar, action="append", default=[], help=help)


def add_bounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-batch", metavar="N", type=_count, help="the largest batch that the model will be given")
    parser.add_argument("--max-seq", metavar="N", type=_count, help="the longest sequence that it will be given")


def bounds_of(args: argparse.Namespace) -> dict[str, int]:
    return {name: size for name, size in (("batch", args.max_batch), ("seq", args.max_seq)) if size}


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < LARGEST_SIZE:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0 and below {LARGEST_SIZE}")
    return int(text)


def parse_shape(spec: str, ports: Sequence[Port], takes_names: bool) -> tuple[str, tuple[int | str, ...], DType | None]:
    """The name, sizes and dtype in `ids=batchx128:int64`. The name of a model's only input may be left out."""
    name, _, text = spec.rpartition("=")
    name = name or (ports[0].name if len(ports) == 1 else "")
    text, _, dtype = text.partition(":")
    if dtype and dtype not in _DTYPES:
        raise InputError(f"--shape {spec}: '{dtype}' is not one of {', '.join(sorted(_DTYPES))}")
    words = re.split("," if "," in text else "x(?!_)", text) if text else []
    if not name or not all(word.isdecimal() or (takes_names and word.isidentifier()) for word in words):
        form = "an input and its sizes or names" if takes_names else "a name and sizes"
        raise InputError(f"--shape takes {form}, such as x={'batch' if takes_names else 1}x3x224x224, not '{spec}'")
    return name, tuple(int(word) if word.isdecimal() else word for word in words), _DTYPES.get(dtype)


def named_shapes(
    specs: Sequence[str], ports: Sequence[Port], given: Collection[str], bounds: Mapping[str, int]
) -> tuple[list[str], dict[str, dict[int, str]]]:
    """`specs` with a sample for each name, as in `x=batchx3`, and the axes that each input thus has dynamic.

    An input that is `given` needs no sample.
    """
    plain, dynamic, samples = [], {}, dict[int | str, int]()
    for spec in specs:
        name, sizes, dtype = parse_shape(spec, ports, takes_names=True)
        dynamic[name] = {axis: size for axis, size in enumerate(sizes) if isinstance(size, str)}
        for axis, size in dynamic[name].items():
            sample = _OTHER_SIZE if axis and "batch" not in size else _BATCH
            bound = size if size in BOUNDED_AXES else dict(enumerate(BOUNDED_AXES)).get(axis, size)
            samples.setdefault(size, min(sample, bounds.get(bound, sample)))
        if name not in given:
            shape = "x".join(str(samples.get(size, size)) for size in sizes)
            plain.append(f"{name}={shape}" if dtype is None else f"{name}={shape}:{dtype}")
    return plain, dynamic


def size_names(ports: Iterable[Port]) -> list[str]:
    return list(dict.fromkeys(size for port in ports for size in port.shape or () if isinstance(size, str)))


def unknown_shape(spec: str, ports: Sequence[Port]) -> InputError:
    """The error for a `--shape` that is neither an input's shape nor a named size's value."""
    named = f", with the named sizes {', '.join(size_names(ports))}" if size_names(ports) else ""
    return InputError(f"--shape {spec} fits nothing: the model takes {listed(ports)}{named}")
