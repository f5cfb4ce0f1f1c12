"""A sample call, made only so that a model is compiled."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.samples import make_inputs
from fuseline.errors import InputError, OperandError, RunError
from fuseline.formats import Port
from fuseline.runtime.model import Model, inputs_of, ports_of, session_of
from fuseline.runtime.session import BOUNDED_AXES

NO_SHAPES = "the model states no shapes for its inputs. Give them, as in --shape x=1x3x224x224, or give an .npz file"


def trial_inputs(model: Model, args: argparse.Namespace) -> dict[str, Any] | None:
    """None where neither the model nor the command line says what the inputs are like."""
    ports = ports_of(model)
    required = [port for port in ports if "optional" not in port.containers]
    if not args.shape and not args.inputs and any(port.shape is None for port in required):
        return None
    given = read_inputs(args.inputs, inputs_of(model))
    if args.shape or given:
        return make_inputs(ports, args.shape, given)
    return samples_within(ports, session_of(model).bounds)


def samples_within(ports: Sequence[Port], bounds: Mapping[str, int]) -> dict[str, Any]:
    """Made-up inputs for the ports that are required, with no size past its bound."""
    samples = make_inputs(ports, (), {})
    return make_inputs([_within(port, samples, bounds) for port in ports if port.name in samples], (), {})


def _within(port: Port, samples: Mapping[str, Any], bounds: Mapping[str, int]) -> Port:
    """The port with the sizes of its sample, cut down to the bounds."""
    sizes, declared = list(samples[port.name].shape), port.shape or ()
    for axis, (name, size) in enumerate(zip(BOUNDED_AXES, declared, strict=False)):
        if name in bounds and not isinstance(size, int):
            sizes[axis] = min(sizes[axis], bounds[name])
    return replace(port, shape=tuple(sizes))


def bind_call(model: Model, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    """By position where it can be, which is the quickest."""
    is_in_order = list(inputs) == [port.name for port in inputs_of(model)[: len(inputs)]]
    return partial(model, *inputs.values()) if is_in_order else partial(model, **inputs)


def try_call(model: Model, inputs: Mapping[str, Any], given: Sequence[str]) -> Any:
    with blaming_samples(given):
        return bind_call(model, inputs)()


@contextmanager
def blaming_samples(given: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except (InputError, OperandError, RunError) as error:
        if not given:
            error.args = (f"{error}\nThe inputs were made up. Set their sizes with --shape, or give NAME=FILE.npy.",)
        raise
