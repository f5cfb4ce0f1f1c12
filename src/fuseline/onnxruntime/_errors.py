"""Fuseline's errors as the classes that onnxruntime's clients catch."""

from __future__ import annotations

from fuseline import errors
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state

TERMINATED = "Exiting due to terminate flag being set to true."

_CLASSES: dict[type[errors.FuselineError], type[errors.FuselineError]] = {
    errors.FormatError: state.InvalidProtobuf,
    errors.GraphError: state.InvalidGraph,
    errors.UnsupportedError: state.NotImplemented,
    errors.InputError: state.InvalidArgument,
}


class Refused(errors.FuselineError, RuntimeError):
    """Where onnxruntime raises a plain `RuntimeError`."""


class MissingInput(errors.FuselineError, ValueError):
    """Where onnxruntime raises a plain `ValueError`."""


class WrongType(errors.FuselineError, TypeError):
    """Where onnxruntime raises a plain `TypeError`."""


def translate(error: errors.FuselineError) -> errors.FuselineError:
    if type(error).__module__ == state.__name__:
        return error
    if isinstance(error, errors.CancelledError):
        return state.Fail(TERMINATED)
    if isinstance(error, (errors.RunError, errors.OperandError)) and "out of range" in str(error):
        return state.InvalidArgument(*error.args)
    return next((theirs for ours, theirs in _CLASSES.items() if isinstance(error, ours)), state.Fail)(*error.args)
