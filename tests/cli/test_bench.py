import importlib.util
import math
import re

import numpy as np
import onnx
import pytest

from fuseline.cli.support.outputs import difference
from fuseline.cli.support.peers import Peer
from fuseline.cli.support.samples import make_inputs
from fuseline.cli.support.timing import format_ratio
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.ir.types import FLOAT32, INT64

BENCH = "bench model.onnx --seconds 0.01"


@pytest.mark.parametrize(
    ("arguments", "batch"), [("", 1), ("--shape x=5x3", 5), ("--shape batch=7", 7), ("ids=[1,2]", 2)]
)
def test_a_named_size_is_the_same_in_every_input(arguments, batch, command):
    printed = command(f"{BENCH} {arguments}").out
    assert f"x: float32[{batch}, 3]" in printed and f"ids: int64[{batch}]" in printed
    assert re.search(r"^fuseline +[\d.]+ [mu]?s ", printed, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--shape x=2xthree", "--shape takes a name and sizes"),
        ("--shape x=2x3:long", "'long' is not one of"),
        ("--shape 2x3", "--shape takes a name and sizes"),
        ("--shape y=2x3", "the model takes 'x', 'gain', 'ids'"),
        ("--shape x=2x4", "The inputs were made up"),
        ("--shape x=1000000000000000000x3", "not enough memory"),
        ("gain=1 --shape gain=1", "'gain' is given"),
        ("--against torch", "torch cannot run this model: it runs only TorchScript"),
    ],
)
def test_a_refusal_names_its_cause(arguments, problem, command):
    assert problem in command(f"{BENCH} {arguments}", status=1).err


def test_it_says_when_the_first_result_was_not_compiled(command):
    assert "first result came from" not in command(BENCH).out
    assert "first result came from the disk cache" in command(BENCH).out
    command("compile model.onnx -o model.fsl")
    assert "first result came from the file's own code" in command("bench model.fsl --seconds 0.01").out


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_peer_is_timed_and_compared(engine, command):
    if importlib.util.find_spec(engine) is None:
        assert f"pip install {engine}" in command(f"{BENCH} --against {engine}", status=1).err
    else:
        assert re.search(rf"^{engine} .*x +0.0e\+00$", command(f"{BENCH} --against {engine}").out, re.MULTILINE)


def test_outputs_that_differ_fail_the_command(command, monkeypatch):
    first_result = Peer.first_result
    monkeypatch.setattr(Peer, "first_result", lambda peer: ([x + 1 for x in first_result(peer)[0]], 1.0))
    assert "differ from onnxruntime's" in command(f"{BENCH} --against onnxruntime", status=1).err


def test_a_model_that_draws_random_numbers_is_not_compared(command, write_model):
    write_model("noise (float[64] x) => (int64[1, n] y) { u = RandomUniformLike (x) b = Round (u) y = NonZero (b) }")
    for options in "--against onnxruntime", "--against onnxruntime", "--precision int8":  # The second finds its code.
        printed = command(f"{BENCH} {options}").out
        assert "draws random numbers" in printed and re.search(r"x +random\n", printed) and "inf" not in printed


def test_noise_that_is_scaled_to_nothing_is_compared(command, write_model):
    write_model("quiet (float[64] x) => (float[64] y) { u = RandomUniformLike (x) z = Floor (u) y = Add (x, z) }")
    printed = command(f"{BENCH} --against onnxruntime").out
    assert "random" not in printed and "0.0e+00" in printed


@pytest.mark.parametrize(
    ("ratio", "text"), [(12.345, "12.35x"), (0.5, "0.50x"), (0.042, "0.042x"), (3e-5, "0.000030x")]
)
def test_a_speed_keeps_two_digits(ratio, text):
    assert format_ratio(ratio) == text


def test_made_up_inputs_are_likely_ones():
    ports = [
        Port("image", FLOAT32, (None, "channels", "height", "width")),
        Port("attention_mask", INT64, ("batch_size", "sequence")),
    ]
    image, mask = make_inputs(ports, [], {}).values()
    assert (image.shape, image.dtype, mask.shape, mask.dtype) == ((1, 3, 224, 224), FLOAT32, (1, 128), INT64)
    assert mask.all() and image.std() > 0
    with pytest.raises(InputError, match="states no shape for input 'x'"):
        make_inputs([Port("x")], [], {})


def test_a_file_without_types_takes_them_from_the_options_and_keeps_its_defaults():
    inputs = make_inputs([Port("ids"), Port("gain", containers=("optional",))], ["ids=2x5:int64"], {})
    assert {name: (x.shape, x.dtype) for name, x in inputs.items()} == {"ids": ((2, 5), INT64)}


@pytest.mark.parametrize(
    ("actual", "expected", "wanted"),
    [
        ([1.0, 5.0], [1.0, 4.0], 0.25),
        ([math.nan, -math.inf, 0.0], [math.nan, -math.inf, 0.0], 0),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.inf], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([100_000], [100_001], math.inf),
        ([], [], 0),
    ],
)
def test_difference(actual, expected, wanted):
    assert difference(np.array(actual), np.array(expected)) == wanted


def test_the_profile_names_each_kernel_s_source_operators(command):
    table = command(f"{BENCH} --profile").out.partition("source operators\n")[2].splitlines()
    assert table and all("onnx::" in row for row in table)
    assert sum(float(re.search(r"([\d.]+)%", row)[1]) for row in table) == pytest.approx(100, abs=0.5)


@pytest.mark.parametrize(("option", "percentages"), [("", 2), ("--precision int8", 1)])
def test_only_a_product_of_floats_has_a_share_of_the_peak(option, percentages, command):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[64,256] x) => (float[64,256] y) { y = MatMul(x, w) }'
    )
    weight = np.random.default_rng(0).normal(size=(256, 256)).astype(FLOAT32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "product.onnx")
    table = command(f"bench product.onnx --seconds 0.01 --profile {option}").out.partition("source operators\n")[2]
    assert max(row.count("%") for row in table.splitlines()) == percentages
