"""Small cases for kinds of fault that public bug reports describe. The right answer is whatever eager PyTorch gives.

Each returns a function or module, and the calls to make. Call it again for fresh inputs, since `clone` loses the gaps
and zero strides that some rely on.
"""

import torch
import torch.nn.functional as F
from torch import nn

NAN, INF = float("nan"), float("inf")

CASES = {}  # name -> function returning (function or eval-mode module, list of input tuples)


def case(build):
    CASES[build.__name__] = build
    return build


def _r(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _ready(module):
    """Fixed, non-trivial weights and statistics (a default BatchNorm is almost the identity)."""
    for i, (name, t) in enumerate(module.state_dict().items()):
        if t.is_floating_point():
            v = _r(*t.shape, seed=100 + i) * 0.5
            t.copy_(v.abs() + 0.3 if name.endswith("running_var") else v)
    return module.eval().requires_grad_(False)


@case
def inplace_update_reads_mirrored_self():
    """https://github.com/pytorch/pytorch/issues/101950"""

    def fn(a):
        a.copy_(a.flip(1) * 3 - a)
        return a + 1

    return fn, [(_r(3, 37),), (_r(2, 4, seed=1),)]


@case
def write_through_selected_row_reaches_input():
    """https://github.com/pytorch/pytorch/issues/80271"""

    def fn(state, fresh):
        before = state.sum(0)
        slot = state[1]
        slot[:, -2:] = fresh
        return before, state.sum(0)

    return fn, [(_r(3, 2, 5), _r(2, 2, seed=1))]


@case
def adding_zero_makes_a_new_tensor():
    """https://github.com/pytorch/pytorch/pull/28455"""

    def fn(a):
        scratch = a + 0
        kept = a * 1
        scratch.mul_(5)
        a.sub_(1)
        return scratch, kept

    return fn, [(_r(2, 3),)]


@case
def lossy_cast_round_trip_is_kept():
    """https://github.com/microsoft/onnxruntime/issues/4039"""

    def fn(a):
        return a - a.to(torch.int32).to(torch.float32), a.to(torch.bool).to(torch.float32)

    return fn, [(torch.tensor([2.75, -2.75, 0.4, -0.4, 0.0, 1000.5]),)]


@case
def floor_division_rounds_down():
    """https://github.com/pytorch/pytorch/issues/78442"""

    def fn(a, b):
        return a // b, torch.div(a, b, rounding_mode="trunc"), a // 4

    return fn, [(torch.tensor([-9, 9, -9, -8, -1, 2**53 + 1]), torch.tensor([2, -2, -2, 4, 7, 1]))]


@case
def one_sided_clamp_keeps_infinity():
    """https://github.com/pytorch/pytorch/issues/75088"""

    def fn(a):
        return a.clamp(min=-3.0) / 8, a.clamp(max=3.0) / 8

    return fn, [(torch.tensor([INF, -INF, 0.0, 7.0, -7.0]).repeat(7),)]


@case
def reshape_with_a_zero_extent():
    """https://github.com/microsoft/onnxruntime/issues/8421"""

    def fn(a):
        b = a.reshape(a.shape[0], 1, a.shape[1]) + 1
        return b, b.sum(-1)

    return fn, [(_r(3, 4),), (_r(3, 0),), (_r(0, 4),)]


@case
def same_shape_different_strides():
    """https://github.com/pytorch/pytorch/issues/122784"""

    def fn(m, w):
        return (m * w + 1).sum(1)

    layouts = [_r(4, 6), _r(6, 4).t(), _r(5, 13)[1:, 1::2], _r(1, 6).expand(4, 6)]
    return fn, [(m, _r(6, seed=1)) for m in layouts]


@case
def ceil_mode_drops_window_starting_in_padding():
    """https://github.com/pytorch/pytorch/issues/131272"""

    def fn(a):
        return F.avg_pool2d(a, 2, 2, 1, ceil_mode=True), F.max_pool2d(a, 2, 2, 1, ceil_mode=True)

    return fn, [(_r(1, 2, 5, 7),), (_r(1, 2, 6, 3),)]


@case
def zero_pad_is_not_max_pool_padding():
    """https://github.com/microsoft/onnxruntime/issues/24737"""

    def fn(a):
        return F.max_pool2d(F.pad(a, (1, 1, 1, 1)), 3, 2)

    return fn, [(-_r(1, 2, 7, 6).abs() - 1,)]


@case
def shared_conv_with_different_norms():
    """https://github.com/pytorch/pytorch/issues/197539"""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.tied = nn.Conv2d(2, 4, 3)
            self.left, self.right = nn.BatchNorm2d(4), nn.BatchNorm2d(4)

        def forward(self, a):
            return self.left(self.tied(a)), self.right(self.tied(-a)), self.tied(a * 2)

    return _ready(Net()), [(_r(2, 2, 5, 5),)]


@case
def transposed_conv_folds_on_its_output_axis():
    """https://github.com/onnxsim/onnxsim/issues/228"""
    # Equal channel counts first (a wrong axis is silent there), then unequal and grouped.
    net = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 2, stride=2),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 6, 2, groups=2),
        nn.BatchNorm2d(6),
    )
    return _ready(net), [(_r(1, 4, 3, 3),)]


@case
def add_after_matmul_widens_the_result():
    """https://github.com/microsoft/onnxruntime/issues/3764"""

    def fn(a, w, extra):
        return a @ w + extra

    return fn, [(_r(5, 2), _r(2, 1, seed=1), _r(1, 6, seed=2)), (_r(5, 2), _r(2, 3, seed=1), _r(4, 1, 3, seed=2))]


@case
def attention_keeps_its_unusual_scale():
    """https://github.com/pytorch/pytorch/issues/174049"""

    def fn(q, k, v, bias):
        return (q @ k.transpose(-1, -2) / 0.7 + bias).softmax(-1) @ v

    return fn, [(_r(2, 2, 3, 8), _r(2, 2, 5, 8, seed=1), _r(2, 2, 5, 8, seed=2), _r(3, 5, seed=3))]
