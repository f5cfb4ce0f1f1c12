"""Tiny decoders with a cache, in each form that exporters write, and a plain loop over one as the oracle."""

import numpy as np
from onnx import TensorProto, helper
from support.onnx_models import declare, floats, make_graph, make_model, node, session

WORDS, HEADS, KEY_HEADS, HEAD, LAYERS = 50, 4, 2, 16, 2
FORMS = ["grouped", "standard", "spelled", "stacked", "merged"]


def _layer(form, n, past, present, suffix=""):
    """Nodes from `x{n}` to `x{n + 1}`. An empty name in `past` means that there is none."""
    x, y, q, k, v, mixed = (
        f"{name}{suffix}" for name in (f"x{n}", f"x{n + 1}", f"q{n}", f"k{n}", f"v{n}", f"mixed{n}")
    )
    nodes = [node("MatMul", [x, f"w{part}{n}"], [name]) for part, name in zip("qkv", (q, k, v), strict=True)]
    if form == "grouped":
        operands = [q, k, v, *past, "last", "total", "cos", "sin"]
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
        nodes.append(node("GroupQueryAttention", operands, [mixed, *present], domain="com.microsoft", **heads))
    elif form == "stacked":
        nodes = [
            node(
                "Attention",
                [x, f"wqkv{n}", "bias", "", *past],
                [mixed, *present],
                domain="com.microsoft",
                num_heads=HEADS,
                unidirectional=1,
            )
        ]
    elif form == "spelled":
        nodes += _spelled_out(q, k, v, past, present, mixed)
    else:
        heads = {"q_num_heads": HEADS, "kv_num_heads": KEY_HEADS, "is_causal": 1}
        nodes.append(node("Attention", [q, k, v, "", *past], [mixed, *present], **heads))
    return [*nodes, node("Add", [x, mixed], [y])]


def _spelled_out(q, k, v, past, present, mixed):
    nodes = []
    for x in q, k, v:
        nodes += [
            node("Reshape", [x, "split"], [f"{x}.split"]),
            node("Transpose", [f"{x}.split"], [f"{x}.heads"], perm=[0, 2, 1, 3]),
        ]
    for x, before, after in zip((k, v), past, present, strict=True):
        nodes += [
            node("Concat", [before, f"{x}.heads"], [after], axis=-2),
            node("Unsqueeze", [after, "two"], [f"{x}.single"]),
            node("Expand", [f"{x}.single", "repeats"], [f"{x}.repeated"]),
            node("Shape", [after], [f"{x}.tail"], start=2),
            node("Concat", ["front", f"{x}.tail"], [f"{x}.shape"], axis=0),
            node("Reshape", [f"{x}.repeated", f"{x}.shape"], [f"{x}.all"]),
        ]
    return [
        *nodes,
        node("Transpose", [f"{k}.all"], [f"{k}.columns"], perm=[0, 1, 3, 2]),
        node("MatMul", [f"{q}.heads", f"{k}.columns"], [f"{q}.products"]),
        node("Add", [f"{q}.products", "penalty"], [f"{q}.scores"]),
        node("Softmax", [f"{q}.scores"], [f"{q}.weights"], axis=-1),
        node("MatMul", [f"{q}.weights", f"{v}.all"], [f"{q}.mixed"]),
        node("Transpose", [f"{q}.mixed"], [f"{q}.rows"], perm=[0, 2, 1, 3]),
        node("Reshape", [f"{q}.rows", "joined"], [mixed]),
    ]


def decoder(form, dtype="float32"):
    """It takes `input_ids` and `attention_mask`. As onnxruntime-genai's builder does, it leaves the head size open."""
    width, parts = HEADS * HEAD, [""] if form == "stacked" else [".key", ".value"]
    cache = [[f"{n}{part}" for part in parts] for n in range(LAYERS)]
    weights = {"table": floats(WORDS, width), "bias": floats(3 * width)}
    weights |= {name: turn(floats(2000, HEAD // 2)) for name, turn in (("cos", np.cos), ("sin", np.sin))}
    for n in range(LAYERS):
        sizes = {"q": width, "k": KEY_HEADS * HEAD, "v": KEY_HEADS * HEAD, "qkv": 3 * width}
        weights |= {f"w{part}{n}": floats(width, size, seed=n + ord(part[0])) / 12 for part, size in sizes.items()}
    weights = {name: x.astype(dtype) for name, x in (weights | {"hidden": np.float32(-1e4)}).items()}
    weights |= {
        "one": [1],
        "two": [2],
        "middle": [1, 2],
        "split": [0, 0, -1, HEAD],
        "joined": [0, 0, width],
        "front": [0, HEADS],
    }
    weights |= {"repeats": [1, 1, HEADS // KEY_HEADS, 1, 1], "unit": np.int32(1)}
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("ReduceSum", ["attention_mask", "one"], ["counts"], keepdims=0),
        node("Cast", ["counts"], ["short_counts"], to=TensorProto.INT32),
        node("Sub", ["short_counts", "unit"], ["last"]),
        node("Shape", ["attention_mask"], ["lengths"], start=1),
        node("Cast", ["lengths"], ["total"], to=TensorProto.INT32),
        node("Sub", ["one", "attention_mask"], ["padding"]),
        node("Cast", ["padding"], ["padded"], to=code),
        node("Mul", ["padded", "hidden"], ["penalties"]),
        node("Unsqueeze", ["penalties", "middle"], ["penalty"]),
    ]

    def body(has_past, suffix):
        steps = [node("Gather", ["table", "input_ids"], [f"x0{suffix}"])]
        for n, names in enumerate(cache):
            past = [f"past_key_values.{name}" if has_past else f"empty{suffix}" for name in names]
            steps += _layer(form, n, past, [f"present.{name}{suffix}" for name in names], suffix)
        return steps, [f"x{LAYERS}{suffix}", *(f"present.{name}{suffix}" for names in cache for name in names)]

    inputs = [
        declare("input_ids", "int64", ["batch", "length"]),
        declare("attention_mask", "int64", ["batch", "total"]),
    ]
    steps, results = body(True, "")
    if form == "merged":
        emptying = node("Slice", ["past_key_values.0.key", "zero", "zero", "two"], ["empty.first"])
        (later, later_results), (first, first_results) = body(True, ".later"), body(False, ".first")
        branches = {
            "then_branch": make_graph(later, [], later_results),
            "else_branch": make_graph([emptying, *first], [], first_results),
        }
        steps, weights["zero"] = [node("If", ["use_cache_branch"], results, **branches)], [0]
    heads = [2, "batch", HEADS] if form == "stacked" else ["batch", KEY_HEADS]
    inputs += [declare(f"past_key_values.{x}", dtype, [*heads, "past", "head"]) for names in cache for x in names]
    inputs += [declare("use_cache_branch", "bool", [1])] * (form == "merged")
    outputs = [declare(results[0], dtype, ["batch", "length", width])]
    outputs += [declare(name, dtype, [*heads, "total", "head"]) for name in results[1:]]
    model = make_model(nodes + steps, inputs, outputs, opset=23, **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


class PlainLoop:
    """onnxruntime, with the cache passed in and out."""

    def __init__(self, model, batch=1):
        self.session = session(model)
        self.ports = [port for port in self.session.get_inputs() if port.name.startswith("past")]
        sizes, dtype = {"batch": batch, "past": 0, "head": HEAD}, "float16" if "16" in self.ports[0].type else "float32"
        self.past = [np.zeros([sizes.get(size, size) for size in port.shape], dtype) for port in self.ports]

    def __call__(self, ids, mask):
        feed = {"input_ids": ids, "attention_mask": mask, "use_cache_branch": np.array([self.past[0].size > 0])}
        feed |= {port.name: x for port, x in zip(self.ports, self.past, strict=True)}
        result, *self.past = self.session.run(None, {port.name: feed[port.name] for port in self.session.get_inputs()})
        return result

    def truncate(self, length):
        self.past = [np.ascontiguousarray(x[..., :length, :]) for x in self.past]


def feeds(count, total, batch=1, seed=0):
    """`count` new tokens, which make `total`."""
    return np.random.default_rng([seed, total]).integers(0, WORDS, (batch, count)), np.ones((batch, total), np.int64)
