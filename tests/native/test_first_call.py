"""The code that serves a call is the same whichever call came first."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper, parser
from support import native
from support.convolutions import in_float64, traced
from support.seeded import normal

import fuseline
from fuseline import trace as t
from fuseline.codegen.code_store import CodeStore
from fuseline.codegen.units import Units
from fuseline.codegen.workers import Workers
from fuseline.cpu.backend import CpuBackend
from fuseline.ops.composites.attention import attention
from fuseline.ops.composites.normalization import layer_norm, softmax
from fuseline.target import host_target


def exactly(narrow, *shape):
    return (normal(*shape) / 16).astype(narrow).astype(np.float32)


@pytest.fixture
def generated(monkeypatch):
    """Gives a graph's kernels as LLVM IR, and its weights' layouts. Only the arena's first reservation may differ."""
    modules = []
    monkeypatch.setattr(Workers, "submit", lambda *_: None)
    monkeypatch.setattr(Units, "finish", lambda module: modules.append(module) or ())

    def generate(graph):
        compilation = native.compile_with(CpuBackend(host_target(), threads=2, store=CodeStore()), graph)
        kernels = {name: text for name, text in modules[-1].functions.items() if name != "run"}
        return kernels, compilation.program.links, list(compilation.plan.buffers.values())

    return generate


def test_a_decoder_has_the_same_code_after_any_prompt(generated):
    weights = [exactly(ml_dtypes.bfloat16, *shape) for shape in [(64, 64), (64, 640), (640, 64), (64, 5000)]]

    def step(x, past):
        query, up, down, head = map(t.constant, weights)
        cache = t.concat([past, x], 1)
        x = x + attention(layer_norm(x, axis=2, epsilon=1e-5) @ query, cache, cache, scale=0.1, zero_masked_rows=False)
        logits = (x + t.tanh(x @ up) @ down) @ head
        return [softmax(logits, axis=2), t.reduce(logits, "max"), cache]

    names = [("batch", "length", None), ("batch", "past", None)]
    calls = [(1, 12, 0), (1, 37, 0), (1, 1, 900), (8, 600, 3)]
    first, *others = (
        generated(native.trace(step, [normal(n, new, 64), normal(n, old, 64)], names)) for n, new, old in calls
    )
    assert all(other == first for other in others)
    assert {link.packing.stored.itemsize for link in first[1] if getattr(link, "packing", None)} == {2}


@pytest.mark.parametrize(("narrow", "depth", "columns"), [(ml_dtypes.bfloat16, 1700, 100), (np.float16, 802, 3)])
@pytest.mark.parametrize("target", native.targets().values(), ids=native.targets())
def test_narrow_weights_serve_few_rows_and_many(target, narrow, depth, columns):
    weight = exactly(narrow, depth, columns)
    calls = [[normal(rows, depth)] for rows in (37, 0, 1, 12, *range(24, 34), 300)]
    native.check(lambda x: [x @ t.constant(weight)], *calls, symbols=[("rows", None)], target=target)


class Network:
    """Its first two layers are worth chaining over a large image, and its last suits Winograd's method there."""

    def __init__(self):
        self.layers = [
            (normal(32, 3, 3, 3) / 5, {"stride": 2, "padding": 1}),
            (normal(32, 1, 3, 3) / 3, {"stride": 2, "padding": 1, "groups": 32}),
            (normal(256, 32, 1, 1) / 6, {"stride": 8}),
            (normal(256, 256, 3, 3) / 48, {"padding": 1}),
        ]

    def __call__(self, x, convolve=traced):
        for weight, options in self.layers:
            x = abs(convolve(x, weight, **options))
        return [x]

    def graph(self, side, bounds=()):
        example = t.Example("x", np.zeros((1, 3, side, side), np.float32), ("n", None, "h", "w"), bounds)
        return t.trace_function(lambda inputs: self(*inputs), [example])


def test_a_convolutional_network_has_the_same_code_for_a_whole_class_of_images(generated):
    network = Network()
    small, other_small, large, other_large = (generated(network.graph(side)) for side in (17, 100, 400, 1500))
    assert small == other_small
    assert large == other_large
    assert small != large


def test_bounds_fix_the_forms_without_a_guard(generated):
    network = Network()
    graphs = [network.graph(side, bounds=(1, None, 640, 640)) for side in (17, 600)]
    guards = str(graphs[0]).count("fsl::guard")
    assert generated(graphs[0]) == generated(graphs[1])
    assert str(graphs[0]).count("fsl::guard") == guards
    assert "winograd" in str(graphs[0])


def test_each_image_gets_the_same_result_in_either_order_of_calls(monkeypatch, tmp_path):
    """Forms round differently, so equal bits show equal forms."""
    network, images = Network(), [normal(1, 3, side, side + 1) for side in (40, 119, 120, 224, 379, 380, 500)]
    results = []
    for order in images, images[::-1]:
        monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / str(len(results))))
        model = fuseline.load(as_onnx(network))
        results.append([model(image) for image in order])
        assert 1 < model.stats.compilations <= 3
    for image, forwards, backwards in zip(images, results[0], results[1][::-1], strict=True):
        np.testing.assert_array_equal(forwards, backwards)
        native.assert_close(forwards, network(image, in_float64)[0])


def as_onnx(network):
    lines = []
    for place, (_, options) in enumerate(network.layers):
        strides, pads = [options.get("stride", 1)] * 2, [options.get("padding", 0)] * 4
        attrs = f"strides={strides}, pads={pads}, group={options.get('groups', 1)}"
        lines.append(f"c{place} = Conv<{attrs}>(x{place}, w{place})  x{place + 1} = Abs(c{place})")
    head = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 3, h, w] x0) => (float[?, ?, ?, ?] x4)'
    model = parser.parse_model(f"{head} {{ {' '.join(lines)} }}")
    model.graph.initializer.extend(numpy_helper.from_array(w, f"w{n}") for n, (w, _) in enumerate(network.layers))
    return model.SerializeToString()
