"""`fuseline opt` on a profiled graph, and the other commands on what it saves."""

import re
from pathlib import Path

import pytest
import torch
from support.extending import Net, Recurrent, assert_close, frozen, leaky, made_leaky

import fuseline

RULE = "graph(%x):\n  %y = aten::relu(%x)\n  return (%y)\ngraph(%x):\n  %y = my::leaky(%x)\n  return (%y)\n"


@pytest.fixture
def net(command):
    torch.jit.script(net := frozen(Net())).save("net.pt")
    Path("rule.ir").write_text(RULE)
    Path("mine.py").write_text("operators = {'my::leaky': lambda x: x.clip(x / 2)}")
    return net


def test_a_shape_gives_the_profiled_graph(net, command):
    printed = command("opt net.pt --shape x=2x3x6x6 --rewrite rule.ir").out
    assert re.search(r": Float\(2, 8, 6, 6, strides=\[288, 36, 6, 1\].* = my::leaky", printed)
    assert printed.count("prim::Guard") == 1 and ": Tensor" not in printed


@pytest.mark.parametrize("shape", ["", "--shape x=2x3x6x6"])
def test_the_rewritten_model_is_saved_with_its_weights(shape, net, command):
    assert "needs `operators` for my::leaky" in command(f"opt net.pt {shape} --rewrite rule.ir -o out.fsl").out
    x = torch.randn(2, 3, 6, 6)
    assert_close(fuseline.load("out.fsl", strict=True, operators={"my::leaky": leaky})(x), made_leaky(net)(x))
    explained = command("explain out.fsl --shape x=2x3x6x6 --operators mine.py -o report.html").out
    assert re.search(r"custom +my::leaky: [\d.]+ .s for each call", explained)
    assert re.search(r"kernels +[1-9]", explained)
    assert "my::leaky" in Path("report.html").read_text(encoding="utf-8")
    assert (
        "fallbacks: none" in command("bench out.fsl --shape x=2x3x6x6 --operators mine.py --seconds 0.01 --profile").out
    )


@pytest.mark.parametrize("shape", ["", "--shape xs=3x4"])
def test_a_rewritten_module_keeps_its_state(shape, net, command):
    torch.jit.script(module := frozen(Recurrent())).save("recurrent.pt")
    command(f"opt recurrent.pt {shape} --rewrite rule.ir -o out.fsl")
    model, module = fuseline.load("out.fsl", operators={"my::leaky": leaky}), made_leaky(module)
    for xs in torch.randn(3, 3, 4):
        assert_close(model(xs), module(xs))
