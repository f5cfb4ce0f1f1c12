"""Work and memory that must not grow faster than the job, or outlast it."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from support.onnx_models import check_against_onnxruntime, session
from support.scripted import saved
from support.small_models import from_text, random

import fuseline
from fuseline.runtime.compiler import compiling
from fuseline.runtime.function import MOST_VERSIONS
from fuseline.runtime.model import primitives_of


def total_of_gelu(x):
    return torch.nn.functional.gelu(x).sum()


def rolls(count, first="t0 = Identity(x)"):
    layers = (
        f"a{n} = Slice(t{n}, back, end) b{n} = Slice(t{n}, zero, back) c{n} = Concat<axis=0>(a{n}, b{n})"
        f" t{n + 1} = Neg(c{n})"
        for n in range(count)
    )
    text = f"g (float[n] x) => (float[?] t{count}) {{ {first} {' '.join(layers)} }}"
    return from_text(text, back=[-3], zero=[0], end=[2**63 - 1], nothing=np.float32(0))


@pytest.mark.parametrize("first", ["t0 = Identity(x)", "k = Greater(x, nothing) t0 = Compress(x, k)"])
def test_slices_of_slices_keep_their_sizes_short(first, tmp_path):
    model = check_against_onnxruntime(proto := rolls(12, first), *([random(n)] for n in (40, 50, 2, 3, 0)))
    assert model.stats.compilations <= 3
    assert max(map(len, str(primitives_of(model, (random(40),), {"x": {0: "n"}})).splitlines())) < 20_000
    model.export_onnx(path := tmp_path / "model.onnx", (random(40),), dynamic={"x": {0: "n"}})
    for x in random(50), random(2):
        np.testing.assert_array_equal(fuseline.load(path)(x), session(proto).run(None, {"x": x})[0])


@pytest.mark.parametrize("body", ["y = ArgMax(x)", "wide = Cast<to=7>(x) y = ReduceSum(wide)"])
def test_a_total_stores_nothing_for_each_element(body):
    x = np.random.default_rng(0).integers(0, 200, 1_000_001, np.uint8)
    x[-1] = 255
    model = fuseline.load(from_text(f"g (uint8[n] x) => (int64[1] y) {{ {body} }}").SerializeToString())
    assert model(x) == (x.argmax() if "ArgMax" in body else x.sum()) and model.stats.arena_bytes < 100_000


def test_a_long_total_of_an_activation():
    model = fuseline.load(saved(total_of_gelu))
    x = torch.randn(200_001)
    torch.testing.assert_close(model(x), total_of_gelu(x.double()).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("comes_first", [False, True])
def test_the_memory_of_one_huge_call_is_given_back(comes_first):
    text = "g (float[n,64] x) => (float[?,?] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
    model, small = fuseline.load(from_text(text, w=random(64, 64)).SerializeToString()), random(8, 64)
    huge = np.ones((200_000, 64), np.float32)
    if not comes_first:
        model(small)
    tracemalloc.start()
    try:
        model(huge)
        held, expected = tracemalloc.get_traced_memory()[0], model(small)
        for _ in range(600):
            np.testing.assert_array_equal(model(small), expected)
        assert held - tracemalloc.get_traced_memory()[0] > huge.nbytes / 2
    finally:
        tracemalloc.stop()


def test_versions_in_rotation_are_compiled_once():
    model = fuseline.load(
        from_text("g (float[2,2] x, float[2] s) => (float[?,?] y) { y = Resize(x, , s) }").SerializeToString()
    )
    scales, x = range(1, MOST_VERSIONS + 3), random(2, 2)
    for scale in [*scales] * 2:
        np.testing.assert_array_equal(model(x, np.float32([scale, 1])), x.repeat(scale, 0))
    assert model.stats.compilations == len(scales)


def test_a_stream_links_its_code_and_grows_while_another_model_compiles():
    text = """g (float[n, 2] x, float[t, 2] h) => (float[?, 2] y, float[?, 2] more) {
        more = Concat<axis = 0>(h, x)
        y = Neg(more)
    }"""
    model, x, results = fuseline.load(from_text(text).SerializeToString()), random(40, 2), []

    def generate(model):
        stream = model.stream({"h": "more"})
        results.append([stream(x) for _ in range(30)][-1])

    generate(model)
    data = pickle.dumps(model)
    with compiling():
        (thread := threading.Thread(target=lambda: generate(pickle.loads(data)))).start()
        thread.join(60)
        np.testing.assert_array_equal(results, [-np.tile(x, (30, 1))] * 2)


def test_stored_code_is_linked_while_another_model_compiles():
    model, x = fuseline.load(from_text("g (float[3] x) => (float[3] y) { y = Neg(x) }").SerializeToString()), random(3)
    model(x)
    data, results = pickle.dumps(model), []
    with compiling():
        (thread := threading.Thread(target=lambda: results.append(pickle.loads(data)(x)))).start()
        thread.join(60)
        np.testing.assert_array_equal(results, [-x])
