"""Loading and calling ONNX models: control flow, changing sizes, and what a wrong call is told."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import parser
from support.seeded import normal

import fuseline
from fuseline.runtime.function import MOST_VERSIONS


def onnx_bytes(text):
    return parser.parse_model('<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>' + text).SerializeToString()


def assert_like_onnxruntime(model, data, **feeds):
    results = model(**feeds)
    expected = onnxruntime.InferenceSession(data).run(None, feeds)
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)


LOOP_WITH_IF = onnx_bytes("""
g (float[rows, 5] x, int64 count) => (float[rows, 5] y, float[?] sums) <bool go = {1}, float zero = {0}> {
  y, sums = Loop(count, go, x) <
  body = b (int64 i, bool more, float[rows, 5] v) => (bool again, float[rows, 5] w, float s) {
    again = Identity(more)
    s = ReduceSum <keepdims = 0> (v)
    positive = Greater(s, zero)
    w = If(positive) <
      then_branch = t () => (float[rows, 5] a) { c = Cos(v) a = Sub(v, c) },
      else_branch = e () => (float[rows, 5] b) { d = Abs(x) b = Add(v, d) }>
  }>
}""")
NONZERO_GATHER = onnx_bytes("""
g (float[n] x) => (float[1, ?] y) {
  kept = Relu(x)
  where = NonZero(kept)
  picked = Gather(x, where)
  y = Sqrt(picked)
}""")
SUM = onnx_bytes(
    "g (float[batch, 3, 4, 4] image, float[batch, 1, 1, 1] shift) => (float[] y) { y = Add(image, shift) }"
)
LOOKUP = onnx_bytes("g (float[4, 3] table, int64[n] ids) => (float[n, 3] y) { y = Gather(table, ids) }")


def test_a_loop_with_an_if_inside_compiles_once():
    model = fuseline.load(LOOP_WITH_IF, strict=True)
    for rows, count in (3, 6), (1, 1), (40, 11), (7, 0):
        assert_like_onnxruntime(model, LOOP_WITH_IF, x=normal(rows, 5), count=np.array(count))
    assert (model.stats.compilations, model.stats.fallback_ops) == (1, [])


def test_nonzero_feeding_a_gather_compiles_once():
    model = fuseline.load(NONZERO_GATHER, strict=True)
    for x in normal(9), normal(1), -np.ones(20, np.float32), normal(5000), normal(0):
        assert_like_onnxruntime(model, NONZERO_GATHER, x=x)
    assert (model.stats.compilations, model.stats.fallback_ops) == (1, [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, s: m(x), "missing input 'shift'"),
        (lambda m, x, s: m(x, s, s), "3 inputs were given"),
        (lambda m, x, s: m(x, offset=s), "no input 'offset'.*'image', 'shift'"),
        (lambda m, x, s: m(x, s, image=x), "'image' was given twice"),
        (lambda m, x, s: m(x.astype(np.float64), s), "'image' has dtype float64.*float32"),
        (lambda m, x, s: m(x.transpose(0, 2, 3, 1), s), r"\(2, 4, 4, 3\).*\(batch, 3, 4, 4\). Is it channels-last"),
        (lambda m, x, s: m(x[0], s), "lack a batch axis"),
        (lambda m, x, s: m(x, normal(3, 1, 1, 1)), "do not broadcast"),
        (lambda m, x, s: m(None, s), "'image' must be an array"),
    ],
)
def test_a_wrong_call_is_named_and_leaves_the_model_working(call, message):
    model, image, shift = fuseline.load(SUM), normal(2, 3, 4, 4), normal(2, 1, 1, 1)
    for _ in "cold", "warm":
        with pytest.raises(fuseline.FuselineError, match=message):
            call(model, image, shift)
        np.testing.assert_array_equal(model(image, shift), image + shift)
    assert model.stats.compilations == 1


def test_an_index_out_of_range_is_named_and_leaves_the_model_working():
    model, table = fuseline.load(LOOKUP), normal(4, 3)
    for wrong in 4, -5, 2**40:
        with pytest.raises(fuseline.FuselineError, match=f"Gather.*index {wrong} is out of range.* size 4"):
            model(table, np.array([0, wrong]))
        np.testing.assert_array_equal(model(table, [-1, 2]), table[[-1, 2]])


def test_every_unknown_operator_is_listed_at_once():
    text = "g (float[2] x) => (float[2] y) { a = acme.Warp(x) b = Relu(a) y = acme.Weft(b) }"
    with pytest.raises(fuseline.FuselineError, match=r"Warp.*Weft"):
        fuseline.load(onnx_bytes(text), strict=True)


def test_a_shared_name_is_guarded_and_not_trusted(monkeypatch, capsys):
    monkeypatch.setenv("FUSELINE_LOG", "guards")
    model = fuseline.load(SUM)
    for images, shifts in (2, 2), (5, 1), (3, 3), (9, 1):
        image, shift = normal(images, 3, 4, 4), normal(shifts, 1, 1, 1)
        np.testing.assert_array_equal(model(image, shift), image + shift)
    assert (model.stats.compilations, model.stats.guard_failures) == (2, 1)
    assert "input 'shift' has shape (1, 1, 1, 1), not (5, 1, 1, 1)" in capsys.readouterr().err


def test_versions_are_bounded_in_number():
    data = onnx_bytes("g (float[2, 2, 2, 2, 2] x, int64[2] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    model, x = fuseline.load(data), normal(2, 2, 2, 2, 2)
    pairs = [(a, b) for a in range(5) for b in range(5) if a != b][: MOST_VERSIONS + 1]
    for axes in [*pairs, pairs[-1]]:
        np.testing.assert_allclose(model(x, np.array(axes)), x.sum(axes, keepdims=True), atol=1e-5)
    assert model.stats.compilations == len(pairs)
    assert len(model._function.versions) == MOST_VERSIONS


def test_a_bound_is_enforced_by_name():
    model = fuseline.load(SUM, bounds={"batch": 4})
    for batch in 4, 1:
        assert model(normal(batch, 3, 4, 4), normal(batch, 1, 1, 1)).shape[0] == batch
    with pytest.raises(fuseline.FuselineError, match=r"size 5 on axis 0.*batch=4"):
        model(normal(5, 3, 4, 4), normal(5, 1, 1, 1))
    assert model.stats.compilations == 1


def test_torch_in_gives_torch_out():
    image, shift = torch.randn(2, 4, 4, 3).permute(0, 3, 1, 2), torch.randn(2, 1, 1, 1)
    assert torch.equal(fuseline.load(SUM)(image, shift=shift), image + shift)
