"""FlexAttention beyond the node suite, against the same arithmetic in float64."""

import numpy as np
import pytest
from support.onnx_models import floats, from_text

import fuseline

MODEL = """({type}[b,4,l,8] q, {type}[b,2,s,8] k, {type}[b,2,s,6] v, float[l,s] bias) => ({type}[b,4,l,6] y) {{
    y = ai.onnx.preview.FlexAttention<scale=0.25,
        score_mod = scores (float[?,?,?,?] a) => (float[?,?,?,?] b) {{ b = Add(a, bias) }},
        prob_mod = weights (float[?,?,?,?] c) => (float[?,?,?,?] d) {{ d = Mul(c, c) }}>(q, k, v) }}"""


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("float", np.float32, 1e-5), ("float16", np.float16, 2e-3)])
def test_both_modifiers_with_shared_heads_and_an_outer_value(name, dtype, tolerance, tmp_path):
    fuseline.load(from_text(MODEL.format(type=name))).save(tmp_path / "m.fsl")
    model = fuseline.load(tmp_path / "m.fsl", strict=True)
    for batch, queries, keys in (2, 5, 7), (3, 2, 19):
        operands = floats(batch, 4, queries, 8), floats(batch, 2, keys, 8), floats(batch, 2, keys, 6)
        operands, bias = [x.astype(dtype) for x in operands], floats(queries, keys)
        query, key, value = (np.repeat(x.astype(np.float64), 4 // x.shape[1], 1) for x in operands)
        weights = np.exp(query @ key.mT * 0.25 + bias)
        expected = (weights / weights.sum(-1, keepdims=True)) ** 2 @ value
        np.testing.assert_allclose(model(*operands, bias), expected.astype(dtype), atol=tolerance, strict=True)
    assert model.stats.compilations == 1
