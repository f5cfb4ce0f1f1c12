"""onnxruntime's own operators, as one-node models, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support.seeded import RNG, normal

import fuseline

BATCH, LENGTH, HEADS, SIZE, PAST = 2, 5, 4, 16, 3
HIDDEN = HEADS * SIZE


def ints(values):
    return np.array(values, np.int32)


def check(kind, inputs, outputs=1, skipped=(), **attrs):
    """An input that is None is left out. The first axes of the first input are dynamic."""
    model, feed = build(kind, inputs, outputs, skipped, **attrs)
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    results = fuseline.load(model, threads=1, strict=True)(**feed)
    for got, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def build(kind, inputs, outputs=1, skipped=(), domain="com.microsoft", **attrs):
    feed = {f"x{place}": x for place, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    results = ["" if place in skipped else f"y{place}" for place in range(outputs)]
    shapes = {name: x.shape for name, x in feed.items()}
    if inputs[0].ndim == 3:
        shapes["x0"] = ("batch", "length", inputs[0].shape[2])
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, domain=domain, **attrs)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), shapes[n])
            for n, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString(), feed


def tokens(width=HIDDEN, length=LENGTH):
    return normal(BATCH, length, width)


def test_activations():
    check("Gelu", [tokens()])
    check("BiasGelu", [tokens(), normal(HIDDEN)])
    check("FastGelu", [tokens()])
    check("FastGelu", [tokens(), normal(HIDDEN)])
    check("QuickGelu", [tokens()])
    check("QuickGelu", [tokens()], alpha=0.5)


def test_fused_matmul():
    check("FusedMatMul", [normal(2, 4, 3), normal(5, 4)], transA=1, transB=1, alpha=0.5)
    check("FusedMatMul", [normal(3, 2, 6, 4), normal(4, 2, 6, 5)], transBatchA=1, transBatchB=1)
    check("FusedMatMul", [normal(4, 2, 3), normal(2, 4, 5)], transBatchA=1, transA=1)


def test_quantized_products():
    # Seven bits, since onnxruntime's products of whole bytes saturate on some CPUs.
    signed, unsigned = RNG.integers(-64, 64, (HIDDEN, 7), np.int8), RNG.integers(0, 128, (HIDDEN, 7), np.uint8)
    step = np.float32([0.01])
    check("DynamicQuantizeMatMul", [tokens(), signed, step])
    check("DynamicQuantizeMatMul", [tokens(), unsigned, abs(normal(7)) / 100, unsigned[0], normal(7)])
    check("MatMulIntegerToFloat", [unsigned.T.copy(), signed, step, step, np.uint8([9]), np.int8([-3]), normal(7)])


def test_layer_norms():
    gamma, beta, bias = normal(3, HIDDEN)
    check("SkipLayerNormalization", [tokens(), tokens(), gamma])
    check("SkipLayerNormalization", [tokens(), tokens()[0], gamma, beta, bias], 4, (1, 2), epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", [tokens(), tokens(), gamma, bias], 4, (1, 2))
    check("SimplifiedLayerNormalization", [tokens(), gamma], domain="")
    check("SimplifiedLayerNormalization", [tokens(), normal(LENGTH, HIDDEN)], 2, domain="", axis=1, epsilon=0.1)


PADDED = ints([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def test_embedding():
    ids, segment_ids, position_ids = (ints(RNG.integers(0, n, (BATCH, LENGTH))) for n in (20, 2, 9))
    words, positions, segments, (gamma, beta) = (normal(rows, HIDDEN) for rows in (20, 9, 2, 2))
    check("EmbedLayerNormalization", [ids, segment_ids, words, positions, segments, gamma, beta, PADDED], 3)
    check("EmbedLayerNormalization", [ids, None, words, positions, None, gamma, beta, None, position_ids], 2)
    model, feed = build("EmbedLayerNormalization", [ids - 20, None, words, positions, None, gamma, beta])
    with pytest.raises(fuseline.FuselineError, match="out of range"):
        fuseline.load(model)(**feed)


MASKS = {
    "none": None,
    "ends": ints([5, 3]),
    "ends and starts": ints([5, 4, 2, 0]),
    "keys": PADDED,
    "whole row": PADDED * ints([[1], [0]]),
    "pairs": ints(RNG.integers(0, 2, (BATCH, LENGTH, LENGTH)) | np.eye(LENGTH, dtype=int)),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    operands = [tokens(), normal(HIDDEN, 3 * HIDDEN) / 8, normal(3 * HIDDEN), MASKS[mask]]
    check("Attention", operands, num_heads=HEADS, mask_filter_value=-100.0)


def test_attention_options():
    x, weights, bias = tokens(), normal(HIDDEN, 3 * HIDDEN) / 8, normal(3 * HIDDEN)
    past, extra = normal(2, BATCH, HEADS, PAST, SIZE), normal(1, HEADS, LENGTH, LENGTH)
    check("Attention", [x, weights, bias, None, past], 2, num_heads=HEADS, unidirectional=1)
    check("Attention", [x, weights, bias, PADDED, None, extra], num_heads=HEADS, scale=0.1, unidirectional=1)
    check("Attention", [x, weights, bias], num_heads=HEADS, qkv_hidden_sizes=[48, 48, 96])


def test_multi_head_attention():
    bias, cache = normal(3 * HIDDEN), list(normal(2, BATCH, HEADS, PAST, SIZE))
    for mask in PADDED, ints([5, 2]), MASKS["pairs"]:
        check("MultiHeadAttention", [tokens(), tokens(), tokens(), bias, mask], num_heads=HEADS)
    check("MultiHeadAttention", [tokens(), tokens(length=7), tokens(32, 7)], num_heads=HEADS, scale=0.3)
    check("MultiHeadAttention", [tokens(), *cache, bias], num_heads=HEADS)
    extra = normal(BATCH, 1, LENGTH, LENGTH + PAST)
    operands = [tokens(), tokens(), tokens(), bias, None, extra, *cache]
    check("MultiHeadAttention", operands, 3, num_heads=HEADS, unidirectional=1)


def rotations(pairs):
    angles = normal(16, pairs)
    return [np.cos(angles), np.sin(angles)]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    ids = RNG.integers(0, 16, (BATCH, LENGTH))
    check("RotaryEmbedding", [tokens(), ids, *rotations(SIZE // 2)], interleaved=interleaved)
    split = normal(BATCH, HEADS, LENGTH, SIZE)
    check("RotaryEmbedding", [split, np.array([3]), *rotations(SIZE // 2)], interleaved=interleaved)
    partly = {"num_heads": HEADS, "rotary_embedding_dim": 8, "interleaved": interleaved}
    check("RotaryEmbedding", [tokens(), ids, *rotations(4)], **partly)


GROUPED = {"num_heads": HEADS, "kv_num_heads": 2}


def grouped(length, held, ends):
    cache = list(normal(2, len(ends), 2, held, SIZE))
    new = [normal(len(ends), length, heads * SIZE) for heads in (HEADS, 2, 2)]
    return [*new, *cache, ints(ends) - 1, ints(max(ends))]


@pytest.mark.parametrize(
    ("length", "held", "ends"),
    [(5, 0, [5, 5]), (5, 0, [5, 3]), (1, 6, [7, 4]), (1, 12, [7, 4]), (3, 4, [7])],
    ids=["prompt", "padded prompt", "step", "step in a buffer", "second prompt"],
)
def test_group_query_attention(length, held, ends):
    check("GroupQueryAttention", grouped(length, held, ends) + rotations(SIZE // 2), 3, do_rotary=1, **GROUPED)


def test_group_query_attention_options():
    check("GroupQueryAttention", grouped(3, 4, [7]), 3, local_window_size=2, scale=0.2, **GROUPED)
    check("GroupQueryAttention", grouped(3, 4, [7]), 3, causal=0, **GROUPED)
    biased = [*grouped(1, 4, [5, 5]), None, None, None, normal(1, HEADS, 1, 5)]
    check("GroupQueryAttention", biased, 3, softcap=1.5, **GROUPED)
    query, key, value, *rest = grouped(1, 4, [5, 3])
    packed = [np.concatenate([query, key, value], 2), None, None, *rest, *rotations(SIZE // 2), np.array([[9], [2]])]
    check("GroupQueryAttention", packed, 3, do_rotary=1, rotary_interleaved=1, **GROUPED)


def test_lengths_beyond_the_cache_are_refused():
    model, feed = build("GroupQueryAttention", grouped(1, 2, [7, 4]), 3, **GROUPED)
    with pytest.raises(fuseline.FuselineError, match="seqlens_k"):
        fuseline.load(model)(**feed)


@pytest.mark.parametrize(
    ("name", "kind", "inputs", "attrs"),
    [
        ("do_rotary", "Attention", [tokens(), normal(HIDDEN, 3 * HIDDEN)], {"num_heads": HEADS, "do_rotary": 1}),
        ("head_sink", "GroupQueryAttention", [*grouped(1, 2, [3]), *[None] * 4, normal(HEADS)], GROUPED),
        ("kv_cache_bit_width", "GroupQueryAttention", grouped(1, 2, [3]), GROUPED | {"kv_cache_bit_width": 4}),
        ("'scale' = 2", "RotaryEmbedding", [tokens(), np.zeros(1, int), normal(9, 8), normal(9, 8)], {"scale": 2.0}),
        ("input 1", "Gelu", [tokens(), tokens()], {}),
    ],
)
def test_what_is_not_handled_is_refused_by_name(name, kind, inputs, attrs):
    model, _ = build(kind, inputs, **attrs)
    with pytest.raises(fuseline.FuselineError, match=f"{kind}.*{name}"):
        fuseline.load(model)


def test_a_packed_query_is_refused():
    model, feed = build("MultiHeadAttention", [normal(BATCH, LENGTH, HEADS, 3, SIZE)], num_heads=HEADS)
    with pytest.raises(fuseline.FuselineError, match="packed 'query'"):
        fuseline.load(model, strict=True)(**feed)


def test_generation_through_group_query_attention_compiles_at_most_twice():
    proto = onnx.load_model_from_string(build("GroupQueryAttention", grouped(5, 0, [5]), 3, **GROUPED)[0])
    for info, axis, name in zip(proto.graph.input, [1, 1, 1, 2, 2], ["length"] * 3 + ["past"] * 2, strict=False):
        info.type.tensor_type.shape.dim[axis].dim_param = name
    ours, theirs = fuseline.load(proto.SerializeToString()), onnxruntime.InferenceSession(proto.SerializeToString())
    for length, held in (5, 0), (1, 5), (1, 6), (1, 7), (3, 8):
        feed = {f"x{place}": x for place, x in enumerate(grouped(length, held, [held + length]))}
        for got, wanted in zip(ours(**feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)
    assert ours.stats.compilations <= 2
