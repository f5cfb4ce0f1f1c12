"""`model.prepare`, and an `InferenceSession` that compiles as it is made."""

import numpy as np
import pytest
import torch
from support.onnx_models import assert_same, run_oracle, session
from support.scripted import saved
from support.small_models import Dense, from_text, random

import fuseline
from fuseline import onnxruntime as ort
from fuseline.errors import InputError
from fuseline.runtime.model import session_of


def compilations_after(model, *inputs):
    """Those that a call adds, and its result."""
    before, result = model.stats.compilations, model(*inputs)
    return model.stats.compilations - before, result


@pytest.mark.parametrize("how", ["made up", "by position", "by name"])
def test_an_onnx_model_is_compiled_before_its_first_call(how):
    model, (x, bias) = fuseline.load((dense := Dense()).data), dense.inputs(3)
    inputs, named = {"made up": ((), {}), "by position": ((x, bias), {}), "by name": ((x,), {"bias": bias})}[how]
    assert model.prepare(*inputs, **named) is None
    assert (compiled := model.stats.compilations) >= 1
    assert dense.check(model, 9) == compiled


def test_a_saved_model_is_linked_without_reading_its_graph(tmp_path):
    (dense := Dense()).check(original := fuseline.load(dense.data))
    original.save(tmp_path / "model.fsl")
    for inputs in (), dense.inputs():
        model = fuseline.load(tmp_path / "model.fsl")
        model.prepare(*inputs)
        assert model._function.versions and "stored code" in repr(model)
        assert dense.check(model) == 0


def test_made_up_inputs_respect_bounds():
    proto = from_text("g (float[batch, seq] x) => (float[batch, seq] y) { y = Softmax(x) }")
    model = fuseline.load(proto.SerializeToString(), bounds={"batch": 1, "seq": 8})
    model.prepare()
    assert compilations_after(model, random(1, 5))[0] == 0


def test_a_graph_of_several_partitions_is_compiled_for_any_size():
    text = """g (float[n, 4] x) => (seq(float[n, 4]) both, float[n, 4] y) {
        a = Relu(x) both = SequenceConstruct(a, x) first = SequenceAt(both, zero) y = Tanh(first) }"""
    model, x = fuseline.load(from_text(text, zero=0).SerializeToString()), random(11, 4)
    model.prepare()
    added, (_, y) = compilations_after(model, x)
    assert added == 0
    np.testing.assert_allclose(y, np.tanh(np.maximum(x, 0)), atol=1e-6)


def test_inputs_that_cannot_be_made_up_are_asked_for():
    with pytest.raises(InputError, match=r"cannot make up input 'x'.*Give `prepare`"):
        fuseline.load(saved(Counter())).prepare()
    odd = from_text("g (float[n] x) => (float[7, 13] y) { y = Reshape(x, to) }", to=[7, 13])
    with pytest.raises(fuseline.FuselineError, match="The inputs were made up"):
        fuseline.load(odd.SerializeToString()).prepare()
    with pytest.raises(InputError, match="missing input 'bias'"):
        fuseline.load(Dense().data).prepare(random(2, 16))


class Counter(torch.nn.Module):
    """It changes every kind of state, its input too, and draws random numbers."""

    seen: list[int]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("last", torch.ones(4))
        self.calls, self.seen = 0, []

    def forward(self, x):
        print("called")
        self.calls += 1
        self.seen.append(self.calls)
        self.total += x
        before, self.last = self.last, x * 2
        x.add_(1)
        return self.total * self.calls + before + len(self.seen), torch.rand(4)


def test_a_module_keeps_its_state_its_inputs_and_the_random_stream(capsys):
    model, eager, x = fuseline.load(saved(Counter())), Counter(), torch.arange(4.0)
    for _ in range(2):  # The second time, the state is no longer a constant.
        stream = torch.get_rng_state()
        model.prepare(x)
        assert capsys.readouterr().out == "" and torch.equal(stream, torch.get_rng_state())
        assert (model.calls, model.seen, x.tolist()) == (eager.calls, eager.seen, [0, 1, 2, 3])
        for _ in range(3):
            added, (result, _) = compilations_after(model, x.clone())
            torch.testing.assert_close(result, eager(x.clone())[0])
            assert added == 0
        capsys.readouterr()


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_what_a_fallback_writes_and_draws_is_undone():
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("noise", torch.zeros(4))

        def forward(self, x):
            return x + self.noise.cauchy_() + torch.poisson(x)

    model, stream = fuseline.load(saved(Noisy())), torch.get_rng_state()
    model.prepare(torch.ones(4))
    assert model.stats.fallback_ops and not model.noise.any() and torch.equal(stream, torch.get_rng_state())


def test_a_seeded_operator_starts_its_stream_at_the_first_real_call():
    text = """g (float[4] x) => (seq(float[4]) y) {
        r = RandomNormalLike<seed = 3.0>(x) a = Add(r, x) y = SequenceConstruct(a) }"""
    prepared, plain = (fuseline.load(from_text(text).SerializeToString()) for _ in range(2))
    prepared.prepare()
    assert prepared.stats.compilations
    np.testing.assert_array_equal(prepared(random(4)), plain(random(4)))


def test_a_module_keeps_its_own_prepare():
    class Own(torch.nn.Module):
        def forward(self, x):
            return x + 1

        @torch.jit.export
        def prepare(self, x):
            return x * 3

    assert fuseline.load(saved(Own())).prepare(np.float32([2]))[0] == 6


def test_a_captured_function_is_compiled_for_its_examples(tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.randn(2, 4)
    model = fuseline.compile(module, (x,))
    model.save(tmp_path / "model.fsl")
    for each in model, fuseline.load(tmp_path / "model.fsl"):
        each.prepare()
        added, result = compilations_after(each, x)
        torch.testing.assert_close(result, module(x))
        assert added == 0
    model.prepare(larger := torch.randn(5, 4))
    assert compilations_after(model, larger)[0] == 0


def test_an_exported_program_is_compiled_for_its_declared_shapes(tmp_path):
    module, batch = torch.nn.Linear(4, 3), {0: torch.export.Dim("batch")}
    torch.export.save(torch.export.export(module, (torch.randn(2, 4),), dynamic_shapes=(batch,)), tmp_path / "m.pt2")
    (model := fuseline.load(tmp_path / "m.pt2")).prepare()
    assert [compilations_after(model, random(rows, 4))[0] for rows in (1, 6)] == [0, 0]


def test_a_model_with_passes_and_operators():
    proto = from_text("g (float[n, 4] x) => (float[n, 4] y) { a = Relu(x) y = Tanh(a) }")
    for options in {"passes": [lambda graph: None]}, {"operators": {"onnx::Tanh": np.tanh}}:
        (model := fuseline.load(proto.SerializeToString(), **options)).prepare()
        assert compilations_after(model, random(9, 4))[0] == 0


GENERAL = {
    "static": ("(float[2, 6] x) => (float[2, 6] y) { y = Softmax(x) }", [(2, 6)]),
    "a batch and a length": ("(float[b, s] x) => (float[b, s] y) { y = Softmax(x) }", [(1, 9), (8, 128), (1, 1)]),
    "no names": ("(float[?, ?] x) => (float[?, ?] y) { a = Tanh(x) y = Add(a, x) }", [(3, 4), (1, 20)]),
    "a batch of one": ("(float[b, 6] x) => (float[2, 3] y) { y = Reshape(x, six) }", [(1, 6)]),
}


@pytest.mark.parametrize(("text", "shapes"), GENERAL.values(), ids=GENERAL)
def test_a_session_compiles_what_its_first_run_would(text, shapes):
    data = from_text(f"g {text}", six=[2, 3]).SerializeToString()
    ours = ort.InferenceSession(data)
    assert ours._sess.stats.compilations == 1
    for shape in shapes:
        results, plain = ours.run(None, {"x": random(*shape)}), fuseline.load(data)
        assert_same(results, run_oracle(session(data), [random(*shape)]))
        np.testing.assert_array_equal(results[0], plain(random(*shape)))
    assert ours._sess.stats.compilations == 1


SPECIAL = {
    "an axis from an input": (
        "(float[3, 4, 5] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum<keepdims = 0>(x, axes) }",
        [random(3, 4, 5), np.int64([2])],
    ),
    "an unrolled length": (
        "(float[n, 2] x) => (float[n, 2] y) { s = SplitToSequence(x, two) y = ConcatFromSequence<axis = 0>(s) }",
        [random(3, 2)],
    ),
    "one odd size": ("(float[n] x) => (float[7, 13] y) { y = Reshape(x, odd) }", [random(91)]),
    "an image of any size": ("(float[1, 1, h, w] x) => (float[1, 1, ?, ?] y) { y = Conv(x, k) }", [random(1, 1, 9, 9)]),
}


@pytest.mark.parametrize(("text", "inputs"), SPECIAL.values(), ids=SPECIAL)
def test_a_session_compiles_nothing_that_a_guess_would_fix(text, inputs):
    data = from_text(f"g {text}", odd=[7, 13], two=2, k=random(1, 1, 3, 3)).SerializeToString()
    ours = ort.InferenceSession(data)
    assert ours._sess.stats.compilations == 0 and not ours._sess._runner._history.lengths
    assert_same(run_oracle(ours, inputs), run_oracle(session(data), inputs))
    assert (ours._sess.stats.compilations, ours._sess.stats.guard_failures) == (1, 0)


def test_a_session_runs_nothing_and_survives_a_guess_that_is_too_large():
    endless = """g (bool go, float[2] x) => (float[2] y) {
        y = Loop(, go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c) w = Cos(v)
        }>
    }"""
    assert ort.InferenceSession(from_text(endless).SerializeToString())._sess.stats.compilations == 1
    huge = from_text("g (float[100000000, 100000000] x) => (float[?, ?] y) { y = Relu(x) }")
    assert ort.InferenceSession(huge.SerializeToString()).get_inputs()[0].name == "x"


def test_a_warm_session_links_its_code_and_reads_no_graph(tmp_path):
    path = (dense := Dense()).write(tmp_path / "model.onnx")
    ort.InferenceSession(path)
    warm = ort.InferenceSession(path)._sess
    assert warm._function.versions and "stored code" in repr(warm)
    assert dense.check(warm) == session_of(warm).stats.compilations == 0
