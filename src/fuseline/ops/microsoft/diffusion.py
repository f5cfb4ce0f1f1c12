"""What the optimiser writes for a diffusion model. onnxruntime itself runs these only on a GPU."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ops.composites import normalization
from fuseline.ops.composites.activations import gelu
from fuseline.ops.microsoft.define import in_channels_last, microsoft, plus
from fuseline.trace import Tensor

microsoft("BiasAdd")(lambda x, bias, skip: x + bias + skip)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    halves = t.reshape(x + bias, [*x.shape[:-1], 2, x.shape[-1] // 2])
    return halves[..., 0, :] * gelu(halves[..., 1, :], approximate=False)


@microsoft("GroupNorm", activation=[0, 1])
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = in_channels_last(lambda image: normalization.group_norm(image, groups, gamma, beta, epsilon), x, channels_last)
    return y * t.sigmoid(y) if activation else y


@microsoft("SkipGroupNorm", activation=[0, 1], channels_last=[1])
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total = plus(x, bias) + (skip[:, None, None] if skip.rank == 2 else skip)
    return group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon), total
