"""Matrix products and what is made of them."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floating, Ints, Promoted, Scalar, Tensors
from fuseline.ops.aten.arithmetic import add, mul, scaled
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.elimination import inverse
from fuseline.ops.aten.reductions import axes_of, norm_over
from fuseline.ops.composites import einsum as summation
from fuseline.trace import Tensor

_MANY_POINTS = 16
_MOST_WITHOUT_PRODUCT = 25  # PyTorch's limit.


def _require_ranks(*expected: tuple[Tensor, int]) -> None:
    for x, rank in expected:
        if x.rank != rank:
            raise OperandError(f"expected a tensor of rank {rank}, but got shape {x.shape}")


@aten("matmul", "linalg_matmul")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return x @ other


@aten("mm")
def mm(x: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks((x, 2), (mat2, 2))
    return x @ mat2


@aten("bmm")
def bmm(x: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks((x, 3), (mat2, 3))
    return x @ t.assume_shape(mat2, [x.shape[0], *mat2.shape[1:]])


@aten("mv")
def mv(x: Tensor, vec: Tensor) -> Tensor:
    _require_ranks((x, 2), (vec, 1))
    return x @ vec


@aten("dot", "vdot")
def dot(x: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks((x, 1), (tensor, 1))
    return x @ tensor


@aten("outer", "ger")
def outer(x: Promoted, vec2: Promoted) -> Tensor:
    _require_ranks((x, 1), (vec2, 1))
    return mul(x[:, None], vec2)


@aten("inner", layout=layouts.inner)
def inner(x: Tensor, other: Tensor) -> Tensor:
    return tensordot(x, other, [-1], [-1]) if x.rank and other.rank else x * other


@aten("linalg_vecdot")
def vecdot(x: Promoted, y: Promoted, dim: int = -1) -> Tensor:
    return t.reduce(x * y, "add", [dim])


@aten("linear", stand_ins={"bias": None})
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = t.transpose(weight, range(weight.rank)[::-1])
    return x @ weight if bias is None else _product_plus(bias, t.matmul, x, weight)


@aten("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = summation.einsum("...i,oij,...j->...o", list(map(t.widen, (input1, weight, input2))))
    return t.cast(y if bias is None else y + t.widen(bias), input1.dtype)


def _product_plus(
    x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    """`beta * x + alpha * multiply(a, b)`, rounded once. With a `beta` of 0 even NaN in `x` is ignored."""
    if a.dtype != b.dtype or (beta != 0 and x.dtype != a.dtype):
        raise OperandError(f"cannot add {x.dtype} to a product of {a.dtype} and {b.dtype}")
    y = scaled(multiply(t.widen(a), t.widen(b)), alpha)
    return t.cast(y if beta == 0 else t.assume_shape(add(y, t.widen(x), beta), y.shape), a.dtype)


@aten("addmm", "addmm_")
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _product_plus(x, mm, mat1, mat2, beta, alpha)


@aten("addmv", "addmv_")
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _product_plus(x, mv, mat, vec, beta, alpha)


@pointwise("addr", "addr_")
def addr(x: Promoted, vec1: Promoted, vec2: Promoted, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _product_plus(x, outer, vec1, vec2, beta, alpha)


@aten("baddbmm", "baddbmm_")
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _product_plus(x, bmm, batch1, batch2, beta, alpha)


@aten("addbmm", "addbmm_")
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _product_plus(x, lambda a, b: summation.einsum("bik,bkj->ij", [a, b]), batch1, batch2, beta, alpha)


@aten("tensordot")
def tensordot(x: Tensor, other: Tensor, dims_self: Ints, dims_other: Ints) -> Tensor:
    if len(dims_self) != len(dims_other):
        raise OperandError(f"cannot pair axes {dims_self} with {dims_other}")
    left, right = list(string.ascii_lowercase[: x.rank]), list(string.ascii_uppercase[: other.rank])
    for first, second in zip(dims_self, dims_other, strict=True):
        right[other.axis(second)] = left[x.axis(first)]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return summation.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", [x, other])


@aten("linalg_multi_dot", "chain_matmul")
def multi_dot(tensors: Tensors) -> Tensor:
    return functools.reduce(t.matmul, tensors)


@aten("linalg_matrix_power", "matrix_power", layout=layouts.matrix_power)
def matrix_power(x: Tensor, n: int) -> Tensor:
    if n < 0:
        return matrix_power(inverse(x), -n)
    if n == 0:
        return t.broadcast_to(t.cast(t.equal(t.positions(x.shape, -1), t.positions(x.shape, -2)), x.dtype), x.shape)
    return x if n == 1 else matrix_power(x, n - 1) @ x if n % 2 else matrix_power(x @ x, n // 2)


@aten("kron", layout=layouts.kronecker)
def kron(x: Promoted, other: Promoted) -> Tensor:
    rank = max(x.rank, other.rank)
    outer_sizes, inner_sizes = ([*[1] * (rank - y.rank), *y.shape] for y in (x, other))
    blocks = t.reshape(x, [n for size in outer_sizes for n in (size, 1)])
    within = t.reshape(other, [n for size in inner_sizes for n in (1, size)])
    return t.reshape(mul(blocks, within), [a * b for a, b in zip(outer_sizes, inner_sizes, strict=True)])


@aten("linalg_cross")
def linalg_cross(x: Promoted, other: Promoted, dim: int = -1) -> Tensor:
    for y in (x, other):
        t.require(dims.equal(y.shape[y.axis(dim)], 3), "a cross product needs an axis of size 3, not shape {}", y.shape)
    following, preceding = [t.constant([1, 2, 0])], [t.constant([2, 0, 1])]
    forward = t.gather(x, following, dim) * t.gather(other, preceding, dim)
    return forward - t.gather(x, preceding, dim) * t.gather(other, following, dim)


@aten("cross")
def cross(x: Promoted, other: Promoted, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = next((axis for axis, size in enumerate(x.shape) if t.decide(dims.equal(size, 3))), -1)
    return linalg_cross(x, other, dim)


def _distances(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    """With the rows of `x2` across the lanes, each lane keeps a sum of its own."""
    if dims.nominal(x2.shape[-2]) < _MANY_POINTS or dims.nominal(x1.shape[-2]) < _MANY_POINTS // 2:
        return norm_over(x1[..., :, None, :] - x2[..., None, :, :], p, [-1])
    return norm_over(x1[..., None] - t.swap_axes(x2, -1, -2)[..., None, :, :], p, [-2])


@aten("_euclidean_dist")
def euclidean_dist(x1: Floating, x2: Floating) -> Tensor:
    """By a matrix product, which loses half the digits of a distance that is small beside the points' norms."""
    first, second = (t.reduce(x * x, "add", [-1]) for x in (x1, x2))
    products = x1 @ t.swap_axes(x2, -1, -2)
    return t.sqrt(t.maximum(products * -2 + first[..., :, None] + second[..., None, :], 0))


@aten("cdist", "_cdist_forward")
def cdist(x1: Floating, x2: Floating, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """As in PyTorch, mode 1 asks for a product, mode 2 forbids one, and otherwise the number of points decides."""
    if min(x1.rank, x2.rank) < 2 or p < 0:
        raise OperandError(
            f"expected matrices and a p of at least 0, but got shapes {x1.shape} and {x2.shape}, and {p}"
        )
    x2 = t.assume_shape(x2, [*x2.shape[:-1], x1.shape[-1]])
    if p != 2 or compute_mode == 2:
        return _distances(x1, x2, p)
    are_many = dims.less(_MOST_WITHOUT_PRODUCT, dims.maximum(x1.shape[-2], x2.shape[-2]))
    is_undecided = t.current().for_export and not isinstance(are_many, int)
    is_by_product = compute_mode == 1 or (not is_undecided and t.holds(are_many))
    return euclidean_dist(x1, x2) if is_by_product else _distances(x1, x2, p)


@aten("pdist", "_pdist_forward")
def pdist(x: Floating, p: float = 2) -> Tensor:
    """With the points in a ring, each is compared with the half that follows it, which lie side by side."""
    _require_ranks((x, 2))
    count = t.specialize(x.shape[0])
    first, second = np.triu_indices(count, 1)
    if count < 4 * _MANY_POINTS:
        return norm_over(t.gather(x, [t.constant(first)]) - t.gather(x, [t.constant(second)]), p, [-1])
    step = 64 if count >= 512 else 32  # Several whole vectors, whose sums then overlap in time.
    half, gap, columns = math.ceil(count // 2 / step) * step, second - first, t.swap_axes(x, 0, 1)
    following = t.windows(t.concat([columns[:, 1:], columns[:, :half]], 1), [1], [half], [1], [1])
    distances = t.reshape(norm_over(columns[..., None] - following, p, [0]), [count * half])
    places = np.where(gap <= half, first * half + gap, second * half + count - gap) - 1
    return t.gather(distances, [t.constant(places)])


@aten("pairwise_distance")
def pairwise_distance(x1: Floating, x2: Floating, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return norm_over(x1 - x2 + eps, p, [-1], keepdim)


@aten("cosine_similarity")
def cosine_similarity(x1: Floating, x2: Floating, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = t.broadcast_shapes(x1.shape, x2.shape)
    a, b = (t.broadcast_to(x, shape) for x in (x1, x2))
    axes = axes_of(a, [dim])
    a, b = (x / t.maximum(norm_over(x, 2, axes, keepdim=True), eps) for x in (a, b))
    return t.reduce(a * b, "add", axes)
