"""Which draws repeat, and which must not."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from support.scripted import reference_of, saved
from support.small_models import from_text, run_python
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

import fuseline
import fuseline.onnxruntime
from fuseline import random_streams

ONES = torch.ones(256)


def drop(x):
    return dropout(x * 2, 0.5, True)


WAYS = {
    "torch.compile": lambda: torch.compile(drop, backend="fuseline"),
    "fuseline.compile": lambda: fuseline.compile(drop, (ONES,)),
    "TorchScript": lambda: fuseline.load(saved(drop)),
}


@pytest.fixture(autouse=True)
def _unseeded(monkeypatch):
    monkeypatch.setattr(random_streams, "_model_seed", None)


@pytest.mark.parametrize("way", WAYS)
def test_manual_seed_repeats_a_run_from_its_first_call(way):
    model, runs = WAYS[way](), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append([model(x).tolist() for x in (ONES, ONES, torch.ones(16, 20).T, ONES)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_mask(reentrant):
    x = ONES.clone().requires_grad_()
    y = checkpoint(torch.compile(drop, backend="fuseline"), x, use_reentrant=reentrant)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 256 and x.grad.tolist() == y.tolist()


def test_a_write_to_a_strided_input_draws_once_even_when_it_compiles():
    def jitter(x):
        return x.add_(torch.rand_like(x)).stride(0) + torch.rand(4)

    model, runs = fuseline.load(saved(jitter)), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(model(torch.zeros(3, 4).T).tolist())
    assert runs[0] == runs[1]


def reseeding(x, seed: int):
    before = torch.rand_like(x)
    torch.manual_seed(seed)
    return before, torch.rand_like(x)


def test_manual_seed_inside_a_script(tmp_path):
    for model in reference_of(archive := saved(reseeding)), fuseline.load(archive, strict=True):
        (a, b), (c, d), (_, e) = (model(ONES, seed) for seed in (3, 3, 4))
        assert b.equal(d) and not a.equal(c) and not b.equal(e)
    (tmp_path / "m.pt").write_bytes(archive)
    code = """
        import sys, numpy, fuseline
        model = fuseline.load(sys.argv[1])
        print(len({model(numpy.ones(8, "float32"), seed)[1].tobytes() for seed in (3, 3, 4)}), "torch" in sys.modules)
    """
    assert run_python(code, tmp_path / "m.pt") == "2 False"


def sessions(text, **weights):
    data = from_text(text, **weights).SerializeToString()
    return [
        (runtime, lambda runtime=runtime: runtime.InferenceSession(data))
        for runtime in (onnxruntime, fuseline.onnxruntime)
    ]


def draws(session, count=3):
    return [session.run(None, {"x": np.ones((1, 64), "float32")})[0].tobytes() for _ in range(count)]


def test_set_seed_repeats_new_sessions():
    for runtime, make in sessions("g (float[1, 64] x) => (float[1, 64] y) { y = RandomNormalLike(x) }"):
        runs = []
        for seed in 4, 4, 5:
            runtime.set_seed(seed)
            runs.append(draws(make()))
        assert runs[0] == runs[1] != runs[2] and len(set(runs[0])) == 3


@pytest.mark.parametrize(
    "node",
    [
        "RandomUniformLike<seed=1.0>(x)",
        "RandomNormal<shape=[1, 64], seed=1.0>()",
        "Dropout<seed=1>(x, half, yes)",
    ],
)
def test_a_seed_starts_a_stream_that_each_call_advances(node):
    for _, make in sessions(f"g (float[1, 64] x) => (float[1, 64] y) {{ y = {node} }}", half=np.float32(0.5), yes=True):
        assert draws(make()) == draws(make()) and len(set(draws(make()))) == 3


def test_nodes_with_one_seed_draw_alike():
    text = """g (float[1, 64] x) => (float[1, 64] a, float[1, 64] b) {
        a = RandomNormalLike<seed=2.0>(x) b = RandomNormalLike<seed=2.0>(x) }"""
    for _, make in sessions(text):
        np.testing.assert_array_equal(*make().run(None, {"x": np.ones((1, 64), "float32")}))


@pytest.mark.parametrize("step", ["Identity(kept)", "Unsqueeze(kept, zero)"], ids=["native", "unrolled"])
def test_a_seeded_node_draws_anew_in_each_iteration(step):
    text = f"""g (float[1] x) => (float[?, 4] rows) {{
        last, rows = Loop<body = b (int64 i, bool go, float[] kept) => (bool again, float[] next, float[4] row) {{
            again = Identity(go) next = {step} row = RandomNormal<shape=[4], seed=3.0>() }}>(five, yes, x) }}"""
    model = fuseline.load(from_text(text, five=5, yes=True, zero=[0]).SerializeToString())
    rows = np.concatenate([model(np.ones(1, "float32")) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 10


def test_a_stream_goes_on_through_a_new_version_and_starts_again_in_a_copy(tmp_path):
    text = "g (float[] x) => (float[] y) { y = RandomUniformLike<seed=1.0>(x) }"
    model, x = fuseline.load(from_text(text).SerializeToString()), np.ones(8, "float32")
    first = model(x)
    assert model(x[None]).tolist() != [first.tolist()] and model.stats.compilations == 2
    assert pickle.loads(pickle.dumps(model))(x).tolist() == first.tolist()
    model.export_onnx(tmp_path / "m.onnx", (x,))
    exported = [onnxruntime.InferenceSession(tmp_path / "m.onnx") for _ in range(2)]
    runs = [[session.run(None, {"x": x})[0].tolist() for _ in range(2)] for session in exported]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]
