"""Where a step in the middle of an operator would overflow or round, and eager PyTorch's does not."""

import pytest
import torch
import torch.nn.functional as F

import fuseline


def test_half_products_are_scaled_before_they_are_rounded():
    def products(x, a, b):
        scales = {"alpha": 1e-3, "beta": 0.5}
        return (
            torch.addmm(x, a, b, **scales),
            torch.addmv(x[:, 0], a, b[:, 0], **scales),
            torch.baddbmm(x, a[None], b[None], **scales),
            torch.addbmm(x, a[None], b[None], **scales),
            torch.add(-x * 200, x * 150, alpha=2),
            F.scaled_dot_product_attention(a[None], b.T[None], b.T[None], scale=1e-4),
        )

    x, a, b = (torch.randn(shape) + size for shape, size in (((4, 8), 300), ((4, 64), 50), ((64, 8), 50)))
    halves = x.half(), a.half(), b.half()
    exact = products(*(y.double() for y in halves))
    for actual, expected in zip(fuseline.compile(products, halves, strict=True)(*halves), exact, strict=True):
        torch.testing.assert_close(actual, expected.half(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_is_added_before_the_product_is_rounded(dtype):
    x, weight, bias = (torch.full(shape, n, dtype=dtype) for shape, n in (((4, 63), 33), ((8, 63), 33), ((8,), -64512)))
    model = fuseline.compile(lambda x: (F.linear(x, weight, bias), torch.addmm(bias, x, weight.T)), (x,), strict=True)
    for y in model(x):
        assert torch.equal(y, torch.full((4, 8), 63 * 33 * 33 - 64512, dtype=dtype))


def test_deviations_hold_at_any_magnitude_and_offset():
    def spreads(x):
        return x.std(1), x.std(0), *torch.std_mean(x, 1, correction=0, keepdim=True)

    x = torch.randn(4, 30)
    calls = x * 1e25, x * 1e-25, x.sign() * 3e38, x + 1e6, torch.full_like(x, 17.3), torch.full_like(x, 1.73e30)
    model = fuseline.compile(spreads, (x,), strict=True)
    for y in calls:
        for actual, expected in zip(model(y), spreads(y.double()), strict=True):
            torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=1e-12 * y.double().std().item())


def test_norms_of_a_constant_are_zero():
    def norms(x):
        return (
            F.layer_norm(x, [50], eps=1e-12),
            F.group_norm(x, 2, eps=1e-12),
            F.instance_norm(x, eps=1e-12),
            F.batch_norm(x, None, None, training=True, eps=1e-12),
        )

    x = torch.full((2, 4, 6, 50), 17.3)
    assert not any(y.any() for y in fuseline.compile(norms, (x,), strict=True)(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_is_added_before_a_convolution_is_rounded(dtype):
    def layers(x, weight, bias):
        return (
            F.conv1d(x, weight, bias),
            F.conv_transpose1d(x, weight.transpose(0, 1), bias),
            F.bilinear(x[..., 0], torch.ones_like(x[:, 0]), weight, bias),
        )

    shapes = ((4, 63, 1), 33), ((8, 63, 1), 33.25), ((8,), -64512)
    operands = tuple(torch.full(shape, n, dtype=dtype) for shape, n in shapes)
    for y in fuseline.compile(layers, operands, strict=True)(*operands):
        assert torch.equal(y, torch.full_like(y, 63 * 33 * 33.25 - 64512))


def test_a_mean_is_taken_before_it_is_rounded():
    def means(x, halves):
        return x.mean(dtype=torch.float16), halves.nanmean()

    operands = torch.tensor([1e5, 0, 0, 0]), torch.tensor([6e4, torch.nan, 6e4]).half()
    assert [y.item() for y in fuseline.compile(means, operands, strict=True)(*operands)] == [24992, 6e4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_ldexp_holds_where_the_power_alone_overflows(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([[0], [1.5], [limits.tiny], [-limits.max], [torch.inf]], dtype=dtype).repeat(1, 10)
    shifts = torch.tensor([0, 3, 20, -20, 140, -160, 1500, -1500, 10**6, -(10**6)])
    assert torch.equal(fuseline.compile(lambda x, n: x.ldexp(n), (x, shifts), strict=True)(x, shifts), x.ldexp(shifts))
