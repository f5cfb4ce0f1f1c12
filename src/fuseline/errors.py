"""The errors that Fuseline raises on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class FuselineError(Exception):
    """Base of every error that Fuseline raises on purpose."""


class FormatError(FuselineError):
    """A file or text is missing, damaged, or not a model."""


class GraphError(FuselineError):
    """A graph breaks a rule of the IR, or an edit would make it do so."""


class UnsupportedError(FuselineError):
    """A valid model uses something that Fuseline cannot compile."""


class InputError(FuselineError):
    """A call's arguments do not fit the model."""


class OperandError(FuselineError):
    """An operator was given operands whose shapes, dtypes or attributes it cannot accept."""

    condition: object = None  # What the operands' sizes failed to meet, as a dimension.


class RunError(FuselineError):
    """A check failed while the model ran: an index out of range, say."""


class CancelledError(FuselineError):
    """Another thread stopped the call."""


class OutOfMemoryError(RunError, MemoryError):
    """Memory could not be had, to load a model, to compile it or to run it."""


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error) from None


def out_of_memory(error: MemoryError) -> OutOfMemoryError:
    if isinstance(error, OutOfMemoryError):
        return error
    return OutOfMemoryError(f"there is not enough memory for the model: {str(error) or 'an allocation failed'}")
