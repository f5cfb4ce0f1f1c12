"""Views and writes mean what they mean in PyTorch."""

import random

import numpy as np
import pytest
import torch
from support.aten import assert_matches, call, check, to_array

from fuseline import trace as t
from fuseline.errors import InputError, OperandError, UnsupportedError
from fuseline.prims.interpreter import interpret
from fuseline.trace import mutation, views


def eager(name, *args, **kwargs):
    return getattr(torch.ops.aten, name)(*args, **kwargs)


def lower(function, *arrays, symbols=None):
    examples = [t.Example(f"x{n}", array, symbols or (None,) * array.ndim) for n, array in enumerate(arrays)]
    return t.trace_function(lambda inputs: function(*map(views.wrap, inputs)), examples)


def random_step(rng, x):
    axis, other = rng.randrange(max(x.dim(), 1)), rng.randrange(max(x.dim(), 1))
    steps = [("unsqueeze", axis), ("reshape", [-1]), ("contiguous",), ("clone",), ("mul", 2), ("add_", 1), ("neg_",)]
    steps += [("mul_", 3), ("squeeze",), ("transpose_", axis, other), ("flip", [axis]), ("to", 7), ("detach",)]
    if x.dim():
        size = x.shape[axis]
        steps += [("select", axis, rng.randrange(-size, size)), ("slice", axis, rng.randrange(size), None, 2)]
        steps += [("transpose", axis, other), ("flatten", min(axis, other), max(axis, other)), ("unfold", axis, 1, 2)]
    if axis != other:
        steps += [("diagonal", 0, axis, other)]
    if x.numel() % 2 == 0:
        steps += [("reshape", [2, -1])]
    return rng.choice(steps)


@pytest.mark.parametrize("seed", range(60))
def test_random_views_and_writes(seed):
    rng, start = random.Random(seed), torch.arange(24.0).reshape(2, 3, 4)
    expected, program = [start.clone()], []
    for _ in range(14):
        source = rng.randrange(len(expected))
        name, *args = random_step(rng, expected[source])
        expected.append(eager(name, expected[source], *(torch.float64 if name == "to" else arg for arg in args)))
        program.append((name, source, args))

    def function(x):
        tensors = [x]
        for name, source, args in program:
            tensors.append(call(name, tensors[source], *args))
        for ours, theirs in zip(tensors, expected, strict=True):
            assert views.strides.agree(ours.shape, ours.strides, theirs.stride())
        return tensors

    for actual, wanted in zip(interpret(lower(function, to_array(start)), [to_array(start)]), expected, strict=True):
        assert_matches(actual, wanted)


def test_a_write_guards_the_size_that_made_reshape_copy():
    def function(x, write):
        flat = call("reshape", call("t", x), [-1])
        return [call("zero_", flat) if write else flat, x]

    wide, single = np.ones((2, 3), np.float32), np.ones((1, 3), np.float32)
    interpret(lower(lambda x: function(x, False), wide, symbols=("n", None)), [single])
    with pytest.raises(InputError, match="fail a guard"):
        interpret(lower(lambda x: function(x, True), wide, symbols=("n", None)), [single])


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_carries_what_it_writes(flag):
    def function(x, condition):
        row = call("select", x, 0, 1)
        (y,) = mutation.cond(condition, lambda: [call("add_", row, 5)], lambda: [call("neg", row)])
        return [x, y]

    arrays = [np.ones((2, 2), np.float32), np.array(flag)]
    x, y = interpret(lower(function, *arrays), arrays)
    assert x.tolist() == [[1, 1], [6, 6] if flag else [1, 1]]
    assert y.tolist() == ([6, 6] if flag else [-1, -1])


def test_a_loop_carries_what_it_writes():
    def function(x, total):
        def body(iteration, carried):
            row = call("select", x, 0, t.to_dims(iteration)[0])
            call("copy_", row, call("add_", total, row))
            return None, [], []

        mutation.loop(3, None, [], body)
        return [x, total]

    arrays = [np.arange(6, dtype=np.float32).reshape(3, 2), np.zeros(2, np.float32)]
    x, total = interpret(lower(function, *arrays), arrays)
    np.testing.assert_array_equal(x, arrays[0].cumsum(0))
    np.testing.assert_array_equal(total, arrays[0].sum(0))


def test_writes_reach_a_complex_tensor_through_its_parts():
    z = torch.randn(2, 3, dtype=torch.complex64)

    def function(pairs):
        x = call("view_as_complex", pairs)
        call("mul_", call("imag", call("t", x)), 2)
        call("mul_", call("conj", call("select", x, 0, 1)), 1j)
        return [pairs]

    (actual,) = interpret(lower(function, to_array(z)), [to_array(z)])
    z.t().imag.mul_(2)
    z[1].conj().mul_(1j)
    assert_matches(actual, z)


@pytest.mark.parametrize("positional", [False, True])
def test_out_arguments_are_written(positional):
    def function(x, out, values, indices):
        torch.add(x, x, alpha=2, out=out)
        torch.max(x, 1, out=(values, indices))

    outs = torch.zeros(2, 3, dtype=torch.float64), torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    check(function, torch.randn(2, 3), *outs, positional=positional)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: call("add_", call("to", x, 4), 0.5), OperandError, "cannot be stored in a tensor of int64"),
        (lambda x: call("add_", call("select", x, 0, 0), x), OperandError, "expected shape"),
        (lambda x: call("select", x, 0, 2), OperandError, "index 2 is out of range"),
        (lambda x: call("relu", x, "no"), UnsupportedError, r"aten::relu .* \(float32\[2, 3\], 'no'\)"),
        (lambda x: call("erf", call("to", x, 9)), UnsupportedError, "complex64"),
    ],
)
def test_bad_calls_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        lower(function, np.ones((2, 3), np.float32))
