"""The quick way through a partition that the host runs again and again, as in a loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline.ir.graph import Value
from fuseline.lower.evaluator import Env
from fuseline.runtime.function import Version
from fuseline.runtime.host.forms import FIXED, NUMBER, OTHER, PLAIN_ARRAY, Arguments
from fuseline.runtime.host.results import Run


class Repeat:
    """A version that changes nothing, for calls whose inputs are those of an earlier one, but for arrays and numbers.

    It needs no form: the version's entry checks the arrays, and one that is passed twice is only read twice.
    """

    def __init__(
        self,
        version: Version,
        given: Arguments,
        passed: Sequence[int],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        env: Env,
    ) -> None:
        """`passed` has the places, among the given numbers, of those that the version takes as inputs."""
        tokens = list(zip(inputs, given.form, strict=True))
        numbers = [(value, token[1]) for value, token in tokens if token[0] == NUMBER]
        self._entry, self._results = version.entry, list(zip(outputs, version.note.results, strict=True))
        self._arrays = [value for value, token in tokens if token is PLAIN_ARRAY]
        self._numbers = [numbers[place] for place in passed]
        varying = {*self._arrays, *(value for value, _ in self._numbers)}
        self._constants = [(value, env[value]) for value in inputs if value not in varying]

    @staticmethod
    def suits(version: Version, given: Arguments) -> bool:
        is_flat = all(token is PLAIN_ARRAY or token[0] in (FIXED, NUMBER, OTHER) for token in given.form)
        return is_flat and not given.hides_strides and version.note.only_reads

    def run(self, env: Env) -> bool:
        """Adds the outputs to `env`, or gives False having done nothing."""
        for value, constant in self._constants:
            item = env[value]
            if item is not constant and not (type(item) is type(constant) in (int, float) and item == constant != 0):
                return False  # Zeros go the long way, since 0.0 equals -0.0.
        arrays = [*map(env.__getitem__, self._arrays)]
        for value, kind in self._numbers:
            if type(env[value]) is not kind:
                return False
            arrays.append(np.array(env[value]))
        if (result := self._entry(*arrays)) is None:
            return False
        run = Run(result if type(result) is tuple else (result,), arrays)
        for value, recipe in self._results:
            env[value] = recipe(run)
        return True
