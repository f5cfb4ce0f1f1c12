"""Calls of a realistic size for the entries of OpInfo, PyTorch's database of operators, whose own samples are tiny.

The rule: take a sample with several long axes, and multiply all its sizes by one factor, until the largest operand or
result has about a million elements. `OVERRIDES` has the calls for which that would be invalid, or unlike any model's.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn, randperm
from torch.utils import _pytree as pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

ELEMENTS = 10**6
SAMPLES_READ, SAMPLES_TRIED = 60, 8


def call(*args: Any, **kwargs: Any) -> Arguments:
    return args, kwargs


def image(rank: int | str, channels: int = 64) -> Tensor:
    return randn(1, channels, *{1: [16384], 2: [128, 128], 3: [16, 32, 32]}[int(rank)])


def normalized(*rest: Any, **options: Any) -> Arguments:
    return call(image(2), *(rand(64) + 0.5 for _ in range(4)), *rest, **options)


def unpooled(rank: str) -> Arguments:
    return call(*getattr(F, f"max_pool{rank}d")(image(rank), 2, return_indices=True), 2)


def resized(mode: str) -> Arguments:
    return call(image({"linear": 1, "trilinear": 3}.get(mode, 2), 16), scale_factor=2.0, mode=mode)


def matrices() -> Tensor:
    return randn(1000, 8, 8) / 8 + torch.eye(8)


# A pattern for an entry's whole name, less "nn.functional.". Its groups are the function's arguments.
OVERRIDES: dict[str, Callable[..., Arguments]] = {
    r"conv(?:_transpose)?(\d)d": lambda rank: call(image(rank, 32), randn(32, 32, *[3] * int(rank)), padding=1),
    r"(?:avg|max)_pool(\d)d": lambda rank: call(image(rank), 3, 2, 1),
    r"adaptive_(?:avg|max)_pool(\d)d": lambda rank: call(image(rank), [7] * int(rank)),
    r"max_unpool(\d)d.*": unpooled,
    r"interpolate\.(.*)": resized,
    r"upsample_(?:bilinear|nearest)": lambda: call(image(2, 16), scale_factor=2.0),
    r"_upsample_bilinear2d_aa": lambda: call(randn(1, 3, 480, 640), [224, 224], False),
    r"grid_sample": lambda: call(image(2), rand(1, 128, 128, 2) * 2 - 1, align_corners=False),
    r"grid_sampler_(\d)d": lambda rank: call(x := image(rank), rand(1, *x.shape[2:], int(rank)) * 2 - 1, 0, 0, False),
    r"pad\.(reflect|replicate|circular)": lambda mode: call(image(2), (2, 2, 2, 2), mode),
    r"pixel_(?:un)?shuffle|channel_shuffle|group_norm": lambda: call(image(2), 2),
    r"local_response_norm": lambda: call(image(2), 5),
    r"instance_norm": lambda: call(image(2)),
    r"batch_norm": normalized,
    r"_?native_batch_norm(?:_legit)?": lambda: normalized(False, 0.1, 1e-5),
    r"_batch_norm_with_update": lambda: normalized(0.1, 1e-5),
    r"native_group_norm": lambda: call(image(2), randn(64), randn(64), 1, 64, 128 * 128, 8, 1e-5),
    r"(?:layer|rms)_norm": lambda: call(randn(1024, 1024), [1024], randn(1024)),
    r"native_layer_norm": lambda: call(randn(1024, 1024), [1024], randn(1024), randn(1024), 1e-5),
    r"linear": lambda: call(randn(256, 768), randn(768, 768), randn(768)),
    r"bilinear": lambda: call(randn(256, 64), randn(256, 64), randn(64, 64, 64)),
    r"matmul|__rmatmul__|inner": lambda: call(randn(512, 512), randn(512, 512)),
    r"embedding": lambda: call(randn(8000, 256), randint(8000, (8, 512))),
    r"where": lambda: call(randn(ELEMENTS), randn(ELEMENTS) > 0, randn(ELEMENTS)),
    r"masked_fill": lambda: call(randn(ELEMENTS), randn(ELEMENTS) > 0, 1.0),
    r"masked_scatter": lambda: call(randn(ELEMENTS), randn(ELEMENTS) > 0, randn(ELEMENTS)),
    r"linalg\.cholesky": lambda: call((x := matrices()) @ x.mT + torch.eye(8)),
    r".*polygamma_n_(\d)": lambda order: call(rand(ELEMENTS) * 9 + 0.1, int(order)),
    r"cdist": lambda: call(randn(1000, 64), randn(1000, 64)),
    r"pdist": lambda: call(randn(1000, 64)),
    r"(?:linalg\.)?cross": lambda: call(randn(300_000, 3), randn(300_000, 3), dim=1),
    r"linalg\.(?:det|slogdet|inv)|logdet": lambda: call(matrices()),
    r"linalg\.solve": lambda: call(matrices(), randn(1000, 8, 1)),
    # The solution of a random triangular system overflows.
    r"linalg\.solve_triangular": lambda: call(randn(999, 999) / 99 + torch.eye(999), randn(999, 999), upper=True),
    r"linalg\.matrix_power": lambda: call(randn(512, 512) / 16, 3),
    r"(?:cum)?prod": lambda: call(1 + randn(1000, 1000) / 100, 1),  # Other values would overflow.
    r"masked\.(?:cum)?prod": lambda: call(1 + randn(1000, 1000) / 100, 1, mask=rand(1000, 1000) > 0.5),
    r"fft\.i?[rh]?fft": lambda: call(randn(1024, 1024)),
    r"fft\.i?[rh]?fft[2n]": lambda: call(randn(16, 256, 256), dim=(1, 2)),
    r"stft": lambda: call(randn(160_000), 400, 160, window=rand(400), return_complex=True),
    r"istft": lambda: call(torch.stft(randn(160_000), 400, 160, return_complex=True), 400, 160),
    r"view_as_complex": lambda: call(randn(ELEMENTS, 2)),
    r"topk": lambda: call(randperm(ELEMENTS).float().view(100, -1), 50),
    r"unique(?:_consecutive)?|bincount": lambda: call(randint(1000, (200_000,))),
    r"isin": lambda: call(randint(10_000, (200_000,)), randint(10_000, (100,))),
    r"searchsorted": lambda: call(randn(10_000).sort().values, randn(100_000)),
    r"bucketize": lambda: call(randn(ELEMENTS), randn(100).sort().values),
    r"one_hot": lambda: call(randint(1000, (1000,)), 1000),
    # Where an index is repeated, which write comes last is not defined.
    r"index_copy": lambda: call(randn(2000, 500), 0, randperm(2000)[:1000], randn(1000, 500)),
    r"index_put": lambda: call(randn(2000, 500), (randperm(2000)[:1000],), randn(1000, 500)),
    r"put": lambda: call(randn(1000, 1000), randperm(ELEMENTS)[:100_000], randn(100_000)),
    r"(?:view|reshape)(?:_copy)?": lambda: call(randn(1000, 1000), (100, 10_000)),
    r"(?:unsafe_)?split": lambda: call(randn(1000, 1000), 250, 1),
    r"split(?:\.list_args|_with_sizes.*)": lambda: call(randn(1000, 1000), [200, 300, 500], 1),
    r"unbind(?:_copy)?": lambda: call(randn(4, 500, 500)),
    r"narrow_copy": lambda: call(randn(1000, 2000), 1, 500, 1000),
    r"slice": lambda: call(randn(1000, 2000), 1, 500, 1500),
    r"slice_scatter": lambda: call(randn(1000, 1000), randn(1000, 500), 1, 250, 750),
    r"arange|signal\.windows\.(?!gaussian|general_cosine).*": lambda: call(ELEMENTS, dtype=torch.float32),
    r"signal\.windows\.gaussian": lambda: call(ELEMENTS, std=ELEMENTS / 8),
    r"signal\.windows\.general_cosine": lambda: call(ELEMENTS, a=[0.54, 0.46]),
    r"(?:lin|log)space": lambda: call(0, 1, ELEMENTS),
    r"(?:lin|log)space\.tensor_overload": lambda: call(torch.tensor(0.0), torch.tensor(1.0), ELEMENTS),
    r"eye": lambda: call(1000),
    r"tri[lu]_indices": lambda: call(1000, 1000),
    # These two differ only in the prefix.
    r"nn\.functional\.unfold": lambda: call(image(2, 8), 3),
    r"unfold(?:_copy)?": lambda: call(randn(1000, 500), 1, 16, 8),
}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def sized_call(op: Any, dtype: torch.dtype) -> Arguments | None:
    """None where no sample is still valid when it has grown."""
    torch.manual_seed(0)
    for pattern, make in OVERRIDES.items():
        if match := re.fullmatch(rf"(?:nn\.functional\.)?(?:{pattern})", op.full_name):
            return make(*match.groups())
    offered = itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES_READ)
    samples = sorted((((x.input, *x.args), x.kwargs) for x in offered), key=_fullness, reverse=True)
    # Only eager PyTorch can tell whether a list of integers is a shape, and whether a tensor of them holds indices.
    for sample, *guesses in itertools.product(samples[:SAMPLES_TRIED], (False, True), (True, False)):
        with suppress(RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            small, large = (_counts(op, _grown(sample, factor, *guesses)) for factor in (2, 4))
            powers = [round(math.log2(b / a)) if a and b else 0 for a, b in zip(small, large, strict=True)]
            factors = [4 * (ELEMENTS / n) ** (1 / power) for n, power in zip(large, powers, strict=True) if power > 0]
            if factors and _counts(op, grown := _grown(sample, max(round(min(factors)), 1), *guesses)):
                return grown
    return None


def _fullness(sample: Arguments) -> tuple[bool, int, int]:
    """Highest for a sample that has nothing empty, and whose operands are all matrices or more."""
    tensors = tensors_in(sample)
    shapes = [x.shape for x in tensors] + [x for x in sample[0] if _is_shape(x) and not tensors]
    ranks = [min(sum(size > 1 for size in shape), 2) for shape in shapes] or [0]
    return all(map(math.prod, shapes)), max(ranks), min(ranks)


def _counts(op: Any, arguments: Arguments) -> list[int]:
    """The elements of each operand and result."""
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, arguments)
    return [x.numel() for x in tensors_in((arguments, op(*args, **kwargs)))]


def _is_shape(item: Any) -> bool:
    return isinstance(item, (tuple, list)) and all(type(size) is int for size in item)


def _grown(sample: Arguments, factor: int, has_shapes: bool, has_indices: bool) -> Arguments:
    def sizes(shape: Any) -> tuple[int, ...]:
        return tuple(size * factor if size > 1 else size for size in shape)

    def grow(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return sizes(item) if _is_shape(item) and (has_shapes or not tensors_in(sample)) else item
        values = _values_like(item, math.prod(shape := sizes(item.shape))).view(shape)
        is_index = has_indices and item.dtype == torch.int64
        return values * factor + randint(factor, shape) if is_index else values

    return pytree.tree_map(grow, sample, is_leaf=_is_shape)


def _values_like(sample: Tensor, count: int) -> Tensor:
    """Floats stay in the sample's range, and so in the operator's domain. They all differ, so no sort meets a tie."""
    values = sample[sample.isfinite()]
    are_labels = bool(((values == 0) | (values.abs() == 1)).all())
    if sample.is_floating_point() and not are_labels:
        return torch.linspace(values.min(), values.max(), count, dtype=sample.dtype)[randperm(count)]
    return values[randint(len(values), (count,))]
