"""Results have eager's strides for operands in any memory order, since `as_strided` and `reshape` can tell."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.aten import CheckedCalls
from torch.utils import _pytree as pytree

import fuseline
from fuseline import trace as t
from fuseline.ir import registry
from fuseline.trace import strides, views

pytestmark = pytest.mark.filterwarnings("ignore")
aten = torch.ops.aten

ON_IMAGES = {
    "roll": lambda x: [x.roll((1, 2), (2, 3)), x.roll(1, 1), x.roll(4, 2), x.roll(1), torch.fft.fftshift(x)],
    "joins": lambda x: [join([x, x]) for join in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)],
    "complex": lambda x: [z := torch.complex(x, x), torch.polar(x, x), z * z, z.roll(1, 2), z.conj_physical()],
    "slices": lambda x: [x.diff(), x.diff(prepend=x), F.glu(x), x.rot90(4)],
    "row-major": lambda x: [F.logsigmoid(x), F.rrelu(x), (x + 2).mvlgamma(1), x.renorm(2, 0, 1), x.bernoulli()],
    "norms": lambda x: F.rms_norm(x, [6]),
    "losses": lambda x: [
        loss(x, other, reduction="none")
        for loss in (F.mse_loss, F.huber_loss, F.kl_div, F.hinge_embedding_loss, F.binary_cross_entropy_with_logits)
        for other in (x, x.contiguous())
    ],
    "rsub": lambda x: torch.rsub(x, x.contiguous()),
    "pads": lambda x: [F.pad(x, [1] * 4, mode) for mode in ("constant", "reflect", "circular")],
    "signals": lambda x: [F.avg_pool1d(x[0].mT.contiguous().mT, 2), F.conv1d(x[0].mT, x[1].mT)],
    "volumes": lambda x: [F.avg_pool3d(torch.stack([x, x], 2), 2), F.conv3d(x, torch.ones(3, 2, 2, 2, 2))],
    "unbatched": lambda x: F.conv2d(x[0], x),
    "matrices": lambda x: torch.linalg.inv(x[..., :4] + 4 * torch.eye(4)),
    "quantile": lambda x: x.quantile(torch.tensor([0.25, 0.5]), 1),
}


def images():
    x = torch.rand(2, 3, 4, 6)
    return x, x.to(memory_format=torch.channels_last), x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)


@pytest.mark.parametrize("name", ON_IMAGES)
def test_strides_match_eager(name):
    for x in images():
        with torch.inference_mode(), CheckedCalls(positional=True, strides=True) as calls:
            ON_IMAGES[name](x)
        assert calls.checked


def assert_traced_strides(name, *args):
    """For the operators whose strides type inference does not state."""
    expected, found = getattr(aten, name)(*args), []

    def wrap(x):
        return views.wrap(t.constant(views.as_pairs(x.numpy())), x.stride(), x.is_complex())

    def function(_):
        found.append(registry.find(f"aten::{name}").lower(*pytree.tree_map_only(torch.Tensor, wrap, args)))
        return [t.constant(0)]

    t.trace_function(function, [])
    assert strides.agree(found[0].shape, found[0].strides, expected.stride())


@pytest.mark.parametrize(
    "equation", ["bhqd,bhkd->bqhk", "bhqd,bhkd->bhkq", "bhqd,bgqd->gbh", "bhqd,bhqd->dqhb", "...d,...d"]
)
def test_strides_of_an_einsum(equation):
    for x in images():
        assert_traced_strides("einsum", equation, [x, x])


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="other builds lay a transform out differently")
def test_strides_of_fourier_transforms():
    for x in images():
        assert_traced_strides("fft_rfft", x, None, 1)
        assert_traced_strides("fft_fftn", x, [5, 3], [0, 2])
        assert_traced_strides("fft_irfftn", torch.complex(x, x), None, [1, 2])
    for x in torch.rand(2, 32), torch.rand(32, 2).T:
        assert_traced_strides("stft", x, 8, 4, None, torch.ones(8), False, None, True)


def test_a_strided_view_of_a_roll_reads_memory_as_eager_does():
    def peek(x):
        return x.roll((1, 2), (2, 3)).as_strided((3, 4), (4, 1)) + 1

    for x in images()[:2]:
        assert torch.equal(fuseline.compile(peek, (x,), strict=True)(x), peek(x))


def shuffled(*shape, dtype=torch.float32):
    """With its axes in a random order in memory."""
    order = torch.randperm(len(shape))
    return torch.rand([shape[axis] for axis in order]).to(dtype).permute(order.argsort().tolist())


@pytest.mark.parametrize(
    "equation", ["ab,bc,cd->da", "dee,bb,b->db", "bea,ac,aed,ec->bdace", "ab,cb,ad->dc", "abc->ca", "abca->cab"]
)
def test_strides_of_an_einsum_of_any_number_of_operands(equation):
    sizes, terms = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 1}, equation.partition("->")[0].split(",")
    for _ in range(8):
        assert_traced_strides("einsum", equation, [shuffled(*map(sizes.get, term)) for term in terms])


def test_strides_of_kron_and_ldexp():
    for _ in range(8):
        assert_traced_strides("kron", shuffled(4, 2, 2), shuffled(1))
        for dtypes in itertools.product([torch.float32, torch.float64, torch.int32], [torch.float32, torch.int32]):
            assert_traced_strides("ldexp", shuffled(4, 3, 2, dtype=dtypes[0]), shuffled(3, 1, dtype=dtypes[1]))
        assert_traced_strides("ldexp", shuffled(1, 3, 1), shuffled(4, 3, 2))


@pytest.mark.parametrize(("dtype", "extra"), [(torch.float32, 0), (torch.float32, 1), (torch.float64, 0)])
def test_strides_of_a_transposed_convolution_of_volumes(dtype, extra):
    x, weight = torch.rand(2, 5, 5, 5, 4, dtype=dtype).movedim(-1, 1), torch.rand(4, 4, 2, 2, 2, dtype=dtype)
    assert_traced_strides("conv_transpose3d", x, weight, None, [1] * 3, [0] * 3, [extra] * 3, 1, [2] * 3)


def test_an_einsum_that_sums_nothing_is_a_view():
    def double_diagonal(x):
        torch.einsum("iji->ji", x).mul_(2)
        torch.einsum("ijk->ji", x).mul_(3)
        return x + 1

    x = torch.rand(3, 2, 3)
    model, copy = fuseline.compile(double_diagonal, (x.clone(),), strict=True), x.clone()
    assert torch.equal(model(x), double_diagonal(copy))
    assert torch.equal(x, copy)
