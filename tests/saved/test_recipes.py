"""An ONNX model that starts from the code of another, which differs only in its weights."""

import contextlib
import gc
import os
import stat
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import assert_same, run_oracle, session
from support.onnx_suite import load_cases
from support.seeded import RNG
from support.small_models import Dense, from_text, random, run_python

import fuseline
from fuseline.ir import sealed
from fuseline.onnxruntime import InferenceSession
from fuseline.runtime.store.cache import finish_writing

FIRST, SECOND = Dense(), Dense(seed=1)


@pytest.fixture
def start(tmp_path):
    """Loads a model from a file of its own, once the cache has all that earlier ones left."""
    paths = (tmp_path / f"{number}.onnx" for number in range(10**6))

    def start(proto, **options):
        finish_writing()
        onnx.save(proto, path := next(paths))
        return fuseline.load(path, **options)

    return start


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def alone(proto, inputs, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE_MB", "0")
        return as_list(fuseline.load(proto.SerializeToString(), **options)(*inputs))


def compilations_of_second(start, first, second, inputs, **options):
    """It must give the bits that it gives with no cache."""
    start(first, **options)(*inputs)
    model = start(second, **options)
    for actual, expected in zip(as_list(model(*inputs)), alone(second, inputs, **options), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return model.stats.compilations


def drawn(seed, **shapes):
    return {name: random(*shape, seed=[seed, place]) for place, (name, shape) in enumerate(shapes.items())}


def image_layers(seed, **given):
    text = """g (float[1, 64, 24, 24] x) => (float[?, ?, ?, ?] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w) n = BatchNormalization(c, gain, shift, mean, variance) r = Relu(n)
        d = Conv<group = 64>(r, filters, bias) y = ConvTranspose<strides = [2, 2]>(d, up)
    }"""
    channels = dict.fromkeys(("gain", "shift", "mean", "variance", "bias"), (64,))
    weights = drawn(seed, w=(64, 64, 3, 3), filters=(64, 1, 3, 3), up=(64, 8, 3, 3), **channels)
    return from_text(text, **weights | {"variance": 1 + weights["variance"] ** 2} | given)


def sound_layer(seed):
    text = "g (float[1, 64, n] x) => (float[?, ?, ?] y) { c = Conv<dilations = [3]>(x, w, b) y = Add(c, single) }"
    return from_text(text, **drawn(seed, w=(64, 64, 7), b=(64,), single=(1,)))


def text_layers(seed):
    text = """g (int64[1, n] ids) => (float[?, ?, ?] y) {
        e = Gather(table, ids) x = LayerNormalization(e, gain, shift) q = MatMul(x, wq) k = MatMul(x, wk)
        kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt) p = Softmax(s) a = MatMul(p, x)
        tied = Transpose(table) y = MatMul(a, tied)
    }"""
    return from_text(text, **drawn(seed, table=(90, 32), gain=(32,), shift=(32,), wq=(32, 8), wk=(32, 8)))


def recurrent_layer(seed):
    text = """g (float[n, 1, 8] x) => (float[?, ?, ?, ?] y) {
        y = LSTM<hidden_size = 16, direction = "bidirectional">(x, w, r, b)
    }"""
    return from_text(text, **drawn(seed, w=(2, 64, 8), r=(2, 64, 16), b=(2, 128)))


def branches(seed):
    text = """g (float[n, 40] x, bool flag) => (float[?, ?] y) {
        y = If<then_branch = a () => (u) { u = MatMul(x, w) }, else_branch = b () => (v) { v = Mul(x, inner) }>(flag)
    }"""
    proto = from_text(text, **drawn(seed, w=(40, 40)))
    inner = helper.make_node("Constant", [], ["inner"], value=numpy_helper.from_array(random(40, seed=seed)))
    proto.graph.node[0].attribute[1].g.node.insert(0, inner)
    return proto


def calibrated_layers(seed):
    """Its scalars are varints and lists, as quantisers write them. With seed 0, its zero points agree by chance."""
    text = """g (float[n, 64] x) => (float[?, ?] y) {
        xq = QuantizeLinear(x, xs, xz) xd = DequantizeLinear(xq, xs, xz) wd = DequantizeLinear<axis = 1>(w, ws)
        bd = DequantizeLinear<axis = 0>(b, bs) p = MatMul(xd, wd) h = Add(p, bd)
        hq = QuantizeLinear(h, hs, hz) hd = DequantizeLinear(hq, hs, hz) s = Add(hd, xd)
        sq = QuantizeLinear(s, ss, sz) y = DequantizeLinear(sq, ss, sz)
    }"""
    rng = np.random.default_rng(seed)
    xs, hs, ss = np.float32(rng.uniform(0.03, 0.06, 3))
    ws, steps = np.float32(rng.uniform(0.001, 0.002, 64)), rng.integers(-999, 999, 64, np.int32)
    proto = from_text(text, w=rng.integers(-60, 60, (64, 64), np.int8), ws=ws, b=steps, bs=xs * ws)
    for place, (name, scale) in enumerate(zip("xhs", (xs, hs, ss), strict=True)):
        proto.graph.initializer.append(helper.make_tensor(f"{name}s", TensorProto.FLOAT, [], [scale]))
        proto.graph.initializer.append(
            helper.make_tensor(f"{name}z", TensorProto.UINT8, [], [110 + seed * (25 + place)])
        )
    return proto


IMAGE = random(1, 64, 24, 24)


@pytest.mark.parametrize(
    ("make", "inputs", "tolerance"),
    [
        (image_layers, [IMAGE], 1e-4),
        (sound_layer, [random(1, 64, 500)], 1e-4),
        (text_layers, [np.int64([[3, 80, 7, 7, 41]])], 1e-4),
        (recurrent_layer, [random(5, 1, 8)], 1e-4),
        (branches, [random(3, 40), np.array(True)], 1e-4),
        (branches, [random(3, 40), np.array(False)], 1e-4),
        (calibrated_layers, [random(9, 64)], 0.03),  # Two steps of its last scale.
    ],
)
def test_other_weights_need_no_compilation(make, inputs, tolerance, start):
    assert compilations_of_second(start, make(0), make(1), inputs) == 0
    model = start(make(2))
    assert_same(model(*inputs), run_oracle(session(make(2)), inputs), tolerance)
    assert model.stats.compilations == 0


def test_other_weights_are_rounded_to_bytes_anew(start):
    assert (
        compilations_of_second(start, Dense(256).proto, Dense(256, 1).proto, Dense(256).inputs(), precision="int8") == 0
    )


def with_element(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def products(a, b):
    return from_text("g (float[n, 40] x) => (y) { p = MatMul(x, a) q = MatMul(x, b) y = Sub(p, q) }", a=a, b=b)


def applied(node, constant):
    return from_text(f"g (float[3, 40] x) => (y) {{ {node} }}", c=constant)


def with_attribute(value):
    text = f"s = Shape(x) f = ConstantOfShape<value = float[1] {{{value}}}>(s) y = Mul(x, f)"
    return applied(text, np.float32(0))


def with_sparse(value):
    proto = from_text("g (float[3, 40] x) => (y) { y = Add(x, c) }")
    parts = numpy_helper.from_array(np.float32([value, 1]), "c"), numpy_helper.from_array(np.int64([3, 9]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [40]))
    return proto


def with_nibbles(value):
    proto = from_text("g (float[3, 40] x) => (y) { d = DequantizeLinear(c, one) y = Mul(x, d) }", one=np.float32(1))
    proto.graph.initializer.append(helper.make_tensor("c", TensorProto.INT4, [40], [value, 1] * 20))
    proto.opset_import[0].version, proto.ir_version = 21, 10
    return proto


def resized(scale):
    text = 'g (float[3, 40] x) => (y) { y = Resize(x, "", c) }'
    return from_text(text, c=np.float32([1, scale]))


def quantized_twice(zero):
    text = "a = QuantizeLinear(x, scale, c) b = QuantizeLinear(x, scale, other) y = Concat<axis = 0>(a, b)"
    return from_text(
        f"g (float[3, 40] x) => (y) {{ {text} }}", scale=np.float32(0.1), c=np.uint8(90), other=np.uint8(zero)
    )


A, B, ROWS, FILTERS = random(40, 40), random(40, 40, seed=1), [random(3, 40)], random(64, 64, 3, 3)
SHORTCUTS = {
    "exact in float16": (products(A.astype("float16").astype("float32"), B), products(A, B), ROWS),
    "equal weights": (products(A, A.copy()), products(A, B), ROWS),
    "equal zero points": (quantized_twice(90), quantized_twice(99), ROWS),
    "a factor of ones": (*(applied("y = Mul(x, c)", c) for c in (np.ones(40, "float32"), A[0])), ROWS),
    "a single number": (*(applied("y = Add(x, c)", np.float32(c)) for c in (2, 3)), ROWS),
    "the sign of a zero": (*(applied("y = Div(x, c)", np.float32(c)) for c in (0.0, -0.0)), ROWS),
    "an exponent": (*(applied("y = Pow(x, c)", np.full(40, c, "float32")) for c in (2, 3)), ROWS),
    "many sizes": (*(applied("y = Gather(x, c)", np.int32([c] * 99)) for c in (0, 2)), ROWS),
    "a scale": (resized(2), resized(3), ROWS),
    "an attribute": (with_attribute(2), with_attribute(3), ROWS),
    "a sparse weight": (with_sparse(2), with_sparse(3), ROWS),
    "a weight of four bits": (with_nibbles(2), with_nibbles(3), ROWS),
    "a tap of zeros": (image_layers(0), image_layers(1, w=with_element(FILTERS, (..., 0, 0), 0)), [IMAGE]),
    "a weight that overflows": (image_layers(0), image_layers(1, w=with_element(FILTERS, (0,) * 4, np.inf)), [IMAGE]),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_code_that_leans_on_values_is_not_used_for_others(name, start):
    assert compilations_of_second(start, *SHORTCUTS[name]) == 1


def test_a_weight_that_is_read_whole_is_fixed_with_all_that_it_came_from():
    recording = sealed.Recording()
    weight = sealed.Sealed(A, recording)
    (turned,) = sealed.derive(lambda x: [x.T], weight)
    assert not recording.pinned and np.array_equal(turned, A.T) and recording.pinned == {turned.number}
    with pytest.raises(IndexError):
        sealed.ask(lambda x: x[99], weight)
    assert recording.pinned == {weight.number, turned.number}


def test_the_model_that_had_to_compile_leaves_its_own_recipe(start):
    assert compilations_of_second(start, products(A, A.copy()), products(A, B), ROWS) == 1
    model = start(products(B, A))
    np.testing.assert_allclose(model(*ROWS), ROWS[0] @ (B - A), atol=1e-4)
    assert model.stats.compilations == 0


def test_a_position_out_of_range_is_still_an_error(start):
    text = "g (float[40] x) => (y) { row = Gather(a, at) y = Add(x, row) }"
    start(from_text(text, a=A, at=np.int32([3])))(B[0])
    with pytest.raises(fuseline.FuselineError, match="range"):
        start(from_text(text, a=A, at=np.int32([40])))(B[0])


def test_how_a_file_stores_and_describes_its_weights_does_not_matter(tmp_path, start):
    FIRST.check(start(FIRST.proto))
    finish_writing()
    onnx.save(SECOND.proto.FromString(SECOND.data), tmp_path / "b.onnx", save_as_external_data=True, size_threshold=0)
    assert SECOND.check(fuseline.load(tmp_path / "b.onnx")) == 0
    third = Dense(seed=2)
    third.proto.graph.initializer[0].CopyFrom(
        helper.make_tensor("w", TensorProto.FLOAT, [16, 16], third.weight.ravel())
    )
    helper.set_model_props(third.proto, {"date": "today"})
    loaded = InferenceSession(third.write(tmp_path / "c.onnx"))
    assert third.check(loaded._sess) == 0 and loaded.get_modelmeta().custom_metadata_map == {"date": "today"}


@pytest.mark.parametrize("options", [{"threads": 1}, {"bounds": {"n": 9}}, {"precision": "int8"}])
def test_other_options_have_another_recipe(options, start):
    FIRST.check(start(FIRST.proto, threads=2))
    assert SECOND.check(start(SECOND.proto, **{"threads": 2} | options)) == 1


def test_another_operator_or_opset_has_another_recipe(start):
    for operator, opset in ("Softmax", 18), ("LogSoftmax", 18), ("Softmax", 11):
        proto = from_text(f"g (float[1, 3, 40] x) => (y) {{ p = MatMul(x, a) y = {operator}(p) }}", a=A)
        proto.opset_import[0].version = opset
        assert_same(start(proto)(ROWS[0][None]), run_oracle(session(proto), [ROWS[0][None]]))


def test_such_a_model_stands_alone_and_gets_its_own_entry(tmp_path, cache_folder, start):
    FIRST.check(start(FIRST.proto))
    finish_writing()
    model = fuseline.load(path := SECOND.write(tmp_path / "second.onnx"))
    FIRST.write(path)
    assert SECOND.check(model) == 0
    model.save(tmp_path / "second.fsl")
    assert SECOND.check(fuseline.load(tmp_path / "second.fsl")) == 0
    assert SECOND.check(fuseline.load(tmp_path / "second.fsl", bounds={"n": 9})) == 1
    x, bias = SECOND.inputs()
    np.testing.assert_allclose(model(x, bias[:1]), SECOND.expected(x, bias[:1]), atol=1e-4)
    assert model.stats.compilations == 1
    finish_writing()
    for recipe in cache_folder.glob("*.recipe"):
        recipe.unlink()
    assert SECOND.check(fuseline.load(SECOND.write(path))) == 0


def test_a_stream_starts_from_a_recipe(start):
    text = """g (float[1, 40] x, float[1, 40] h) => (float[1, 40] y, float[1, 40] next) {
        p = MatMul(h, a) y = Add(p, x) next = Tanh(y)
    }"""
    for a in A, B:
        model, h = start(from_text(text, a=a / 9)), np.zeros((1, 40), "float32")
        stream = model.stream({"h": "next"})
        for x in ROWS[0]:
            np.testing.assert_allclose(stream(x[None]), y := h @ a / 9 + x, atol=1e-5)
            h = np.tanh(y)
    assert model.stats.compilations == 0


def test_a_recipe_that_does_not_take_the_first_call_is_replaced(start):
    text = "g (float[3, 40] x, float[3, 40] h) => (float[3, 40] y) { p = MatMul(h, a) y = Add(p, x) }"
    start(from_text(text, a=A)).stream({"h": "y"})(*ROWS)
    for a, compilations in (B, 1), (A + B, 0):
        model = start(from_text(text, a=a))
        np.testing.assert_allclose(model(*ROWS, *ROWS), ROWS[0] @ a + ROWS[0], atol=1e-4)
        assert model.stats.compilations == compilations


def test_a_recipe_that_has_served_stays(start):
    x, bias = FIRST.inputs()
    FIRST.check(start(FIRST.proto))
    SECOND.check(model := start(SECOND.proto))
    model(x, bias[:1])
    assert model.stats.compilations == 1 and Dense(seed=2).check(start(Dense(seed=2).proto)) == 0


def test_the_writer_of_an_entry_leaves_the_garbage_collector_alone(start, monkeypatch):
    FIRST.check(start(FIRST.proto))
    finish_writing()
    threads = set()
    monkeypatch.setattr(gc, "disable", lambda: threads.add(threading.current_thread()))
    assert SECOND.check(start(SECOND.proto)) == 0
    finish_writing()
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_trained_number_is_not_compiled_in(precision, start):
    text = "g (float[n, 256] x) => (y) { r = Relu(x) s = Mul(r, c) p = MatMul(s, w) y = Add(p, s) }"
    first, second = (from_text(text, c=np.float32(c), w=random(256, 256)) for c in (0.1234567, 1.7654321))
    assert compilations_of_second(start, first, second, [random(3, 256)], precision=precision) == 0


@pytest.mark.filterwarnings("error")
def test_the_largest_float_is_a_number_like_any_other(start):
    x = np.eye(3, 40, dtype="float32")
    np.testing.assert_array_equal(start(applied("y = Mul(x, c)", least := np.finfo("float32").min))(x), x * least)


def test_a_process_that_follows_a_recipe_imports_no_compiler_for_its_first_result(tmp_path, cache_folder, start):
    start(image_layers(0))(IMAGE)
    finish_writing()
    onnx.save(image_layers(1), tmp_path / "second.onnx")
    code = """
        import sys, numpy, fuseline
        from fuseline.runtime.compiler import COMPILING
        with COMPILING:  # The entry's writer must wait.
            fuseline.load(sys.argv[1])(numpy.ones((1, 64, 24, 24), "float32"))
            print([name for name in ("trace", "ops", "passes", "codegen.builder") if f"fuseline.{name}" in sys.modules])
    """
    assert run_python(code, tmp_path / "second.onnx") == "[]"
    assert len(list(cache_folder.glob("*.fsl"))) == 2


def test_bytes_use_a_recipe_and_leave_nothing(cache_folder, start):
    FIRST.check(start(FIRST.proto))
    finish_writing()
    before = set(cache_folder.iterdir())
    assert SECOND.check(fuseline.load(SECOND.data)) == 0
    finish_writing()
    assert set(cache_folder.iterdir()) == before


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("harm", ["cut", "flipped", "writable", "another's"])
def test_a_recipe_is_private_and_is_used_only_as_it_was_written(harm, cache_folder, start):
    Dense(24).check(start(Dense(24).proto))
    finish_writing()
    (other,) = cache_folder.glob("*.recipe")
    FIRST.check(start(FIRST.proto))
    finish_writing()
    (recipe,) = set(cache_folder.glob("*.recipe")) - {other}
    assert stat.S_IMODE(recipe.stat().st_mode) == 0o400
    data = recipe.read_bytes()
    recipe.chmod(0o666 if harm == "writable" else 0o600)
    harmed = {"cut": data[:-9], "flipped": data.replace(b"ELF", b"FLE"), "another's": other.read_bytes()}
    recipe.write_bytes(harmed.get(harm, data))
    assert SECOND.check(start(SECOND.proto)) == 1


def with_constants(case, change):
    """A case of ONNX's suite, with each input but the first as a weight."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port, array in zip(proto.graph.input[1:], case.data_sets[0][0][1:], strict=True):
        changed = change(np.asarray(array)) if array.dtype.kind == "f" or array.itemsize <= 4 else array
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(changed, array.dtype), port.name))
    del proto.graph.input[1:]
    return proto


def shuffled(x):
    return RNG.permutation(x.ravel()).reshape(x.shape) * (0.9 if x.dtype.kind == "f" else 1)


def with_extremes(x):
    extremes = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan] if x.dtype.kind == "f" else [0, 1]
    return np.where(RNG.random(x.shape) < RNG.choice([0.3, 1]), RNG.choice(extremes), x)


def outcome(call):
    try:
        return [(x.dtype, x.shape, np.where(x == x, x, 0).tobytes()) for x in call()]
    except fuseline.FuselineError as error:
        return type(error)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_onnxs_suite_gives_what_it_gives_with_no_cache(part, cache_folder, start):
    followed, wrong = 0, []
    for name, case in list(load_cases().items())[part::4]:
        inputs, outputs = case.data_sets[0]
        are_plain = all(isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biuf" for x in (*inputs, *outputs))
        if len(inputs) < 2 or not are_plain or "dropout" in name:
            continue
        x = np.asarray(inputs[0])
        for before, after in (np.copy, shuffled), (np.copy, with_extremes), (with_extremes, shuffled):
            finish_writing()
            for file in (*cache_folder.glob("*.fsl"), *cache_folder.glob("*.recipe")):
                file.unlink()
            with contextlib.suppress(fuseline.FuselineError):
                start(with_constants(case, before))(x)
                model = start(second := with_constants(case, after))
                actual = outcome(lambda: as_list(model(x)))  # noqa: B023
                followed += not model.stats.compilations
                if actual != outcome(lambda: alone(second, [x])):  # noqa: B023
                    wrong.append(name)
    assert not wrong and followed > 100
