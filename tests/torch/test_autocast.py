"""CPU autocast, inside a model and around its call, against eager PyTorch and torch.jit."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.scripted import assert_same, reference_of, saved
from torch import nn

import fuseline
from fuseline.errors import FuselineError, InputError
from fuseline.ops.script import autocast_policies as policies

pytestmark = pytest.mark.filterwarnings("ignore")

HALF, BRAIN = torch.float16, torch.bfloat16
TOLERANCE = 4e-2


def within(dtype):
    """PyTorch's cache of cast weights ignores their dtype, so nested regions would fail with it."""
    return torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False)


def check_under(dtypes, model, oracle, *args):
    for dtype in dtypes:
        with torch.no_grad(), within(dtype):
            assert_same(model(*args), oracle(*args), TOLERANCE)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x)


class Regions(Plain):
    def forward(self, x):
        outside = self.layer(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = self.layer(x)
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=False):
                exact = self.layer(x)
            with torch.autocast("cpu", dtype=torch.float16):
                half = x @ x.T
            with torch.autocast("cuda", dtype=torch.float16, enabled=False):
                still = self.layer(x)
            derived = y.exp(), y.softmax(1), y * 2, F.mse_loss(y, x), torch.einsum("ij,kj->ik", x, x)
        return outside, y, exact, half, still, derived, y + y


@pytest.mark.parametrize("frozen", [False, True])
def test_scripted_regions_follow_torch_jit(frozen):
    module = torch.jit.script(Regions().eval())
    archive = saved(torch.jit.freeze(module) if frozen else module)
    model = fuseline.load(archive, strict=True)
    check_under([None, HALF, None], model, lambda x: reference_of(archive)(x), torch.randn(2, 8))


def test_a_region_reaches_through_calls_that_the_host_runs(capsys):
    class Talkative(Plain):
        def forward(self, x):
            print("called")
            for _ in range(x.size(0) * 2):
                x = self.layer(x)
            return x

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Talkative()

        def forward(self, x):
            with torch.cpu.amp.autocast():
                y = self.inner(x)
            return y, self.inner(x)

    archive = saved(Outer())
    check_under([None], fuseline.load(archive, strict=True), reference_of(archive), torch.randn(1, 8))


def test_a_script_can_ask_whether_autocast_is_on():
    def asks(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            inside = torch.is_autocast_cpu_enabled()
        return x + 1, inside, torch.is_autocast_cpu_enabled()

    check_under([None, BRAIN], fuseline.load(saved(asks)), asks, torch.ones(2))


def test_a_region_that_depends_on_an_argument_is_refused():
    def undecided(x, enabled: bool):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=enabled):
            return x @ x

    with pytest.raises(FuselineError, match="must be constants"):
        fuseline.load(saved(undecided))(torch.ones(2, 2), True)


def test_a_saved_script_keeps_its_regions_and_follows_the_caller(tmp_path):
    x = torch.randn(2, 8)
    for module in Plain(), Regions():
        archive, path = saved(module), tmp_path / f"{type(module).__name__}.fsl"
        model, reference = fuseline.load(archive), reference_of(archive)
        check_under([None, BRAIN], model, reference, x)
        model.save(path)
        check_under([None, BRAIN, None], fuseline.load(path), reference, x)


def test_a_fused_encoder_layer_follows_the_caller():
    archive = saved(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval())
    check_under([BRAIN], fuseline.load(archive, strict=True), reference_of(archive), torch.randn(2, 3, 4))


def test_arrays_are_not_autocast():
    model, x = fuseline.load(saved(Plain())), torch.randn(2, 8)
    with within(BRAIN):
        assert model(x).dtype == BRAIN
        assert model(x.numpy()).dtype == "float32"


def test_a_capture_gives_each_call_its_own_dtype(tmp_path):
    module, x = Regions(), torch.randn(2, 8)
    with within(BRAIN):
        model = fuseline.compile(module, (x,), strict=True)
    check_under([None, BRAIN], model, module, x)
    model.save(tmp_path / "model.fsl")
    reloaded = fuseline.load(tmp_path / "model.fsl")
    check_under([BRAIN, None], reloaded, module, x)
    with within(HALF), pytest.raises(InputError, match="under float16 autocast"):
        reloaded(x)
    check_under([HALF], model, module, x)


def test_an_exported_program_keeps_its_regions_and_follows_the_caller():
    module, x, file = Regions(), torch.randn(2, 8), io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    check_under([None, HALF], fuseline.load(file.getvalue(), strict=True), module, x)


def test_the_backend_follows_autocast():
    module = Regions()
    check_under([None, HALF], torch.compile(module, backend="fuseline"), module, torch.randn(2, 8))


def test_a_region_reaches_inside_an_operator_that_falls_back():
    def inverse(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.linalg.pinv(x)

    x = torch.eye(3) * 2
    check_under([None], fuseline.compile(inverse, (x,)), inverse, x)


def test_operators_built_from_others_get_the_dtypes_of_eager():
    class Composites(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.GRU(4, 4), nn.RNN(4, 4), nn.LSTMCell(4, 4), nn.LSTM(4, 4)])

        def forward(self, x):
            low, (gru, rnn, cell, lstm) = x.bfloat16(), self.layers
            return (
                [gru(x), gru(low), rnn(x), cell(x[0]), cell(low[0]), lstm(low)],
                [F.pad(low, (1, 1), mode) for mode in ("reflect", "replicate", "constant")],
                [torch.einsum(f"ij,kj->{kept}", x[0], low[0]) for kept in ("ik", "ikj")],
                [torch.einsum("...j,...j", x, x), torch.einsum("ij,kj", x[0, :, :1], x[0, :, :1])],
                torch.einsum("ij,jk,k->ik", x[0], x[0], x[0, 0]),
                [torch.tensordot(x, x, axes) for axes in (2, 3)],
                [torch.inner(x, x), torch.inner(x[0, 0], x[0, 0]), torch.linalg.multi_dot([x[0], x[1], x[2]])],
                [torch.matrix_power(x[0], n) for n in (1, 2)],
                [low.index_copy(0, torch.tensor([1]), x[:1]), low.prod(), x.double() @ x.double()],
            )

    module, x = Composites(), torch.rand(4, 4, 4) / 2
    with within(BRAIN):
        check_under([BRAIN], fuseline.compile(module, (x,), strict=True), module, x)


def test_results_of_several_precisions_are_refused():
    with within(BRAIN), pytest.raises(FuselineError, match="LSTM with projections"):
        fuseline.compile(nn.LSTM(4, 4, proj_size=2), (x := torch.randn(2, 1, 4),))(x)


def test_every_rule_of_the_dispatcher_is_known():
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    theirs = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if has_rule(name, "AutocastCPU")}
    # Of `_convolution` only an overload that nothing calls any more has a rule.
    missing = {kind for kind in theirs if kind.startswith("aten::")} - policies.DISPATCHER_RULES.keys()
    assert missing == {"aten::cat", "aten::stack", "aten::_convolution"}


def test_the_rules_for_scripts_are_those_of_torch_jit():
    inserted = {"aten::_autocast_to_reduced_precision": set(), "aten::_autocast_to_full_precision": set()}
    for schema in torch._C._jit_get_all_schemas():
        takes_tensor = any(str(argument.type) == "Tensor" for argument in schema.arguments)
        if not takes_tensor or schema.name in (*inserted, "aten::binary_cross_entropy") or "aten::" not in schema.name:
            continue
        graph = torch._C.Graph()
        inputs = [graph.insertConstant(None) if x.name == "dtype" else graph.addInput() for x in schema.arguments]
        for value, argument in zip(inputs, schema.arguments, strict=True):
            if argument.name != "dtype":
                value.setType(argument.type)
        graph.insertNode(graph.create(schema.name, inputs, len(schema.returns)))
        with within(BRAIN):
            torch._C._jit_pass_autocast(graph)
        for kind in inserted.keys() & {node.kind() for node in graph.nodes()}:
            inserted[kind].add(schema.name)
    assert list(inserted.values()) == [policies.SCRIPT_LOWER, policies.SCRIPT_FLOAT32]
