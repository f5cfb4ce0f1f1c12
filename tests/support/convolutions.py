"""A convolution for each form and kernel: its input's shape, its weights' shape, and PyTorch's options."""

import torch
import torch.nn.functional as F

from fuseline import trace as t

CONVOLUTIONS = {
    "stem": ((1, 3, 40, 41), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "deep": ((2, 600, 6, 5), (24, 600, 3, 3), {"stride": 2, "padding": 1}),
    "winograd": ((2, 67, 30, 29), (70, 67, 3, 3), {"padding": 1}),
    "winograd-unpadded": ((1, 256, 16, 15), (256, 256, 3, 3), {}),
    "grouped": ((1, 64, 9, 9), (96, 16, 3, 3), {"groups": 4, "padding": 2, "dilation": 2}),
    "depthwise": ((2, 35, 17, 23), (35, 1, 3, 3), {"groups": 35, "padding": 1, "stride": 2}),
    "depthwise-wide": ((1, 20, 13, 12), (20, 1, 9, 9), {"groups": 20, "padding": 4}),
    "depthwise-long": ((1, 5, 150), (5, 1, 70), {"groups": 5, "padding": 9}),
    "depthwise-doubling": ((1, 21, 9, 11), (42, 1, 3, 3), {"groups": 21, "padding": 1}),
    "groups-of-2": ((2, 22, 7, 10), (22, 2, 3, 3), {"groups": 11, "padding": 1}),
    "groups-of-3-to-4": ((1, 27, 9, 9), (36, 3, 3, 2), {"groups": 9, "stride": 2}),
    "groups-of-8": ((1, 40, 8, 13), (40, 8, 3, 3), {"groups": 5, "padding": 1, "stride": 2}),
    "groups-of-3": ((2, 21, 7, 10), (21, 3, 3, 3), {"groups": 7, "padding": 1}),
    "groups-of-4-to-1": ((1, 76, 40), (19, 4, 5), {"groups": 19, "stride": 2, "dilation": 2}),
    "depthwise-tripling": ((1, 11, 5, 6, 7), (33, 1, 3, 2, 3), {"groups": 11, "padding": 1}),
    "blur": ((1, 3, 30, 41), (3, 1, 5, 5), {"groups": 3, "padding": 2}),
    "edges": ((2, 2, 19, 37), (3, 2, 3, 3), {"stride": 2, "padding": 1}),
    "head": ((2, 21, 19, 37), (3, 21, 3, 3), {"padding": 1}),
    "head-wide": ((1, 30, 12, 35), (2, 30, 5, 7), {"padding": 2, "dilation": 2}),
    "head-large": ((2, 16, 13, 30), (3, 16, 9, 9), {"padding": 3}),
    "head-pointwise": ((2, 17, 5, 19), (1, 17, 1, 1), {}),
    "head-of-a-sound": ((2, 32, 700), (1, 32, 7), {"padding": 3}),
    "head-of-a-volume": ((1, 30, 5, 4, 19), (4, 30, 3, 2, 3), {"padding": 1}),
    "narrow": ((2, 14, 11, 13), (12, 14, 5, 5), {"padding": 2}),
    "narrow-strided": ((1, 42, 11, 13), (7, 42, 3, 3), {"padding": 1, "stride": 2}),
    "audio": ((1, 10, 900), (33, 10, 5), {"padding": 6, "dilation": 3}),
    "pairs-of-7": ((2, 67, 301), (70, 67, 7), {"padding": 9, "dilation": 3}),
    "pairs-of-5": ((1, 96, 131), (64, 96, 5), {}),
    "pairs-of-an-image": ((1, 64, 19, 23), (64, 64, 3, 3), {"padding": 2, "dilation": 2}),
    "pairs-of-a-volume": ((2, 35, 3, 9, 14), (64, 35, 2, 3, 6), {"padding": 1}),
    "volume": ((1, 9, 5, 6, 7), (17, 9, 3, 2, 3), {"padding": 1}),
}


def traced(x, weight, stride=1, dilation=1, padding=0, groups=1):
    strides, dilations, sides = ([amount] * (x.rank - 2) for amount in (stride, dilation, padding))
    return t.conv(x, t.constant(weight), strides, dilations, sides, sides, groups)


def in_float64(x, weight, padding=0, **options):
    """PyTorch's result, with real zeros for the padding."""
    padded = F.pad(torch.from_numpy(x).double(), [padding] * 2 * (x.ndim - 2))
    return getattr(F, f"conv{x.ndim - 2}d")(padded, torch.from_numpy(weight).double(), **options).float().numpy()
