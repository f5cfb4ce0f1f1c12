"""Random programs over the primitives.

Inputs are small whole numbers, so that a result is `exact` until a transcendental function touches it. Only exact
values reach comparisons and casts, where a rounding difference would otherwise look like a wrong answer.
"""

import functools
import random

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64
from fuseline.ops.composites.activations import gelu
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.normalization import layer_norm, log_softmax, softmax
from fuseline.ops.composites.segments import segment_sum

SIZES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33, 67)
MOST_ELEMENTS = 30_000
STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Program:
    def __init__(self, random, inputs):
        self.random, self.pool, self.inexact = random, list(inputs), set()

    def numbers(self, shape, low=-3, high=4):
        return np.random.default_rng(self.random.getrandbits(32)).integers(low, high, shape)

    def like(self, x, shape):
        """An operand of `shape`: a tensor made earlier, a constant, or a ramp."""
        shape = tuple(shape)
        twins = [y for y in self.pool if y.shape == shape and y.dtype == x.dtype and y not in self.inexact]
        if twins and self.random.random() < 0.7:
            return self.random.choice(twins)
        if all(isinstance(size, int) for size in shape) and self.random.random() < 0.7:
            return t.constant(self.numbers(shape), x.dtype)
        return t.cast(t.reshape(t.fmod(t.iota(dims.product(shape)) * 3, 7) - 3, shape), x.dtype)

    def axis(self, x):
        if not x.rank:
            raise OperandError("a scalar has no axis")
        return self.random.randrange(x.rank)

    def grow(self, count):
        for _ in range(count):
            x = self.pool[-1] if self.random.random() < 0.75 else self.random.choice(self.pool)
            action = self.random.choice(STEPS)
            if x in self.inexact and action in DISCONTINUOUS:
                continue
            try:
                result = action(self, x)
            except OperandError:
                continue
            if dims.traced_value(result.size) <= MOST_ELEMENTS and result.rank <= 5:
                self.pool.append(result)
                if x in self.inexact or action in ROUNDING:
                    self.inexact.add(result)
        return [self.pool[-1], self.random.choice(self.pool)]


def tame(x):
    return t.clamp(x, -9, 9)


def as_float(x):
    return x if x.dtype in (FLOAT32, FLOAT64) else t.cast(x, FLOAT32)


@step
def arithmetic(p, x):
    shape = [size if p.random.random() < 0.7 else 1 for size in x.shape][p.random.randint(0, 1) :]
    y = p.like(x, shape)
    return p.random.choice(
        [lambda: tame(x + y), lambda: tame(y - x), lambda: tame(x * y + y), lambda: t.maximum(x, y)]
    )()


@step
def choose(p, x):
    y = p.like(x, x.shape)
    return t.where(x < y, y, -x)


@step
def cast(p, x):
    dtype = p.random.choice([FLOAT32, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT8, INT32, INT64])
    return t.cast(t.cast(x, BOOL) if p.random.random() < 0.2 else x, dtype)


@step
def transcendental(p, x):
    return p.random.choice([t.tanh, t.sigmoid, t.erf, t.cos, lambda y: gelu(y, approximate=False)])(as_float(x))


@step
def normalize(p, x):
    x, axis = as_float(x), p.axis(x)
    if p.random.random() < 0.4:
        return layer_norm(x, p.like(x, x.shape[axis:]), axis=axis, epsilon=0.5)
    return p.random.choice([softmax, log_softmax])(x, axis=axis)


@step
def transpose(p, x):
    return t.transpose(x, p.random.sample(range(x.rank), x.rank))


@step
def reshape(p, x):
    axis, shape = p.axis(x), list(x.shape)
    factors = [n for n in (2, 3, 4, 8) if shape[axis] % n == 0]
    if factors and p.random.random() < 0.5:
        factor = p.random.choice(factors)
        shape[axis : axis + 1] = p.random.sample([factor, shape[axis] // factor], 2)
    else:
        shape[axis : axis + 2] = [dims.product(shape[axis : axis + 2])]
    return t.reshape(x, shape)


@step
def broadcast(p, x):
    x = t.unsqueeze(x, axis := p.random.randint(0, x.rank))
    return t.broadcast_to(x, [*x.shape[:axis], p.random.choice(SIZES), *x.shape[axis + 1 :]])


def random_slice(p):
    ends = [None, None, 0, 1, 2, -1, -3, 9]
    return slice(p.random.choice(ends), p.random.choice(ends[:2] + ends[4:]), p.random.choice([1, 1, 2, 3, -1]))


@step
def cut(p, x):
    return x[(*[slice(None)] * p.axis(x), random_slice(p))]


@step
def update(p, x):
    axis, piece = p.axis(x), random_slice(p)
    start, stride, count = t.slice_region(x.shape[axis], piece.start, piece.stop, piece.step)
    patch = -t.strided_slice(p.random.choice([x, p.like(x, x.shape)]), {axis: (start, stride, count)})
    starts, steps = [0] * x.rank, [1] * x.rank
    starts[axis], steps[axis] = start, stride
    return t.update_slice(x, patch, starts, steps)


@step
def pad(p, x):
    before, after = ([p.random.choice([0, 0, 1, 2, 9]) for _ in x.shape] for _ in range(2))
    return t.pad(x, before, after, p.random.choice([0, 2]))


@step
def concat(p, x):
    axis = p.axis(x)
    other = p.like(x, [*x.shape[:axis], p.random.choice([x.shape[axis], 1, 5]), *x.shape[axis + 1 :]])
    return t.concat(p.random.sample([x, other, -x], p.random.randint(2, 3)), axis)


@step
def reduce(p, x):
    axes = p.random.sample(range(x.rank), p.axis(x) + 1)
    combine = p.random.choice(["add", "max", "min"])
    total = t.reduce(as_float(x), combine, axes, keepdims=p.random.random() < 0.5)
    if combine == "add" and x in p.inexact:  # Thousands of terms cancel, while their rounding errors add up.
        total = total / dims.maximum(dims.product(x.shape[axis] for axis in axes), 1)
    return t.cast(tame(total), x.dtype)


@step
def pool(p, x):
    axes = list({p.axis(x), p.axis(x)})
    sizes, strides, dilations = ([p.random.choice(among) for _ in axes] for among in ([2, 3, 7, 11], [1, 2], [1, 2]))
    return t.reduce(t.windows(x, axes, sizes, strides, dilations), "max", range(-len(axes), 0))


@step
def scan(p, x):
    return t.cast(tame(t.scan(as_float(x), p.random.choice(["add", "max"]), p.axis(x))), x.dtype)


@step
def sort(p, x):
    axis = p.axis(x)
    count = p.random.choice([None, dims.minimum(x.shape[axis], p.random.choice(SIZES))])
    order = t.argsort(x, axis, p.random.random() < 0.5, count)
    return t.gather(p.like(x, x.shape), t.indices_along(order, axis))


def random_index(p, x, axis):
    t.require(dims.less(0, x.shape[axis]), "nothing to pick from")
    shape = p.random.choice([(), (1,), (5,), (19,), (3, 2)])
    return t.fmod(t.constant(p.numbers(shape, -70, 70)), x.shape[axis])


@step
def gather(p, x):
    axis = p.axis(x)
    return t.gather(x, [random_index(p, x, axis)], axis)


@step
def scatter(p, x):
    axis = p.axis(x)
    index = random_index(p, x, axis)
    updates = p.like(x, x.shape[:axis] + index.shape + x.shape[axis + 1 :])
    return tame(t.scatter(x, [index], updates, axis, p.random.choice(["replace", "add", "max"])))


@step
def sum_segments(p, x):
    count = x.shape[p.axis(x) * 0]
    starts = np.sort([0, *p.numbers(p.random.choice(SIZES), 0, 40)])
    return t.cast(tame(segment_sum(as_float(x), t.minimum(t.constant(starts), count))), x.dtype)


@step
def compress(p, x):
    return t.gather(t.reshape(x, [x.size]), [t.true_positions(x > 0)])


@step
def matmul(p, x):
    batch = [size if p.random.random() < 0.7 else 1 for size in x.shape[:-2]] * p.random.randint(0, 1)
    depth, columns, wide = (
        x.shape[p.axis(x) * 0 - 1],
        p.random.choice(SIZES),
        x if x.dtype.itemsize >= 4 else as_float(x),
    )
    right = p.like(wide, [*batch, depth, columns])
    if p.random.random() < 0.3:
        right = t.swap_axes(p.like(wide, [*batch, columns, depth]), -1, -2)
    return tame(wide @ right + p.like(wide, [columns]))


@step
def convolve(p, x):
    if x.rank < 3 or not isinstance(x.shape[1], int) or not x.shape[1]:
        raise OperandError("not an image")
    x, channels, spatial = x if x.dtype.itemsize >= 4 else as_float(x), x.shape[1], range(x.rank - 2)
    groups = p.random.choice([n for n in (1, 1, 2, 3, channels, channels) if channels % n == 0])
    outputs = groups * p.random.choice([1, 1, 2, 3, 4, 9] if groups > 1 else SIZES[1:])
    weight = p.like(x, [outputs, channels // groups, *(p.random.choice([1, 2, 3, 3]) for _ in spatial)])
    strides, dilations = ([p.random.choice([1, 1, 2]) for _ in spatial] for _ in range(2))
    before, after = ([p.random.randint(0, 2) for _ in spatial] for _ in range(2))
    return tame(t.conv(x, weight, strides, dilations, before, after, groups))


@step
def attend(p, x):
    if x.rank < 2:
        raise OperandError("not a matrix")
    x, keys = as_float(x), p.random.choice([x.shape[-2], *SIZES])
    key, value = (p.like(x, [*x.shape[:-2], keys, size]) for size in (x.shape[-1], p.random.choice(SIZES)))
    bias = p.like(x, p.random.choice([[keys], [x.shape[-2], keys]])) if p.random.random() < 0.5 else None
    return attention(x, key, value, bias, scale=0.05, zero_masked_rows=p.random.random() < 0.5)


@step
def branch(p, x):
    axis = p.axis(x)
    other = p.random.choice([lambda: [-x], lambda: [t.concat([x, x], axis)], lambda: [x]])
    return t.cond(t.reduce(as_float(x), "add") > 0, lambda: [x[(*[slice(None)] * axis, slice(1, None))]], other)[0]


@step
def repeat(p, x):
    axis, grows, y = p.axis(x), p.random.random() < 0.3, p.like(x, x.shape)

    def body(iteration, carried):
        a, b = carried
        following = t.concat([a, y], axis) if grows else tame(b + t.cast(iteration, x.dtype))
        return None, [following, b if grows else a], [-b]

    carried, rows = t.loop(p.random.randint(0, 3), None, [x, y], body)
    return p.random.choice([*carried, *rows])


@step
def nest(p, x):
    """A program of its own in each branch, or in a loop's body, that goes on from the values outside."""

    def inside(seed):
        inner = Program(random.Random(seed), [*(y for y in p.pool if y not in p.inexact), x])
        y, _ = inner.grow(inner.random.randint(1, 3))
        return [t.cast(t.reshape(y, [y.size]), FLOAT32)]

    first, second = (functools.partial(inside, p.random.getrandbits(32)) for _ in range(2))
    if p.random.random() < 0.5:
        return t.cond(t.reduce(as_float(p.pool[0]), "add") > 0, first, second)[0]
    return t.loop(2, None, [], lambda iteration, carried: (None, [], first()))[1][0]


ROUNDING = {transcendental, normalize, attend, nest}
DISCONTINUOUS = {choose, cast, sort, compress, branch, nest}
