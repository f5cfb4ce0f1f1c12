"""Work that crosses the order of memory: transposes, strided reads, and group norm between convolutions."""

import io
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import native
from support.scripted import saved
from support.seeded import RNG

import fuseline
from fuseline import trace as t
from fuseline.codegen import transposing
from fuseline.ir.dims import Symbol
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.pooling import Window, average_pool, max_pool, sum_pool
from fuseline.ops.composites.resize import repeat
from fuseline.prims.indices import reindex


@pytest.fixture(params=native.targets().values(), ids=native.targets())
def target(request):
    return replace(request.param, guard_pages="after")


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((131, 77), (1, 0), np.float32),
        ((2, 3, 21, 37), (0, 2, 3, 1), np.float32),
        ((2, 35, 9, 13), (0, 2, 3, 1), np.int32),
        ((2, 9, 13, 70), (0, 3, 1, 2), np.float32),
        ((131, 77), (1, 0), np.int8),
        ((2, 3, 21, 37), (0, 2, 3, 1), np.uint8),
        ((70, 45), (1, 0), np.int16),
        ((70, 45), (1, 0), np.float64),
        ((2, 3, 21, 37), (0, 2, 3, 1), np.int64),
    ],
)
def test_a_transpose_goes_by_blocks_and_keeps_every_bit(shape, axes, dtype, target, monkeypatch):
    blocks, emit = [], transposing.Matrices.emit
    monkeypatch.setattr(transposing.Matrices, "emit", lambda *given: blocks.append(given) or emit(*given))
    x = RNG.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    names = [tuple(None if size == 3 else f"n{axis}" for axis, size in enumerate(shape))]
    for symbols in None, names:
        version, _ = native.compile_graph(native.trace(lambda x: [t.transpose(x, axes)], [x], symbols), target)
        for part in [x, x[..., :1], x[:1, ..., 3:]][: 3 if symbols else 1]:
            assert version(part).tobytes() == part.transpose(axes).tobytes()
    assert blocks


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.bool_])
def test_a_transpose_of_halves_or_flags_is_exact(dtype, target):
    x = np.maximum(RNG.standard_normal((83, 70)), 0).astype(dtype)
    version, _ = native.compile_graph(native.trace(lambda x: [t.transpose(x, (1, 0))], [x]), target)
    assert version(x).tobytes() == x.T.tobytes()


@pytest.mark.parametrize(("factor", "dtype"), [(2, np.float32), (3, np.int32), (8, np.float32)])
def test_each_pixel_of_a_channels_first_image_is_repeated(factor, dtype, target):
    calls = [[RNG.integers(-99, 99, (3, *sides)).astype(dtype)] for sides in ((9, 70), (1, 1), (2, 16), (5, 0))]
    native.check(lambda x: [repeat(repeat(x, 1, factor), 2, factor)], *calls, symbols=[(None, "h", "w")], target=target)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_strided_read_stops_at_its_last_element(stride, target):
    def every_few(x):
        padded = t.pad(x, [0, 1], [0, 0], 7)
        return [t.strided_slice(y, {1: (0, stride, (y.shape[1] + stride - 1) // stride)}) + 1 for y in (x, padded)]

    calls = [[RNG.standard_normal((2, n), np.float32)] for n in (63 * stride + 1, 1, 15 * stride + 1, 70)]
    native.check(every_few, *calls, symbols=[(None, "n")], target=target)


def test_a_window_far_larger_than_its_image_reads_only_the_image():
    def pool(x):
        return [average_pool(x, Window([10**5] * 2, [10**5] * 2, [1, 1], [0, 0], [0, 0], ceil_mode=True), True)]

    x = RNG.standard_normal((1, 64, 7, 6), np.float32)
    version, _ = native.compile_graph(native.trace(pool, [x]))
    native.assert_close(version(x), x.mean((2, 3), keepdims=True))


@pytest.mark.parametrize(("side", "stride", "kernels"), [(9, 1, 2), (13, 2, 2), (3, 1, 1), (9, 9, 1)])
def test_large_windows_that_overlap_go_an_axis_at_a_time(side, stride, kernels, target):
    window = Window([side] * 2, [stride] * 2, [1, 1], [side // 2] * 2, [side // 2] * 2)
    calls = [RNG.standard_normal((2, 5, *sides), np.float32) for sides in ((40, 37), (1, 2), (14, 70))]
    calls[0][0, 0, 3, 4], calls[0][1, 1, 30, 30] = np.nan, np.inf
    for pool, eager in (max_pool, F.max_pool2d), (sum_pool, partial(F.avg_pool2d, divisor_override=1)):
        graph = native.trace(lambda x, pool=pool: [pool(x, window)], calls[:1], [(None, None, "h", "w")])
        version, stats = native.compile_graph(graph, target)
        assert stats.kernels == kernels
        for x in calls:
            native.assert_close(version(x), eager(torch.from_numpy(x), side, stride, side // 2).numpy())


@pytest.mark.parametrize("inside", ["branch", "loop"])
def test_a_product_in_a_block_reads_a_view_made_outside_it(inside):
    x, weight = RNG.standard_normal((9, 20), np.float32), RNG.standard_normal((20, 24), np.float32)

    def function(x):
        turned = t.transpose(x, [1, 0])

        def product():
            return [t.transpose(turned, [1, 0]) @ t.constant(weight)]

        if inside == "branch":
            return t.cond(t.reduce(x * x, "add") > 0, product, lambda: [-product()[0]])
        return t.loop(2, None, [], lambda iteration, carried: (None, [], product()))[1]

    native.check(function, [x])


def test_a_partial_vector_is_not_read_whole(target):
    def decode(query, keys, values):
        return [attention(query, keys, values, None, scale=0.1, zero_masked_rows=False)]

    native.check(
        decode, [RNG.standard_normal(shape, np.float32) for shape in ((2, 5), (24, 5), (24, 8))], target=target
    )


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_group_norm_between_convolutions_stays_channels_last(format, monkeypatch, capsys):
    module = torch.nn.Sequential(torch.nn.Conv2d(9, 24, 1), torch.nn.GroupNorm(4, 24), torch.nn.Conv2d(24, 9, 1))
    x, file = torch.randn(2, 9, 80, 70), io.BytesIO()
    with torch.no_grad():
        module[0].bias += 100  # A variance from squares would lose its digits.
        module[1].weight.normal_(), module[1].bias.normal_()
    if format == "onnx":
        torch.onnx.export(module.eval(), (x,), file, dynamo=False)
    monkeypatch.setenv("FUSELINE_LOG", "ir")
    result = fuseline.load(file.getvalue() or saved(module))(x)
    assert capsys.readouterr().err.rpartition("after ")[2].count("fsl::transpose") == 2
    torch.testing.assert_close(result, module.double()(x.double()).float(), rtol=0, atol=1e-4)


class Decoder(torch.nn.Module):
    """Tokens at two scales become images, which are enlarged, joined and convolved."""

    def __init__(self):
        super().__init__()
        self.project, self.mix = torch.nn.Linear(7, 12), torch.nn.Conv2d(24, 9, 3)

    def forward(self, coarse, fine):
        small, large = (self.project(x).transpose(1, 2) for x in (coarse, fine))
        small, large = small.reshape(2, 12, 3, 5), large.reshape(2, 12, 6, 10)
        enlarged = F.interpolate(small, scale_factor=2.0, mode="bilinear")
        return self.mix(torch.cat([enlarged, large.relu()], 1)).permute(0, 2, 3, 1)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_tokens_stay_channels_last_on_their_way_to_a_convolution(format, monkeypatch, capsys):
    module, inputs, file = Decoder().eval(), (torch.randn(2, 15, 7), torch.randn(2, 60, 7)), io.BytesIO()
    if format == "onnx":
        torch.onnx.export(module, inputs, file, dynamo=False)
    monkeypatch.setenv("FUSELINE_LOG", "ir")
    result = fuseline.load(file.getvalue() or saved(module))(*inputs)
    final = capsys.readouterr().err.rpartition("after ")[2]
    assert "fsl::conv" in final and "fsl::transpose" not in final
    torch.testing.assert_close(result, module(*inputs))


def test_a_channel_finds_its_group_without_the_size_of_the_image():
    height, width = Symbol("height"), Symbol("width")
    channel, row, column = Symbol("c", below=12), Symbol("y", below=height), Symbol("x", below=width)
    index = reindex((0, channel, row, column), (1, 12, height, width), (1, 4, 3 * height * width))
    assert index == (0, channel // 3, (channel % 3 * height + row) * width + column)


def test_a_last_lone_element_that_was_narrowed_is_stored_at_its_own_width():
    def patch(canvas, x):
        canvas = canvas.clone()
        canvas[:29] = F.pad(x[:, :, ::9], [1, 2, 1, 1]).amax(-1)
        return canvas

    inputs = torch.full((31, 5), 7.0, dtype=torch.bfloat16), torch.randn(29, 3, 3).bfloat16()
    assert torch.equal(fuseline.compile(patch, inputs)(*inputs), patch(*inputs))
