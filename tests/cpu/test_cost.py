"""The cost model's choices, for layers of well-known networks, and how they follow the target's figures."""

from dataclasses import replace

import pytest

from fuseline.cpu import cost
from fuseline.cpu.passes.convolution_forms import form_cycles
from fuseline.target import generic_target

AVX2 = generic_target("avx2", "x86_64")
AVX512 = replace(generic_target("avx512", "x86_64"), l2_bytes=1280 << 10)
on_both = pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])


def layer(side, depth, outputs, kernel=3, stride=1, groups=1):
    return cost.Convolution(1, (side,) * 2, (kernel,) * 2, (stride,) * 2, depth, outputs, groups, 4, 1, kernel > 1)


def takes_winograd(target, conv):
    return min(cost.winograd(target, conv, as_one) for as_one in (False, True)) < cost.tiled(target, conv)


def is_chained(target, *stages):
    return cost.last_link(target, stages, True) < cost.last_link(target, stages, False)


@on_both
@pytest.mark.parametrize(
    ("conv", "form"),
    [
        (layer(112, 3, 64, kernel=7, stride=2), "_padded_copy"),
        (layer(28, 128, 128, stride=2), None),
        (layer(7, 2048, 512, kernel=1), None),
        (layer(1, 144, 6, kernel=1), None),
        (layer(56, 1, 1, groups=144), None),
        (layer(256, 1, 1, kernel=5, groups=3), "_filter"),
        (layer(256, 64, 3), "_planes_of_every_tap"),
        (layer(256, 32, 3, kernel=9), "_planes_of_a_row_of_taps"),
        (layer(28, 3, 3, groups=32), "_copied_groups"),
        (layer(56, 1024, 64, kernel=5), None),
    ],
)
def test_the_cheapest_form(target, conv, form):
    cycles = form_cycles(target, conv)
    assert getattr(min(cycles, key=cycles.get), "__name__", None) == form


@on_both
@pytest.mark.parametrize(("depth", "pays"), [(64, True), (1024, False)])
def test_pairs_pay_only_while_a_panel_fits_the_cache(target, depth, pays):
    conv = layer(56, depth, 64, kernel=5)
    assert (cost.in_pairs(target, conv) < min(form_cycles(target, conv).values())) == pays


@on_both
def test_winograd_takes_a_resnets_last_stage_only_where_arithmetic_is_slow(target):
    stages = [layer(56, 64, 64), layer(28, 128, 128), layer(14, 256, 256), layer(7, 512, 512)]
    assert [takes_winograd(target, conv) for conv in stages] == [True, True, True, target is AVX2]
    assert takes_winograd(replace(target, memory_speed=50), stages[-1])


@on_both
def test_a_chain_needs_an_image_that_overflows_the_cache(target):
    large, small = ((layer(side, 24, 144, kernel=1), layer(side, 1, 1, groups=144)) for side in (56, 28))
    assert is_chained(target, *large)
    assert not is_chained(target, *small)
    assert not is_chained(replace(target, l2_bytes=8 << 20), *large)
