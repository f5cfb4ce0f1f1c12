"""What a library computes, for each kind of model, and what it refuses."""

import io

import numpy as np
import pytest
import torch
from onnx import helper
from support import libraries
from support.extending import Net, Recurrent
from support.libraries import Model, compile_model, needs, run, shared_library
from support.onnx_models import assert_same, declare, floats, make_model, node, run_oracle, session
from support.scripted import saved
from support.seeded import RNG, normal

import fuseline
from fuseline import ir
from fuseline.target import host_levels

pytestmark = needs("cc")


def check_onnx(model, folder, calls, *options):
    oracle = session(model)
    library = Model(shared_library(model, folder, *options), len(model.graph.input), len(model.graph.output))
    for arrays in calls:
        assert_same(library(*arrays), run_oracle(oracle, arrays))
    return library


@torch.no_grad()
def check_module(module, library, *calls):
    for arrays in calls:
        expected = module(*map(torch.from_numpy, arrays))
        expected = expected if isinstance(expected, tuple) else [expected]
        assert_same(library(*arrays), [np.asarray(x) for x in expected])


def script(module, folder, *options, inputs=1, outputs=1):
    return Model(shared_library(saved(module), folder, *options), inputs, outputs)


# Sizes


def test_embed_c_runs_sizes_that_were_not_compiled_for(tmp_path):
    nodes = [
        node("Conv", ["x", "w"], ["h"], strides=[2, 2]),
        node("Relu", ["h"], ["r"]),
        node("Conv", ["r", "v"], ["y"]),
    ]
    inputs = [declare("x", np.float32, ["batch", 3, "height", "width"])]
    model = make_model(nodes, inputs, ["y"], w=floats(32, 3, 3, 3), v=floats(32, 32, 3, 3))
    program, oracle = libraries.program(model, tmp_path), session(model)
    for shape in (1, 3, 7, 7), (5, 3, 31, 18), (1, 3, 7, 200), (2, 3, 400, 390):
        assert_same(libraries.call_embed([program], x := floats(*shape)), [run_oracle(oracle, [x])[0].ravel()])
    with pytest.raises(AssertionError, match=r"input 'x' does not fit the model: with height=5, onnx::Conv .*needs"):
        libraries.call_embed([program], floats(1, 3, 5, 9))


def test_sizes_of_one_and_zero_broadcast(tmp_path):
    inputs = [declare("a", np.float32, ["n", "k"]), declare("b", np.float32, ["m", "k"])]
    model = make_model([node("Add", ["a", "b"], ["y"])], inputs, ["y"])
    sizes = (1, 1, 1), (3, 3, 5), (1, 4, 2), (4, 1, 1), (0, 0, 3), (2, 2, 0), (0, 1, 2)
    library = check_onnx(model, tmp_path, [(floats(n, k), floats(m, k, seed=1)) for n, m, k in sizes])
    with pytest.raises(ValueError, match=r"input 'b' has size 3 on axis 0, .* agree with 'a'"):
        library(floats(2, 5), floats(3, 5))


class Branches(torch.nn.Module):
    def forward(self, x):
        if x.size(0) > 100:
            return x.sum(0)
        if x.size(1) == 77:
            raise ValueError("not 77")
        return x.squeeze() * 2 if x.size(1) % 4 == 3 else x + 1


def test_each_side_of_a_test_of_sizes_has_code(tmp_path):
    library = script(Branches(), tmp_path, "--shape", "1x8", "--max-batch", 200, "--max-seq", 80)
    check_module(Branches(), library, *([floats(n, k)] for n in (1, 2, 100, 101, 200) for k in (1, 3, 8, 79, 80)))
    for shape, message in ((2, 77), "input 'x' has size 77|x_1=77"), ((201, 3), "size 201 on axis 0.*batch <= 200"):
        with pytest.raises(ValueError, match=message):
            library(floats(*shape))


def test_a_size_that_is_neither_named_nor_bounded_is_fixed(tmp_path):
    library = script(torch.nn.Linear(6, 2), tmp_path, "--shape", "3x6", "--max-seq", 4)
    with pytest.raises(ValueError, match=r"has size 2 on axis 0, but the model takes float32\[3, 6\]"):
        library(floats(2, 6))


def test_sizes_from_the_elements_of_an_input(tmp_path):
    nodes = [node("TopK", ["x", "k"], ["top", "places"]), node("NonZero", ["places"], ["where"])]
    model = make_model(nodes, [declare("x", np.float32, ["n"]), declare("k", np.int64, [1])], ["top", "where"])
    library = check_onnx(
        model, tmp_path, [(floats(n), np.int64([k])) for n, k in ((9, 1), (50, 7), (40, 40))], "k=[2]", "--shape", "n=8"
    )
    with pytest.raises(ValueError, match="'k'"):
        library(floats(3), np.int64([4]))


def test_a_value_that_was_compiled_in_is_named(tmp_path):
    inputs = [declare("x", np.float32, [2, 3]), declare("axes", np.int64, [1])]
    model = make_model([node("ReduceSum", ["x", "axes"], ["y"])], inputs, ["y"])
    library = check_onnx(model, tmp_path, [(floats(2, 3), np.int64([1]))], "axes=[1]")
    with pytest.raises(ValueError, match=r"input 'axes' must be \[1\]"):
        library(floats(2, 3), np.int64([0]))


@pytest.mark.slow
def test_a_size_with_too_many_cases_gets_code_that_assumes_nothing(tmp_path):
    model = make_model([node("DFT", ["x"], ["y"], axis=1)], [declare("x", np.float32, [2, "length", 1])], ["y"])
    library = Model(shared_library(model, tmp_path))
    for x in (floats(2, length, 1) for length in (1, 12, 128, 777)):
        spectrum = np.fft.fft(x.astype(np.float64), axis=1)
        assert_same(library(x), [spectrum.view(np.float64).astype(np.float32)])


def test_a_size_that_cannot_stay_dynamic_is_fixed_with_a_warning(tmp_path, capsys):
    inputs = [declare("x", np.float32, ["batch", "depth", 4]), declare("w", np.float32, [2, "depth", 3])]
    calls = [(floats(batch, 5, 4), floats(2, 5, 3)) for batch in (1, 5)]
    library = check_onnx(
        make_model([node("Conv", ["x", "w"], ["y"])], inputs, ["y"]), tmp_path, calls, "--shape", "x=5x5x4"
    )
    assert "depth is fixed at 5, since onnx::Conv" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"input 'x' has size 6 on axis 1, but the model takes float32\[batch, 5, 4\]"):
        library(floats(2, 6, 4), floats(2, 6, 3))


def test_an_optional_input_is_there_if_the_example_has_it(tmp_path):
    port = helper.make_value_info("x", helper.make_optional_type_proto(helper.make_tensor_type_proto(1, [2])))
    model = make_model([node("OptionalHasElement", ["x"], ["y"])], [port], ["y"])
    for options, arrays in ((), ()), (("x=[1,2]",), (floats(2),)):
        (folder := tmp_path / str(len(arrays))).mkdir()
        assert Model(shared_library(model, folder, *options), len(arrays))(*arrays) == [bool(arrays)]


def test_an_output_that_is_too_large_is_a_status(tmp_path):
    model = make_model([node("ConstantOfShape", ["shape"], ["y"])], [declare("shape", np.int64, [2])], ["y"])
    library = Model(shared_library(model, tmp_path, "shape=[2,3]"))
    for size in 2**24, 2**32, 2**47:
        with pytest.raises(ValueError, match="cannot allocate"):
            library(np.int64([size, size]))
    assert_same(library(np.int64([4, 1])), [np.zeros((4, 1), np.float32)])


# Weights


def products():
    """Every packing: floats, Winograd's of both kinds, bytes that are modest or not, and blocks of 4 bits."""
    nodes = [
        node("Conv", ["x", "w"], ["floats"], pads=[1] * 4),
        node("ConvInteger", ["bytes", "filters"], ["filtered"], pads=[1] * 4),
        node("MatMulInteger", ["rows", "modest"], ["small"]),
        node("MatMulInteger", ["rows", "wild"], ["large"]),
        node("MatMul", ["a", "m"], ["product"]),
        node(
            "MatMulNBits", ["a", "b", "scales"], ["blocks"], domain="com.microsoft", K=512, N=200, bits=4, block_size=32
        ),
    ]
    weights = {
        "w": floats(64, 64, 3, 3),
        "filters": RNG.integers(-60, 60, (72, 64, 3, 3), np.int8),
        "modest": (floats(510, 300) * 22).astype(np.int8),
        "wild": RNG.integers(-128, 128, (510, 300), np.int8),
        "m": floats(512, 301),
        "b": RNG.integers(0, 256, (200, 16, 16), np.uint8),
        "scales": floats(3200),
    }
    image, sparse = (1, 64, 28, 28), np.uint8(np.arange(510) % 2)  # onnxruntime's own sums of bytes can saturate.
    arrays = (
        floats(*image),
        RNG.integers(0, 256, image, np.uint8),
        RNG.integers(0, 256, (9, 510), np.uint8) * sparse,
        floats(9, 512),
    )
    inputs = [declare(name, x.dtype, x.shape) for name, x in zip(("x", "bytes", "rows", "a"), arrays, strict=True)]
    model = make_model(nodes, inputs, [each.output[0] for each in nodes], **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, arrays


def test_every_level_runs_from_one_copy_of_the_weights(tmp_path, monkeypatch):
    model, arrays = products()
    path, expected = shared_library(model, tmp_path, target=None), run_oracle(session(model), arrays)
    for level in host_levels():
        monkeypatch.setenv("FUSELINE_CPU", level)
        assert_same(Model(path, len(arrays), len(expected))(*arrays), expected)
    sections = dict(line.split()[:2] for line in run("size", "-A", tmp_path / "model.o").decode().splitlines() if line)
    stored = next(int(size) for name, size in sections.items() if name.endswith(".weights"))
    assert stored < 1.1 * (model.ByteSize() + 4 * 16 * 64 * 64)


def test_a_large_table_is_read_where_it_lies(tmp_path):
    model = make_model(
        [node("Gather", ["t", "ids"], ["y"])], [declare("ids", np.int64, ["n"])], ["y"], t=floats(9000, 64)
    )
    check_onnx(model, tmp_path, [[np.int64([8999, 0, -2])]])


# Formats


def exported(module, x):
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def through_fsl(model, folder, *calls):
    for x in calls:
        model(x)
    model.save(folder / "saved.fsl")
    return folder / "saved.fsl"


def negate_results(graph):
    graph.outputs = [graph.append(ir.Node("aten::neg", graph.outputs, [graph.outputs[0].type])).output]


@pytest.mark.parametrize(
    "kind", ["traced", "fsl", "passes", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pt2", "captures"))]
)
def test_formats_of_pytorch(kind, tmp_path):
    module, x = Net().eval().requires_grad_(False), torch.randn(2, 3, 8, 8)
    traced = saved(torch.jit.trace(module, x))
    file = {
        "traced": lambda: traced,
        "pt2": lambda: exported(module, x),
        "fsl": lambda: through_fsl(fuseline.load(traced), tmp_path),
        "passes": lambda: through_fsl(fuseline.load(traced, passes=[negate_results]), tmp_path, x),
        "captures": lambda: through_fsl(fuseline.compile(module, (x,)), tmp_path, x, x[:1], torch.cat([x, x])),
    }[kind]()
    options = {"pt2": (), "traced": ("--max-batch", 4)}.get(kind, ("--shape", "2x3x8x8", "--max-batch", 4))
    library, batches = Model(shared_library(file, tmp_path, *options)), [2] if kind == "passes" else [1, 2, 4]
    oracle = (lambda x: -module(x)) if kind == "passes" else module
    check_module(oracle, library, *([floats(batch, 3, 8, 8)] for batch in batches))


def test_ir_text(tmp_path):
    text = b"graph(%x : Float(2, 3)):\n  %y : Tensor = aten::tanh(%x)\n  return (%y)\n"
    check_module(torch.tanh, Model(shared_library(text, tmp_path)), [floats(2, 3)])


def test_int8_precision(tmp_path):
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], [declare("x", np.float32, ["n", 512])], ["y"], w=floats(512, 512)
    )
    library, x = Model(shared_library(model, tmp_path, "--precision", "int8")), floats(7, 512)
    assert_same(library(x), [fuseline.load(model.SerializeToString(), precision="int8")(x)], 1e-6)
    assert (tmp_path / "model.o").stat().st_size < model.ByteSize() / 2


class Options(torch.nn.Module):
    def forward(self, x, gain: float, steps: int = 2):
        return {"scaled": x * gain, "sizes": (x.size(0) * steps, x.sum().item())}


def add_one(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return output + 1


def test_numbers_containers_and_hooks(tmp_path):
    library, x = script(Options(), tmp_path, "gain=0.5", "--shape", "x=n", outputs=3), floats(5)
    assert_same(library(x), [x / 2, np.int64(10), np.float64(x.sum())])
    assert "'gain' = 0.5" in (tmp_path / "model.h").read_text()
    (hooked := torch.nn.Tanh()).register_forward_hook(add_one)
    (tmp_path / "hooked").mkdir()
    check_module(hooked, script(hooked, tmp_path / "hooked", "--shape", "5"), [x])


def test_random_numbers(tmp_path):
    nodes = [node("RandomUniformLike", ["x"], ["free"]), node("RandomUniformLike", ["x"], ["seeded"], seed=3.0)]
    path = shared_library(make_model(nodes, [declare("x", np.float32, [4000])], ["free", "seeded"]), tmp_path)
    first, second = ([library(floats(4000)) for _ in range(2)] for library in (Model(path, 1, 2), Model(path, 1, 2)))
    assert [np.array_equal(a, b) for a, b in zip(first[1], second[1], strict=True)] == [False, True]
    assert np.abs(np.corrcoef([*first[0], *first[1]]) - np.eye(4)).max() < 0.1
    assert abs(np.mean(first) - 0.5) < 0.02


# State


class Streaming(torch.nn.Module):
    """Its state starts empty, grows, is reset when the batch changes, and has a count that decides a late branch."""

    def __init__(self):
        super().__init__()
        self.past, self.batch, self.calls = torch.zeros(0), 0, 0

    def forward(self, x):
        if self.batch != x.size(0):
            self.past, self.batch = torch.zeros(x.size(0), 0), x.size(0)
        self.past = torch.cat([self.past, x], 1)
        self.calls += 1
        return self.past * 2 if self.calls > 40 else self.past


def test_state_that_changes_its_shape(tmp_path):
    library = script(Streaming(), tmp_path, "--shape", "batchx2")
    check_module(Streaming(), library, *([normal(batch, 2)] for batch in [1, 1, 1, 3, 3, 1, 2] + [4] * 40))


def test_each_handle_has_its_own_state(tmp_path):
    first, second = (module := Recurrent()), Recurrent()
    second.load_state_dict(first.state_dict())
    outputs = len(result) if isinstance(result := Recurrent()(torch.zeros(1, 4)), tuple) else 1
    handles = script(module, tmp_path, "--shape", "stepsx4", outputs=outputs), Model(tmp_path / "model.so", 1, outputs)
    for steps in 3, 1, 5, 2:
        for reference, handle in zip((first, second), handles, strict=True):
            check_module(reference, handle, [normal(steps, 4)])


class Ring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.arange(12.0).reshape(4, 3))
        self.register_buffer("place", torch.tensor(0))

    def forward(self, x):
        self.rows[int(self.place) % 4] = x
        self.place += 1
        return self.rows.cumsum(0)


def test_a_buffer_that_is_written_at_a_moving_place(tmp_path):
    check_module(Ring(), script(Ring(), tmp_path, "--shape", "3"), *([normal(3)] for _ in range(9)))


class Reshapes(torch.nn.Module):
    """The write reaches `kept` only if its strides make the reshape a view."""

    def __init__(self, kind):
        super().__init__()
        self.kept, self.kind = torch.ones(3, 4).t(), kind

    def forward(self, x):
        self.kept.reshape(-1).add_(1)
        result, y = self.kept + 0, x * 2
        self.kept = [y.t(), y[:, :2], y[:, ::2]][self.kind]
        return result


@pytest.mark.parametrize("kind", range(3), ids=["transposed", "with gaps", "evenly spaced"])
def test_state_keeps_its_strides(kind, tmp_path):
    library = script(Reshapes(kind), tmp_path, "--shape", "batchx4")
    check_module(Reshapes(kind), library, *([normal(batch, 4)] for batch in (3, 3, 1, 1, 2, 2)))


# Operators of the user's own

TWICE = """
#include "model.h"
int32_t my_twice(const fsl_tensor *inputs, fsl_tensor *outputs) {
  const float *x = inputs[0].data;
  for (int64_t n = 0; n < inputs[0].shape[0]; n++) ((float *)outputs[0].data)[n] = 2 * x[n];
  return x[0] < 0 ? 7 : 0;
}
"""


def custom(*kinds):
    nodes = [node(kind, [f"x{n}"], [f"x{n + 1}"], domain="my") for n, kind in enumerate(kinds)]
    model = make_model(nodes, [declare("x0", np.float32, [3])], [f"x{len(kinds)}"])
    model.opset_import.append(helper.make_opsetid("my", 1))
    model.graph.output[0].CopyFrom(declare(f"x{len(kinds)}", np.float32, [3]))
    return model


def test_a_c_operator_becomes_a_symbol(tmp_path):
    shared_library(make_model([node("Neg", ["x"], ["y"])], [declare("x", np.float32, [1])], ["y"]), tmp_path)
    (tmp_path / "twice.c").write_text(TWICE)
    run("cc", "-shared", "-fPIC", "twice.c", "-o", "twice.so", cwd=tmp_path)
    (tmp_path / "own.py").write_text(
        f"import ctypes\noperators = {{'my::Twice': ctypes.CDLL({str(tmp_path / 'twice.so')!r}).my_twice}}"
    )
    library = Model(shared_library(custom("Twice"), tmp_path, "--operators", tmp_path / "own.py", sources=["twice.c"]))
    assert_same(library(np.float32([1, 2, 3])), [np.float32([2, 4, 6])])
    assert "my_twice, for 'my::Twice'" in (tmp_path / "model.h").read_text()
    with pytest.raises(ValueError, match=r"my::Twice.* failed with status 7"):
        library(np.float32([-1, 2, 3]))


# Refusals


def refusal(model, folder, capsys, *options):
    (folder / "model.o").write_text("old")
    assert compile_model(model, folder / "model.o", *options) == 1
    assert (folder / "model.o").read_text() == "old"
    assert not list(folder.glob("model.h*")) and not list(folder.glob("*.tmp"))
    return capsys.readouterr().err


class Talks(torch.nn.Module):
    def forward(self, x):
        y = torch.special.zeta(x, x)
        print(y)
        return torch.linalg.eigvalsh(y), str(x.size(0)) + " rows"


def test_every_reason_is_given_at_once(tmp_path, capsys):
    message = refusal(saved(Talks()), tmp_path, capsys, "--shape", "3x3")
    for reason in "aten::special_zeta", "prim::Print", "aten::linalg_eigvalsh", "output 'output.1' is a str":
        assert message.count(reason) == 1, message


def test_operators_that_are_unknown_or_in_python(tmp_path, capsys):
    (tmp_path / "own.py").write_text("operators = {'my::B': abs, 'my::D': abs}")
    message = refusal(custom(*"ABCD"), tmp_path, capsys, "--operators", tmp_path / "own.py")
    for reason in "my::A", "my::B is a Python function", "my::C", "my::D is a Python function":
        assert reason in message


def test_strings_and_sequences(tmp_path, capsys):
    nodes = [node("SplitToSequence", ["x"], ["parts"]), node("Identity", ["words"], ["same"])]
    inputs = [declare("x", np.float32, [4]), declare("words", object, [2])]
    model = make_model(nodes, inputs, [helper.make_tensor_sequence_value_info("parts", 1, None), "same"])
    message = refusal(model, tmp_path, capsys)
    assert "input 'words' is text" in message and "output 'parts' is a sequence" in message


class Aliases(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.zeros(3), torch.ones(3)

    def forward(self, x):
        self.a += x
        result = self.b.clone()
        self.b = self.a
        return result


class Deepens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = [torch.zeros(3)]

    def forward(self, x):
        self.kept = self.kept + [x]  # noqa: RUF005  (TorchScript has no starred expressions.)
        return self.kept[0] + x


@pytest.mark.parametrize(
    ("module", "reason"), [(Aliases, "shares memory"), (Deepens, "other code for each state that the module can be in")]
)
def test_state_that_a_handle_cannot_hold(module, reason, tmp_path, capsys):
    assert reason in refusal(saved(module()), tmp_path, capsys, "--shape", "3")
