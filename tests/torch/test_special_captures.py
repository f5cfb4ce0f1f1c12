"""What torch.export cannot capture as it stands: transforms, optimised and quantised modules, and sizes of 1."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.scripted import assert_same, random, saved
from torch import func, nn

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore")


def check(function, *calls, tolerance=1e-4):
    model = fuseline.compile(function, calls[0], strict=True)
    for args in calls:
        assert_same(model(*args), function(*args), tolerance)
    return model


def by_autograd(function):
    @torch.enable_grad()
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x)[0]

    return gradient


SLOWER = {
    "per-row gradients": lambda function: func.vmap(func.grad(function)),
    "hessian": func.hessian,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "autograd": by_autograd,
}


@pytest.mark.parametrize(
    "transform", [func.grad, torch.vmap, *(pytest.param(x, marks=pytest.mark.slow, id=k) for k, x in SLOWER.items())]
)
def test_transforms_of_a_function_that_holds_weights(transform):
    layers = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2))
    check(transform(lambda x: layers(x).log_softmax(-1)[..., 0].sum()), *[(random(n, 3),) for n in (5, 6, 7)])
    assert type(layers[0].weight) is nn.Parameter and layers[0].weight.grad is None


def test_a_capture_under_autocast_leaves_eager_code_working():
    layer = nn.Linear(3, 3)

    @torch.autocast("cpu", dtype=torch.float16)
    def function(x):
        return layer(x)

    with torch.no_grad(), torch.autocast("cpu"):
        check(function, (random(2, 3),), (random(4, 3),), tolerance=1e-2)


class Blocks(nn.Module):
    """It has each operator that `optimize_for_inference` replaces."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.shift, self.norm = nn.Parameter(torch.randn(8, 1, 1)), nn.LayerNorm(8)

    def forward(self, x):
        y = self.stem(x).relu()
        z = F.hardswish(self.depthwise(y)) + y
        z = self.norm(self.shift + F.relu6(F.hardsigmoid(z) * z * 2.0))
        return F.max_pool2d(z.clamp(-0.5, 0.7), 2), y


def test_a_module_optimised_for_inference():
    optimised = torch.jit.optimize_for_inference(torch.jit.script(Blocks().eval()))
    before = str(optimised.graph)
    check(optimised, (random(2, 3, 8, 8),))
    assert "MKLDNN" in before and str(optimised.graph) == before
    with pytest.raises(fuseline.FuselineError, match="Save the module before it is optimised"):
        fuseline.load(saved(optimised))


def test_a_quantised_eager_module():
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4), nn.ReLU()), {nn.Linear})
    check(quantised, (random(2, 8),), tolerance=1e-2)

    class Unscriptable(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = quantised

        def forward(self, *inputs):
            return self.layers(*inputs)

    for function in Unscriptable(), lambda x: quantised(x):
        with pytest.raises(fuseline.FuselineError, match=r"quantised.*torch\.jit\.trace"):
            fuseline.compile(function, (random(2, 8),))


@pytest.mark.parametrize(
    "first", [(2, 5), pytest.param((1, 5), marks=pytest.mark.slow), pytest.param((3, 3), marks=pytest.mark.slow)]
)
def test_a_saved_capture_takes_every_size_within_its_bounds(first):
    def function(x, mask):
        return (x * mask).squeeze() + (10 if x.size(0) == 1 else 0)

    model = fuseline.compile(function, (random(*first), random(*first)), bounds={"batch": 8, "seq": 16})
    loaded = pickle.loads(pickle.dumps(model))
    for shape in (1, 1), (1, 7), (8, 1), (4, 16):
        assert_same(loaded(random(*shape), random(*shape, seed=1)), function(random(*shape), random(*shape, seed=1)))
    row = np.ones((5, 9), np.float32)[:1, :4]
    assert loaded(row, row[0][None]).tolist() == [11] * 4


def test_a_saved_capture_whose_batch_has_varied_takes_one_row():
    layer = nn.Linear(3, 2)
    model = check(layer, (random(2, 3),), (random(4, 3),))
    assert_same(pickle.loads(pickle.dumps(model))(random(1, 3)), layer(random(1, 3)))


@pytest.mark.parametrize("length", [1, 2, 4])
def test_a_saved_capture_that_shortens_an_axis_takes_every_length(length):
    def differences(x):
        return (x[1:] - x[:-1]).flatten()

    saved = pickle.loads(pickle.dumps(fuseline.compile(differences, random(length, 3), bounds={"batch": 5})))
    for rows in range(1, 6):
        assert_same(saved(x := random(rows, 3)), differences(x))


@pytest.mark.parametrize("most", [1, 2])
def test_a_capture_with_a_small_bound_is_saved_and_prepared(most):
    model = fuseline.compile(torch.sin, random(1, 3), bounds={"batch": most})
    for each in model, pickle.loads(pickle.dumps(model)):
        each.prepare()
        assert_same(each(x := random(most, 3)), x.sin())


def test_a_fixed_size_of_two_does_not_tie_a_saved_batch_of_two():
    def function(x, pair):
        return x @ pair.view(2, 3).T

    saved = pickle.loads(pickle.dumps(fuseline.compile(function, (random(2, 3), random(2, 3)), bounds={"batch": 4})))
    assert_same(saved(random(1, 3), random(2, 3)), function(random(1, 3), random(2, 3)))


def test_a_saved_capture_takes_a_strided_input_unless_it_writes_to_it():
    reads, writes = (
        pickle.loads(pickle.dumps(fuseline.compile(f, random(3, 2)))) for f in (lambda x: x + 1, lambda x: x.add_(1))
    )
    x = random(3, 4)[:, :2]
    assert_same(reads(x), x + 1)
    with pytest.raises(fuseline.FuselineError, match="writes to an input"):
        writes(x)


@pytest.mark.parametrize(
    ("release", "records"),
    [
        ("2.7 or older", ["serialized_exported_program.json", "serialized_state_dict.pt", "version"]),
        ("2.8", ["m/archive_format", "m/models/model.json", "m/data/weights/model.pt", "m/data/constants/model.pt"]),
    ],
)
def test_an_old_pt2_file_is_named(release, records):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in records:
            archive.writestr(name, "")
    with pytest.raises(fuseline.FuselineError, match=f".pt2 file from PyTorch {release}.*2.9 or newer"):
        fuseline.load(file.getvalue())
