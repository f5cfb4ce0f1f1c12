"""Streams, against onnxruntime with the state passed in and out."""

import copy
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from support.decoders import FORMS, HEAD, KEY_HEADS, WORDS, PlainLoop, decoder, feeds
from support.onnx_models import assert_same, floats, session

import fuseline
from fuseline.errors import InputError, OperandError, RunError


@functools.cache
def loaded(form, dtype="float32"):
    return fuseline.load(decoder(form, dtype).SerializeToString(), strict=True)


def follow(stream, oracle, *counts, batch=1, seed=0, tolerance=1e-4):
    for count in counts:
        arrays = feeds(count, stream.length + count, batch, seed)
        assert_same(stream(*arrays), [oracle(*arrays)], tolerance)


def parsed(text, strict=True, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> graph {text}')
    return fuseline.load(model.SerializeToString(), strict=strict, **options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_conversation_outgrows_its_buffers(form, dtype):
    if (form, dtype) == ("stacked", "float16"):
        pytest.skip("onnxruntime has no such kernel")
    model = fuseline.load(decoder(form, dtype).SerializeToString(), strict=True)
    stream, tolerance = model.stream(), 1e-4 if dtype == "float32" else 5e-3
    follow(stream, PlainLoop(decoder(form, dtype)), 7, 1, 1, 3, 240, 1, 9, 1, 300, 1, tolerance=tolerance)
    assert stream.length == 564
    assert model.stats.compilations == 1 + (form == "merged")


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, "float32") for form in FORMS), ("grouped", "float16"), ("spelled", "float16")]
)
def test_a_step_takes_no_memory_in_proportion_to_the_cache(form, dtype):
    model = fuseline.load(decoder(form, dtype).SerializeToString(), strict=True)
    stream, cache_bytes = model.stream(), 900 * KEY_HEADS * HEAD * 2
    for total in range(3, 901, 3):
        stream(*feeds(3, total))
    steps = [feeds(1, total) for total in range(901, 1000)]
    tracemalloc.start()
    try:
        for arrays in steps:
            stream(*arrays)
        assert tracemalloc.get_traced_memory()[1] < cache_bytes / 4
    finally:
        tracemalloc.stop()
    # The workspace is as large for a step after 999 tokens, by the plan of a version that was compiled for that.
    fresh, past = fuseline.load(decoder(form, dtype).SerializeToString()), PlainLoop(decoder(form)).past
    shape = (*past[0].shape[:-2], 999, HEAD)
    state = {port.name: np.zeros(shape, dtype) for port in fresh.inputs if port.name.startswith("past")}
    fresh.stream()(*feeds(1, 1000), **state)
    assert fresh.stats.arena_bytes < cache_bytes / 4


@pytest.mark.parametrize("form", FORMS)
def test_copy_truncate_and_reset(form):
    stream, oracle = loaded(form).stream(), PlainLoop(decoder(form))
    follow(stream, oracle, 9)
    stream.truncate(6), oracle.truncate(6)
    follow(stream, oracle, 2, 1)
    branches = [(branch, copy.copy(oracle)) for branch in (stream.copy(), copy.copy(stream), copy.deepcopy(stream))]
    for _ in range(2):
        for seed, pair in enumerate([(stream, oracle), *branches]):
            follow(*pair, 1, 2, seed=seed)
    stream.truncate(0)
    follow(stream, PlainLoop(decoder(form)), 4, 1)
    stream.reset()
    assert stream.length == 0
    follow(stream, PlainLoop(decoder(form), batch=3), 5, 1, batch=3)
    for length in 7, -1, 1.0, None:
        with pytest.raises(InputError, match="length 6 cannot be truncated"):
            stream.truncate(length)


@pytest.mark.parametrize(("form", "side"), [("grouped", slice(4, None)), ("spelled", slice(3))])
def test_a_padded_batch(form, side):
    stream, oracle, (ids, mask) = loaded(form).stream(), PlainLoop(decoder(form), batch=2), feeds(7, 7, batch=2)
    mask[1, side] = 0
    assert_same(stream(ids, mask)[mask > 0], [oracle(ids, mask)[mask > 0]])
    for total in range(8, 14):
        ids, mask = feeds(1, total, batch=2)[0], np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        assert_same(stream(attention_mask=mask, input_ids=ids), [oracle(ids, mask)])


def test_streams_of_one_model_on_several_threads():
    model = fuseline.load(decoder("grouped").SerializeToString(), strict=True)

    def converse(seed):
        follow(model.stream(), PlainLoop(decoder("grouped")), 200 + 10 * seed, *[1] * 80, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))
    assert model.stats.compilations == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_refused_call_loses_nothing(form):
    stream, oracle = loaded(form).stream(max_length=12), PlainLoop(decoder(form))
    for count in 8, 1:
        ids, mask = feeds(count, stream.length + count)
        with pytest.raises(RunError, match=f"index {WORDS} is out of range"):
            stream(np.full_like(ids, WORDS), mask)
        with pytest.raises(InputError, match="'input_ids' has dtype float32"):
            stream(ids.astype(np.float32), mask)
        with pytest.raises(InputError, match="missing input 'attention_mask'"):
            stream(ids)
        with pytest.raises(InputError, match="13 long, but the stream's max_length is 12"):
            stream(*feeds(13 - stream.length, 13))
        follow(stream, oracle, count)
    follow(stream, oracle, 3)
    with pytest.raises(InputError, match="max_length"):
        stream(*feeds(1, 13))
    stream.truncate(10), oracle.truncate(10)
    follow(stream, oracle, 2)


@pytest.mark.parametrize("form", ["grouped", "spelled"])
def test_a_first_mask_that_is_too_long_invents_no_past(form):
    for total in 6, 9:
        with pytest.raises(fuseline.FuselineError):
            loaded(form).stream()(*feeds(5, total))


@pytest.mark.parametrize("form", FORMS)
def test_state_that_is_passed_is_copied(form):
    oracle = PlainLoop(decoder(form))
    oracle(*feeds(6, 6))
    stream, past = (
        loaded(form).stream(),
        {port.name: x.copy() for port, x in zip(oracle.ports, oracle.past, strict=True)},
    )
    before = copy.deepcopy(past)
    assert_same(stream(*feeds(1, 7), **past), [oracle(*feeds(1, 7))])
    assert all(np.array_equal(past[name], before[name]) for name in past)
    for array in past.values():
        array[...] = np.nan
    follow(stream, oracle, 1, 2)


def test_a_plain_call_beside_a_stream_writes_no_input():
    model, oracle = loaded("grouped"), PlainLoop(decoder("grouped"))
    follow(model.stream(), oracle, 6)
    past = [np.pad(x, [(0, 0), (0, 0), (0, 4), (0, 0)]) for x in oracle.past]
    result, *present = model(*feeds(1, 7), *past)
    assert_same(result, [oracle(*feeds(1, 7))])
    assert not any(x[:, :, 6:].any() or np.shares_memory(x, y) for x, y in zip(past, present, strict=True))


def test_a_saved_model_streams_without_compiling():
    model = fuseline.load(decoder("grouped").SerializeToString())
    model.stream()(*feeds(3, 3))
    again = pickle.loads(pickle.dumps(model))
    follow(again.stream(), PlainLoop(decoder("grouped")), 5, 1)
    assert again.stats.compilations == 0


def test_tensors_in_give_tensors_out():
    arrays = feeds(3, 3)
    result = loaded("grouped").stream()(*map(torch.from_numpy, arrays))
    assert_same(result.numpy(), [PlainLoop(decoder("grouped"))(*arrays)])


def test_bounds_hold():
    model = fuseline.load(decoder("grouped").SerializeToString(), bounds={"batch": 2, "seq": 20})
    follow(stream := model.stream(), PlainLoop(decoder("grouped")), 19, 1)
    with pytest.raises(InputError, match="bound of seq=20"):
        stream(*feeds(1, 21))


def test_a_bound_on_the_sequence_does_not_limit_an_unnamed_width():
    text = """(float[?,?] x, float[?,?] h) => (float[?,?] y, float[?,?] "h.next") {
        w = Constant<value=float[4,1] {1, 1, 1, 1}>()  a = MatMul(x, w)  b = MatMul(h, w)
        y = Add(a, b)  "h.next" = Add(x, h) }"""
    stream = parsed(text, bounds={"batch": 2, "seq": 2}).stream()
    assert [stream([[1, 1, 1, 1]]).tolist() for _ in range(2)] == [[[4]], [[8]]]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("declared", ["[b,4]", "[?,4]", "[other,4]"])
def test_fixed_state(declared, batch):
    text = f"(float[b,4] x, float{declared} h) => (float[?,4] y, float{declared} h_out)"
    text += "{ h_out = Add(x, h)  y = Neg(h_out) }"
    stream, rows = parsed(text).stream({"h": "h_out"}), floats(3, batch, 4)
    for x, total in zip(rows, rows.cumsum(0), strict=True):
        assert_same(stream(x), [-total])
    with pytest.raises(InputError, match="no state that grows"):
        stream.truncate(0)


def test_a_result_shares_no_memory_with_the_state():
    stream = parsed(
        '(float[2] x, float[2] h) => (float[2] y, float[2] "h.next") { y = Add(x, h)  "h.next" = Identity(y) }'
    ).stream()
    stream(np.ones(2, np.float32))[:] = 100
    assert stream([1, 1]).tolist() == [2, 2]


@pytest.mark.parametrize("names", [("n", "n", "n"), ("n", "past", "total"), ("?", "?", "?")])
@pytest.mark.parametrize("order", ["seen, x", "x, seen"])
def test_a_growing_axis_starts_empty_whatever_it_is_called(names, order):
    ports = '(float[{}] x, float[{}] seen) => (float[?] y, float[{}] "seen.next")'.format(*names)
    stream = parsed(ports + f'{{ "seen.next" = Concat<axis=0>({order})  y = Neg("seen.next") }}').stream()
    assert stream([1, 2]).tolist() == [-1, -2]
    assert stream([3]).tolist() == ([-1, -2, -3] if order == "seen, x" else [-3, -1, -2])


def test_a_cache_that_is_written_once():
    """As a merged decoder's cross-attention: the first call computes it, and later ones give an empty tensor for it."""
    text = """(float[n] x, float[m] "past_key_values.encoder", bool[1] use_cache_branch)
        => (float[?] y, float[m] "present.encoder") {
        y, "present.encoder" = If(use_cache_branch) <
            then_branch = a () => (float[?] kept, float[?] none) {
                kept = Neg("past_key_values.encoder")  none = Constant<value=float[0] {}>() },
            else_branch = b () => (float[?] same, float[?] twice) { same = Identity(x)  twice = Add(x, x) }> }"""
    stream = parsed(text).stream(max_length=2)
    assert [stream(x).tolist() for x in ([1, 2, 3], [0], [0])] == [[1, 2, 3], [-2, -4, -6], [-2, -4, -6]]
    assert stream([5], use_cache_branch=[False]).tolist() == [5]
    assert stream([0], [True]).tolist() == [-10]


def framer(before, after):
    """It gives whole frames of four samples, and keeps the rest for the next call."""
    return parsed(f"""(float[n] x, float[{before}] rest) => (float[?] y, float[{after}] "rest.next") {{
        zero = Constant<value=int64[1] {{0}}>()  four = Constant<value=int64[1] {{4}}>()
        all = Concat<axis=0>(rest, x)  count = Shape(all)  spare = Mod(count, four)  used = Sub(count, spare)
        y = Slice(all, zero, used)  "rest.next" = Slice(all, used, count) }}""")


def test_a_state_may_become_empty():
    stream = framer("before", "after").stream()
    frames = [stream(x).tolist() for x in ([1, 2, 3, 4, 5], [6, 7, 8], [9, 10, 11, 12])]
    assert frames == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]


@pytest.mark.parametrize("names", [("before", "after"), ("?", "?"), ("n", "after")])
def test_a_state_that_the_first_call_leaves_empty_is_not_the_batch(names):
    assert framer(*names).stream()([1, 2, 3, 4]).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("names", [("before", "after"), ("n", "n")])
def test_a_sliding_window_starts_empty(names):
    text = """(float[n] x, float[{}] seen) => (float[?] y, float[{}] "seen.next")""".format(*names)
    text += """{ start = Constant<value=int64[1] {-3}>()  end = Constant<value=int64[1] {9999}>()
        y = Concat<axis=0>(seen, x)  "seen.next" = Slice(y, start, end) }"""
    stream = parsed(text).stream()
    assert [stream(x).tolist() for x in ([1, 2, 3, 4], [5], [6])] == [[1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5, 6]]


@pytest.mark.parametrize("names", [("?", "?"), ("e", "e_out"), ("e", "e")])
def test_a_cross_attention_cache_does_not_count_as_text(names):
    text = """(float[n] x, float[e] heard, float[past] "past_key_values.0.decoder.key",
        float[{}] "past_key_values.0.encoder.key", bool[1] use_cache_branch)
        => (float[?] y, float[total] "present.0.decoder.key", float[{}] "present.0.encoder.key")""".format(*names)
    text += """{ "present.0.decoder.key" = Concat<axis=0>("past_key_values.0.decoder.key", x)
        y, "present.0.encoder.key" = If(use_cache_branch) <
            then_branch = a () => (float[?] kept, float[?] none) {
                kept = Neg("past_key_values.0.encoder.key")  none = Constant<value=float[0] {}>() },
            else_branch = b () => (float[?] first, float[?] twice) { first = Neg(x)  twice = Add(heard, heard) }> }"""
    stream, heard = parsed(text).stream(max_length=3), [1, 2, 3, 4]
    stream([1, 2], heard)
    assert stream.length == 2
    stream.truncate(1)
    assert stream([3], heard).tolist() == [-2, -4, -6, -8]


def test_state_that_is_passed_has_a_length_before_it_grows():
    text = """(float[n] x, float[past] seen) => (float[?] y, float[total] "seen.next") {
        "seen.next" = Concat<axis=0>(seen, x)  y = Neg("seen.next") }"""
    stream = parsed(text).stream(max_length=4)
    for seen in [1, 2], [3, 4, 5]:
        stream([], seen=seen)
        assert stream.length == len(seen)
    with pytest.raises(InputError, match="5 long, but the stream's max_length is 4"):
        stream([], seen=[1, 2, 3, 4, 5])
    stream.truncate(1)
    assert stream([6]).tolist() == [-3, -6]


def test_a_cache_that_is_passed_with_room_to_spare_can_be_truncated():
    stream, oracle = loaded("grouped").stream(), PlainLoop(decoder("grouped"))
    past = {port.name: np.zeros((1, KEY_HEADS, 64, HEAD), np.float32) for port in oracle.ports}
    assert_same(stream(*feeds(3, 3), **past), [oracle(*feeds(3, 3))])
    assert stream.length == 64
    stream.truncate(3)
    follow(stream, oracle, 1, 2)


def test_another_batch_is_refused_in_the_callers_terms():
    stream, oracle = loaded("grouped").stream(), PlainLoop(decoder("grouped"))
    follow(stream, oracle, 3)
    with pytest.raises(OperandError, match=r"4\), 'past_key_values.0.key' \(1, 2, 3, 16\), .* another batch, reset it"):
        stream(*feeds(1, 4, batch=2))
    follow(stream, oracle, 1)


@pytest.mark.parametrize("order", ["seen, x", "x, seen"])
def test_a_next_value_that_the_input_cannot_take(order):
    text = f'(float[2] x, float[2] seen) => (float[?] "seen.next") {{ "seen.next" = Concat<axis=0>({order}) }}'
    with pytest.raises(InputError, match=r"next value of 'seen' is float32\(4,\), but the model takes float32\(2\)"):
        parsed(text).stream()([1, 2])


def scattering(operator, reads="cache.next"):
    """It writes to a fixed cache, and then reads the rows in `pick`, which may fail."""
    write = {
        "TensorScatter": '"cache.next" = TensorScatter(cache, x, start)',
        "ScatterND": """one = Constant<value=int64[1] {1}>()  at = Unsqueeze(start, one)
            zero = Constant<value=int64[1,1] {0}>()  index = Concat<axis=1>(zero, at)  row = Squeeze(x, one)
            "cache.next" = ScatterND<reduction="add">(cache, index, row)""",
    }[operator]
    text = f"""(float[b,n,8] x, int64[b] start, int64[p] pick, float[b,4096,8] cache)
        => (float[b,p,8] y, float[b,4096,8] "cache.next") {{ {write}  y = Gather<axis=1>("{reads}", pick) }}"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> graph {text}')
    return fuseline.load(model.SerializeToString(), strict=True)


@pytest.mark.parametrize("operator", ["TensorScatter", "ScatterND"])
@pytest.mark.parametrize("reads", ["cache.next", "cache"])
def test_a_fixed_cache_survives_failures_and_branches(operator, reads):
    model, random = scattering(operator, reads), np.random.default_rng(0)
    passed, every = floats(1, 4096, 8), np.arange(6)
    branches = [(model.stream(), np.zeros_like(passed))]
    for turn in range(150):
        stream, cache = branches[place := random.integers(len(branches))]
        x, start, action = floats(1, 1, 8, seed=turn), random.integers(6, size=1), random.integers(8)
        named = {"cache": passed} if action == 0 else {}
        if turn == 0 or random.integers(3) == 0:
            with pytest.raises(RunError, match="out of range"):
                stream(x, start, [5000], **named)
        elif action == 1:
            branches.append((stream.copy(), cache))
        else:
            y, cache = model(x, start, every, named.get("cache", cache))
            np.testing.assert_array_equal(stream(x, start, every if turn % 2 else list(range(6)), **named), y)
            branches[place] = stream, cache
    np.testing.assert_array_equal(passed, floats(1, 4096, 8))
    assert model.stats.compilations == 2


@pytest.mark.parametrize(("operator", "batch"), [("TensorScatter", 1), ("TensorScatter", 3), ("ScatterND", 1)])
def test_a_step_copies_no_fixed_cache(operator, batch):
    model, x = scattering(operator), floats(batch, 1, 8)
    stream = model.stream()
    stream(x, [0] * batch, [0])
    tracemalloc.start()
    try:
        for position in range(1, 5):
            assert_same(stream(x, [position] * batch, [position]), [x])
        assert tracemalloc.get_traced_memory()[1] < 4096 * 8
    finally:
        tracemalloc.stop()
    assert model.stats.arena_bytes < 4096 * 8
    assert stream.length == 0


@pytest.mark.parametrize(("name", "dtype"), [("float", "float32"), ("float16", "float16")])
def test_attention_over_a_fixed_cache(name, dtype):
    new, cache = f"{name}[b,2,n,16]", f"{name}[b,2,4096,16]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 24]> graph
        ({new} q, {new} k, {new} v, int64[b] start, int64[b] end, {cache} past_k, {cache} past_v)
        => ({new} y, {cache} present_k, {cache} present_v) {{
        present_k = TensorScatter(past_k, k, start)  present_v = TensorScatter(past_v, v, start)
        y = Attention(q, present_k, present_v, , , , end) }}""")
    ours, oracle = fuseline.load(model.SerializeToString(), strict=True), session(model)
    stream, past = ours.stream(), [np.zeros((2, 2, 4096, 16), dtype)] * 2
    for start, end in (0, 1), (1, 6), (6, 7):
        arrays = [*floats(3, 2, 2, end - start, 16, seed=end).astype(dtype), np.full(2, start), np.full(2, end)]
        wanted, *past = oracle.run(None, {x.name: y for x, y in zip(oracle.get_inputs(), arrays + past, strict=True)})
        assert_same(stream(*arrays), [wanted], 5e-3)
    assert ours.stats.arena_bytes < past[0].nbytes / 4


def test_state_without_an_output_is_passed_once():
    text = """(float[2] "past_key_values.a", float[2] "past_key_values.b") => (float[2] y, float[2] "present.a") {
        "present.a" = Add("past_key_values.a", "past_key_values.b")  y = Neg("present.a") }"""
    stream = parsed(text).stream()
    with pytest.raises(InputError, match=r"no output for 'past_key_values\.b'"):
        stream()
    assert [stream(**{"past_key_values.b": [1, 2]}).tolist(), stream().tolist()] == [[-1, -2], [-2, -4]]


def test_a_model_that_is_not_one_native_call():
    text = """(float[n] x, float[m] seen) => (string[?] y, float[k] "seen.next") {
        "seen.next" = Concat<axis=0>(seen, x)  whole = Cast<to=7>("seen.next")  y = Cast<to=8>(whole) }"""
    stream = parsed(text).stream(max_length=3)
    assert [stream(x).tolist() for x in ([1, 2], [3])] == [["1", "2"], ["1", "2", "3"]]
    with pytest.raises(InputError, match="max_length"):
        stream([4])
    stream.truncate(1)
    assert stream([5]).tolist() == ["1", "5"]


def test_a_module(tmp_path):
    class Total(torch.nn.Module):
        def forward(self, x, total):
            total += x
            return total * 2, total

    torch.jit.save(torch.jit.script(Total()), tmp_path / "total.pt")
    model, x = fuseline.load(tmp_path / "total.pt"), np.float32([1, 2])
    stream = model.stream({"total": "output1"})
    with pytest.raises(InputError, match="Pass it in the first call"):
        stream(x)
    assert [stream(x, total=x).tolist(), stream.copy()(x).tolist(), stream(x).tolist()] == [[4, 8], [6, 12], [6, 12]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pair them with state="),
        ({"state": {"x": "z"}}, "state names 'z'"),
        ({"state": {"y": "y"}}, "state names 'y'"),
        ({"state": ["x"]}, "state must map"),
        ({"state": {"x": "y"}, "max_length": 0}, "max_length must be a positive integer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        parsed("(float[2] x) => (float[2] y) { y = Neg(x) }").stream(**options)
