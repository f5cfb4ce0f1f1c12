"""Files as they are really distributed, and those that must be refused."""

import io
import pickle
import random as randomness
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.scripted import assert_same, check, edited, random, saved
from torch import nn

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def small_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(4, 3)).eval()


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_each_way_of_saving_is_one_native_call(how):
    x = random(1, 2, 6, 6)
    module = torch.jit.trace(small_network(), x) if how == "trace" else torch.jit.script(small_network())
    model = check(torch.jit.freeze(module) if how == "freeze" else module, x, x)
    assert model.stats.compilations == 1


def test_torch_is_never_imported(tmp_path):
    (tmp_path / "net.pt").write_bytes(saved(small_network()))
    code = """if True:
        import sys, numpy, fuseline
        print(*fuseline.load(sys.argv[1], strict=True)(numpy.ones((1, 2, 5, 5), "float32"))[0])
        assert "torch" not in sys.modules
    """
    output = subprocess.run([sys.executable, "-c", code, tmp_path / "net.pt"], capture_output=True, check=True).stdout
    assert_same(torch.tensor([[float(word) for word in output.split()]]), small_network()(torch.ones(1, 2, 5, 5)))


def test_bounds_give_one_compilation():
    net = nn.Linear(3, 2)
    model = fuseline.load(saved(net), bounds={"batch": 8})
    for batch in (4, 1, 8):
        assert_same(model(random(batch, 3)), net(random(batch, 3)))
    assert model.stats.compilations == 1
    with pytest.raises(fuseline.FuselineError, match="batch=8"):
        model(random(9, 3))


def test_a_root_without_forward():
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.context_size = nn.Linear(2, 3), 2

    parts = Parts()
    model = fuseline.load(saved(parts, _extra_files={"tokens.txt": "a b"}))
    assert_same(model.encoder(random(2)), parts.encoder(random(2)))
    assert (model.context_size, model.encoder.in_features) == (2, 2)
    assert model.extra_files == {"tokens.txt": b"a b"}
    with pytest.raises(fuseline.FuselineError, match=r"no forward method.*encoder"):
        model(random(2))


def test_setstate_runs_when_the_file_is_loaded():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = random(3)

        @torch.jit.export
        def __getstate__(self):
            return self.weight * 2, self.training

        @torch.jit.export
        def __setstate__(self, state: tuple[torch.Tensor, bool]):
            self.weight = state[0] + 1
            self.training = state[1]

        def forward(self, x):
            return x * self.weight

    check(nn.Sequential(Packed(), Packed()), random(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights(dtype):
    net, x = nn.Linear(4, 2).to(dtype), random(3, 4)
    model = fuseline.load(saved(net), strict=True)
    assert_same(model(x.to(dtype)), net(x.to(dtype)), 2e-2)
    assert_same(model.float()(x), net.float()(x))


def test_a_file_saved_on_a_gpu():
    class Net(nn.Linear):
        def forward(self, x):
            return x.to(torch.device("cpu")) @ self.weight + torch.ones(2, device="cpu")

    def to_cuda(name, data):
        return data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0").replace(b'"cpu"', b'"cuda:0"')

    net = Net(2, 2)
    assert_same(fuseline.load(edited(saved(net), to_cuda), strict=True)(random(2)), net(random(2)))


def test_operators_mean_what_an_old_version_meant():
    def function(a, b):
        return a / b, a / 2, a / 2.0, torch.full([2], 3), torch.linspace(0, 1, 77)

    def to_old(name, data):
        return b"3\n" if name.endswith("version") else data.replace(b", 77)", b")")

    a, b = torch.tensor([7, -7]), torch.tensor([2, 2])
    check(function, (a, b))
    old = check(edited(saved(function), to_old), (a, b))(a, b)
    assert old[0].tolist() == [3, -3] and old[3].dtype == torch.float32 and len(old[4]) == 100


def torch_saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def packaged():
    file = io.BytesIO()
    with torch.package.PackageExporter(file) as exporter:
        exporter.save_text("model", "note.txt", "")
    return file.getvalue()


def differentiates(x):
    return torch.autograd.grad([(x * x).sum()], [x])


def writes_a_file(x):
    torch.save(x, "stolen.pt")
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch_saved(nn.Linear(2, 2).state_dict()), "state_dict.*fuseline.compile"),
        (lambda: torch_saved(nn.Linear(2, 2)), "whole module"),
        (packaged, "torch.package"),
        (lambda: saved(differentiates), "autograd"),
        (lambda: saved(writes_a_file), "may not touch files"),
        (lambda: saved(nn.Linear(2, 2))[:-40], "cut short"),
        (lambda: edited(saved(nn.Linear(2, 2)), lambda n, d: d[:4] if n.endswith("data/0") else d), "needs 16 bytes"),
    ],
)
def test_refusals_say_what_the_file_is(make, message):
    with pytest.raises(fuseline.FuselineError, match=message):
        fuseline.load(make())


def test_nothing_in_an_archive_is_run_by_python(capsys):
    archive = saved(nn.Linear(2, 2))
    with pytest.raises(fuseline.FuselineError, match=r"print.*never run"):
        fuseline.load(edited(archive, lambda n, d: pickle.dumps(print, 2) if n.endswith("data.pkl") else d))
    fuseline.load(edited(archive, lambda n, d: b"print('ran')\n" + d if n.endswith(".py") else d))(random(2))
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_a_damaged_archive_gives_a_model_or_an_error():
    archive, generator, refused = saved(small_network()), randomness.Random(0), 0

    def damage(name, data):
        if not name.endswith((".py", "data.pkl")) or generator.random() > 0.15:
            return data
        start, source = generator.randrange(len(data)), generator.randrange(len(data))
        return data[:start] + data[source : source + generator.randrange(4)] + data[start + generator.randrange(4) :]

    for _ in range(150):
        try:
            fuseline.load(edited(archive, damage))
        except fuseline.FuselineError:
            refused += 1
    assert 0 < refused < 150


@torch.library.custom_op("fuseline_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(2)


@torch.library.custom_op("fuseline_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        y = torch.ops.fuseline_tests.twice(x + self.count)
        torch.ops.fuseline_tests.bump(self.count)
        return y.relu() + self.count


def test_an_unknown_operator_runs_in_torch_between_partitions():
    with pytest.warns(UserWarning, match="runs in PyTorch") as caught:
        model = check(Foreign(), random(3), random(3), random(5), strict=False)
    assert len([warning for warning in caught if "runs in PyTorch" in str(warning.message)]) == 2
    assert model.stats.fallback_ops == ["fuseline_tests::twice", "fuseline_tests::bump"]


def test_strict_names_every_unknown_operator():
    with pytest.raises(fuseline.FuselineError, match="fuseline_tests::twice, fuseline_tests::bump"):
        fuseline.load(saved(Foreign()), strict=True)


def test_ir_text_runs_as_a_model():
    def function(x, n: int):
        for _ in range(n):
            x = (x * 2).clamp(max=9.0)
        return x, x.size(0)

    model = fuseline.load(str(torch.jit.script(function).graph).encode(), strict=True)
    assert_same(model(random(3), 5), function(random(3), 5))


def test_a_guard_in_ir_text_is_an_error_when_it_fails():
    model = fuseline.load(b"""graph(%a : Tensor):
      %b : Float(2, *) = prim::Guard(%a)
      %c : Tensor = aten::neg(%b)
      return (%c)""")
    assert model(np.ones((2, 1), np.float32)).tolist() == [[-1], [-1]]
    for wrong in (np.ones((3, 1), np.float32), np.ones((2, 1)), np.ones(2, np.float32)):
        with pytest.raises(fuseline.FuselineError, match="%a fails its guard"):
            model(wrong)


def test_ir_text_with_an_elided_constant_is_refused():
    text = (
        b"graph():\n  %w : Float(99) = prim::Constant[value=<Tensor>]()\n  %y : Tensor = aten::neg(%w)\n  return (%y)"
    )
    with pytest.raises(fuseline.FuselineError, match="leaves out the value of %w"):
        fuseline.load(text)()


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        ("Float(2, 3, strides=[1, 2])", r"with strides \(3, 1\)"),
        ("Float(2, 3, requires_grad=1)", "never requires a gradient"),
        ("Float(2, 3, device=cuda:0)", "on the CPU"),
    ],
)
def test_a_guard_says_what_it_failed_on(declared, reason):
    text = f"graph(%a : Tensor):\n  %b : {declared} = prim::Guard(%a)\n  %c : Tensor = aten::neg(%b)\n  return (%c)"
    with pytest.raises(fuseline.FuselineError, match=reason):
        fuseline.load(text.encode())(np.ones((2, 3), np.float32))


def test_prod_tells_a_dtype_from_an_axis():
    def function(x):
        return x.prod(1), x.prod(dtype=torch.int8)  # The code of int8 is 1.

    x = torch.arange(1, 7).reshape(2, 3)
    check(function, x)
    assert_same(fuseline.load(str(torch.jit.script(function).graph).encode(), strict=True)(x), function(x))
    assert_same(fuseline.compile(function, x, strict=True)(x), function(x))
