"""Compiling a model that has been given no inputs, for made-up ones of the shapes that it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline import log
from fuseline.errors import InputError, OperandError, RunError
from fuseline.runtime.samples import Sizes, sample

if TYPE_CHECKING:
    from fuseline.formats import Port
    from fuseline.prims.define import Array
    from fuseline.runtime.runners.graph import GraphRunner
    from fuseline.runtime.session import Session
    from fuseline.runtime.signature import Signature

# Each is a call, and another that differs in every size. An odd length leans on no divisor. The second pair is for a
# model that refuses the first, as one for sound does.
_GUESSES = (
    (Sizes(length=37, past=5), Sizes(batch=2, length=50, side=256, past=18)),
    (Sizes(length=1024, past=1024), Sizes(batch=2, length=2048, side=448, past=2048)),
)
_SMALL = 64  # Elements of an input that may hold sizes.
_BAD_CALL = (InputError, OperandError, RunError)


def prepare_for_samples(
    prepare: Callable[[tuple[Any, ...], dict[str, Any]], None], ports: Sequence[Port], session: Session
) -> None:
    """Two calls, so that a partition whose sizes nothing declares sees them vary."""
    required = [port for port in ports if port.containers[:1] != ("optional",)]
    for port in required:
        if port.shape is None or port.containers:
            raise InputError(
                f"cannot make up input '{port.name}', since the model states no shape for it. "
                "Give `prepare` the inputs of a typical call"
            )
    failures: dict[tuple[tuple[int, ...], ...], Exception | None] = {}

    def succeeds(sizes: Sizes) -> bool:
        if (shapes := tuple(sizes.shapes(required, session.bounds))) not in failures:
            random, failures[shapes] = np.random.default_rng(0), None
            inputs = {port.name: sample(port, shape, random) for port, shape in zip(required, shapes, strict=True)}
            try:
                prepare(*((tuple(inputs.values()), {}) if len(required) == len(ports) else ((), inputs)))
            except _BAD_CALL as error:
                failures[shapes] = error
        return failures[shapes] is None

    for first, second in _GUESSES:
        if any([succeeds(first), succeeds(second) or succeeds(replace(second, batch=1))]):
            return
    failure = next(filter(None, failures.values()))
    failure.args = (f"{failure}\nThe inputs were made up. Give `prepare` those of a typical call.",)
    raise failure


def compile_if_general(runner: GraphRunner) -> None:
    """Compile the code that any usual call would have compiled, if there is such code. Nothing runs."""
    ports = runner.inputs
    if any(port.shape is None or port.dtype is None or port.containers for port in ports):
        return
    has_open_sides = any(len(s := port.shape or ()) >= 4 and not _is_fixed(s[1:]) for port in ports)
    if has_open_sides and any("Conv" in node.kind for node in runner.source().graph.nodes):
        log.write("guards", "not compiled ahead, because the forms of its convolutions depend on the image's size")
        return
    for first, second in _GUESSES:
        try:
            _compile_for(runner, first, second)
            return
        except _BAD_CALL as error:
            log.write("guards", f"not compiled ahead for made-up inputs, because {error}")
            if all(_is_fixed(port.shape or ()) for port in ports):
                return


def _compile_for(runner: GraphRunner, first: Sizes, second: Sizes) -> None:
    def blanks(sizes: Sizes, value: int = 1) -> list[Array]:
        shapes = sizes.shapes(runner.inputs, runner.session.bounds)
        arrays = [np.zeros(shape, port.dtype) for port, shape in zip(runner.inputs, shapes, strict=True)]
        return [np.full_like(x, value) if x.size <= _SMALL else x for x in arrays]

    calls = [blanks(first), blanks(replace(second, batch=1), 2)]
    if any("past" in str(size) for port in runner.inputs for size in port.shape or ()):
        calls += [blanks(replace(first, past=0)), blanks(replace(first, length=1))]
    batches = [blanks(replace(first, batch=batch)) for batch in (2, 7)]
    traced: list[Signature] = []

    def admits(signature: Signature, calls: Sequence[Sequence[Array]]) -> bool:
        fixes_values = any(guard.kind == "value" for guard in signature.guards)
        return not fixes_values and all(signature.failed_guard(arrays) is None for arrays in calls)

    def is_general(signature: Signature) -> bool:
        traced.append(signature)
        return admits(signature, calls + batches)

    if runner.compile(calls[0], is_general) or not traced:
        return
    if not admits(traced[0], calls):
        log.write("guards", "not compiled ahead, because the code would depend on the inputs' sizes or values")
        return
    try:  # A size of 1 may have been taken to broadcast.
        runner.compile(batches[0], is_general)
    except _BAD_CALL:  # The batch is declared dynamic, but can only be 1.
        runner.compile(calls[0])


def _is_fixed(shape: Sequence[int | str | None]) -> bool:
    return all(isinstance(size, int) for size in shape)
