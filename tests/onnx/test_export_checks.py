"""An exported file gives the model's own result or fails, whatever tool has been over it."""

import io

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from support.onnx_models import assert_same, floats, run_oracle, session
from support.scripted import saved

import fuseline
from fuseline import cli

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def prune(graph):
    """Removes the nodes that no output needs, and gives the names that the rest use."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.insert(0, node)
            needed.update(node.input, *(prune(x.g) for x in node.attribute if x.HasField("g")))
    graph.ClearField("node")
    graph.node.extend(kept)
    return needed


def check_file(path, function, good, bad):
    """Cut down to its last output and pruned, on onnxruntime with every optimisation and on Fuseline."""
    model = onnx.load(path)
    del model.graph.output[:-1]
    prune(model.graph)
    oracle, ours = session(model), fuseline.load(model.SerializeToString(), strict=True)
    for x in (floats(*x) if isinstance(x, tuple) else x for x in good):
        expected = function(torch.from_numpy(x))
        expected = [(expected[-1] if isinstance(expected, tuple) else expected).detach().numpy()]
        assert_same(run_oracle(oracle, [x]), expected)
        assert_same(ours(x), expected)
    for x in (floats(*x) if isinstance(x, tuple) else x for x in bad):
        with pytest.raises((Fail, InvalidArgument), match="check: "):
            run_oracle(oracle, [x])
        with pytest.raises(fuseline.FuselineError, match="check: "):
            ours(x)


def export_captured(function, path, shape, opset=None, axes=("rows", "columns")):
    x = torch.from_numpy(floats(*shape))
    dynamic = {0: {axis: name for axis, name in enumerate(axes) if name}}
    fuseline.compile(function, (x,)).export_onnx(path, (x,), opset, dynamic)


def scaled(x):
    return x * 2 if x.shape[0] <= 128 else x * 3


@pytest.mark.parametrize("opset", [9, 18])
def test_a_branch_on_a_large_size_is_checked(path, opset):
    def function(x):
        return x.sum(), scaled(x)

    export_captured(function, path, (4, 2), opset)
    check_file(path, function, [(1, 1), (0, 2), (128, 3)], [(129, 2)])


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x + 1 if x.shape[0] == 100 else x - 1, [(99, 2), (101, 2)], [(100, 2)]),
        (lambda x: x + 1 if x.numel() > 1000 else x - 1, [(10, 100)], [(40, 40)]),
        (lambda x: x + 1 if x.shape[0] / x.shape[1] > 70.5 else x - 1, [(141, 2)], [(142, 2)]),
        (lambda x: x.sum(0) if x.shape[0] else x.sum(0) - 1, [(1, 2)], [(0, 2)]),
        (lambda x: x * 3 if x.shape[0] == 1 and x.shape[1] > 99 else x * 2, [(1, 99), (2, 100), (1, 1)], [(1, 100)]),
    ],
    ids=["one size", "a product", "a ratio", "emptiness", "behind a short cut"],
)
def test_every_guard_of_a_capture_is_checked(path, function, good, bad):
    export_captured(function, path, (4, 2))
    check_file(path, function, good, bad)


def test_guards_that_always_hold_cost_nothing(path):
    layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU())
    export_captured(layers, path, (2, 5, 3))
    assert not any(node.name.startswith("check") for node in onnx.load(path).graph.node)


def test_checks_add_no_kernel_when_the_file_is_read_back(path, capsys):
    layer, summaries = torch.nn.Linear(80, 80), []
    for function in lambda x: layer(x) * 2, lambda x: scaled(layer(x)):
        export_captured(function, path, (4, 80), axes=["rows"])
        assert cli.main(["explain", str(path)]) == 0
        summaries.append([line for line in capsys.readouterr().out.splitlines() if "kernel" in line])
    assert summaries[0] == summaries[1] != []


class Scaled(torch.nn.Module):
    def forward(self, x):
        return scaled(x)


@pytest.mark.parametrize(
    ("rows", "bad"),
    [(torch.export.Dim.AUTO, [130]), (torch.export.Dim("n", min=4, max=100), [3, 101])],
    ids=["guard", "range"],
)
def test_an_exported_programs_conditions_are_checked(path, rows, bad):
    x, stream = torch.ones(8, 2), io.BytesIO()
    program = torch.export.export(Scaled(), (x,), dynamic_shapes=({0: rows},))
    torch.export.save(program, stream)
    model = fuseline.load(stream.getvalue())
    model.export_onnx(path, (x,), dynamic={0: {0: "rows"}})
    check_file(path, scaled, [(4, 2), (100, 2)], [(size, 2) for size in bad])
    for size in bad:
        with pytest.raises(fuseline.FuselineError, match="exported for"):
            model(floats(size, 2))


def test_a_derived_size_is_checked(path):
    x, stream = torch.ones(8, 2), io.BytesIO()
    rows = 2 * torch.export.Dim("half", max=50)
    torch.export.save(torch.export.export(Scaled(), (x,), dynamic_shapes=({0: rows},)), stream)
    model = fuseline.load(stream.getvalue())
    for size in 7, 130:
        with pytest.raises(fuseline.FuselineError, match="exported for"):
            model(floats(size, 2))
    model.export_onnx(path, (x,), dynamic={0: {0: "rows"}})
    check_file(path, scaled, [(4, 2), (100, 2)], [(7, 2), (130, 2)])


def test_a_compiled_programs_range_is_checked(path):
    x = torch.ones(8, 2)
    program = torch.export.export(Scaled(), (x,), dynamic_shapes=({0: torch.export.Dim("n", max=128)},))
    model = fuseline.compile(program, (x,))
    with pytest.raises(fuseline.FuselineError):
        model(torch.ones(129, 2))
    model.export_onnx(path, (x,), dynamic={0: {0: "rows"}})
    check_file(path, scaled, [(128, 2)], [(129, 2)])


class Emptiness(torch.nn.Module):
    def forward(self, x):
        return x.sum(0) if x.size(0) > 0 else x.sum(0) - 1


def test_a_scripts_branch_on_emptiness_stays(path):
    fuseline.load(saved(Emptiness())).export_onnx(path, floats(3, 2), dynamic={0: {0: "rows"}})
    check_file(path, Emptiness(), [(3, 2), (0, 2)], [])


class Nested(torch.nn.Module):
    """Its checks are in a branch that has no result, in a loop that carries one value and stacks another."""

    def forward(self, x):
        y, steps = x[0], []
        for step in range(x.size(0)):
            if bool(x[step, 0] > 10):
                torch._assert(x[step, 1] > 0, "a large row must be positive")
            y = y + x[step]
            steps.append(y)
        return y, torch.stack(steps)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_check_inside_a_loop_and_a_branch_stays(path, opset):
    fuseline.load(saved(Nested())).export_onnx(path, floats(3, 2), opset, {0: {0: "rows"}})
    assert "Loop" in {node.op_type for node in onnx.load(path).graph.node}
    good, bad = (np.float32([[1, -1], [20, sign], [2, 2]]) for sign in (1, -1))
    check_file(path, Nested(), [good, (5, 2)], [bad])


@pytest.mark.parametrize(
    ("short_cut", "x"), [(lambda x: x.clamp(-10, 10), torch.ones(4, 3)), (lambda x: x * x, torch.ones(4, 3).long())]
)
def test_a_short_cut_that_agrees_only_on_plain_values_is_refused(path, short_cut, x):
    model = fuseline.compile(lambda x: short_cut(x) if x.shape[0] == 1 else x + 0, (x,))
    with pytest.raises(fuseline.FuselineError, match="does not hold at size 1"):
        model.export_onnx(path, (x,), dynamic={0: {0: "rows"}})


class Filter(torch.nn.Module):
    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * 2)


def test_a_fourier_transform_is_exported_for_every_length(path):
    fuseline.load(saved(Filter())).export_onnx(path, floats(2, 100), dynamic={0: {1: "length"}})
    check_file(path, Filter(), [(2, 30), (2, 600)], [])


class Algebra(torch.nn.Module):
    def forward(self, x):
        a = x @ x.mT + torch.eye(3)
        parts = torch.linalg.solve(a, x), torch.linalg.cholesky(a), torch.cdist(x, x + 1), torch.lgamma(a), x.erfc()
        return torch.cat([*parts, torch.linalg.solve_triangular(a, x, upper=False)], -1)


def test_what_has_a_kernel_of_its_own_is_exported_by_its_definition(path):
    fuseline.load(saved(Algebra())).export_onnx(path, floats(2, 3, 4), dynamic={0: {0: "batch"}})
    x = floats(5, 3, 4)
    (actual,) = session(onnx.load(path)).run(None, {"x": x})
    np.testing.assert_allclose(actual, Algebra()(torch.from_numpy(x)), rtol=1e-3, atol=1e-4)
