"""Generated code agrees with the reference interpreter on random graphs, at every level and at changing sizes.

Most run with guard pages, so that a kernel that reads or writes past an end crashes.
"""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import native
from support.random_graphs import SIZES, Program

from fuseline.errors import RunError
from fuseline.prims.interpreter import interpret

TARGETS = native.targets()
SEEDED = settings(deadline=None, derandomize=True, database=None, phases=[Phase.generate])  # A seed does not shrink.


def check_random_graph(seed, target):
    chance = random.Random(seed)
    names = [chance.choice([None, None, f"n{axis}"]) for axis in range(chance.randint(1, 4))]
    shape = [chance.choice(SIZES) for _ in names]

    def arrays(shape):
        while math.prod(shape) > 6000:
            shape[shape.index(max(shape))] = 3
        return [np.random.default_rng(seed + n).integers(-3, 4, shape).astype(np.float32) for n in range(2)]

    first = arrays(shape)
    graph = native.trace(lambda *inputs: Program(chance, inputs).grow(chance.randint(1, 10)), first, [names] * 2)
    version, _ = native.compile_graph(
        graph, replace(target, guard_pages=chance.choice(["", "before", "after", "after"]))
    )
    others = [
        arrays([chance.choice(SIZES) if name else size for name, size in zip(names, shape, strict=True)])
        for _ in range(3)
    ]
    assert version.key.signature.failed_guard(first) is None
    for call in first, *others:
        if version.key.signature.failed_guard(call) is not None:
            assert version.entry(*call) is None
            continue
        try:
            interpret(graph, call)
        except RunError:  # Only a check on a size that comes from data can fail, and checks are never removed.
            with pytest.raises(RunError):
                version(*call)
        else:
            native.assert_agrees(version, graph, call)


@pytest.mark.parametrize("level", TARGETS)
@settings(SEEDED, max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_random_graph(level, seed):
    check_random_graph(seed, TARGETS[level])


@pytest.mark.slow
@pytest.mark.parametrize("level", TARGETS)
@settings(SEEDED, max_examples=1500)
@given(seed=st.integers(0, 2**32))
def test_many_random_graphs(level, seed):
    check_random_graph(seed, TARGETS[level])
