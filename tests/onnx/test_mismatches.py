"""Operands that do not fit are refused rather than broadcast, and old opsets are not given a newer meaning."""

import numpy as np
import pytest
import torch
from onnx import helper
from support.onnx_models import check_against_onnxruntime, declare, floats, make_model, node

import fuseline
from fuseline.errors import FuselineError, UnsupportedError


def zeros(*shape):
    return np.zeros(shape, np.int64)


@pytest.mark.parametrize(
    ("name", "attrs", "operands"),
    [
        ("ScatterElements", {}, [floats(3, 4), zeros(1, 4), floats(1, 4)]),
        ("ScatterElements", {"reduction": "add"}, [floats(3, 4), zeros(2, 4), floats(2, 4)]),
        ("ScatterND", {}, [floats(3, 4), zeros(1, 1), floats(1, 4)]),
        ("ScatterND", {}, [floats(3, 4), zeros(1, 2, 2), floats(1, 2)]),
        ("ReverseSequence", {}, [floats(3, 2), zeros(2) + 2]),
        ("Conv", {}, [floats(1, 2, 5), floats(3, 2, 1), floats(3)]),
        ("MaxUnpool", {"kernel_shape": [2]}, [floats(1, 1, 2), np.int64([[[0, 2]]])]),
    ],
)
def test_last_operand_is_not_broadcast(name, attrs, operands):
    inputs = [declare(f"x{place}", x.dtype, [None] * x.ndim) for place, x in enumerate(operands)]
    proto = make_model([node(name, [port.name for port in inputs], ["y"], **attrs)], inputs, ["y"])
    model = check_against_onnxruntime(proto, operands)
    with pytest.raises(FuselineError, match="expected shape"):
        model(*operands[:-1], operands[-1][..., :1])


@pytest.mark.parametrize(
    ("name", "attrs", "shapes"),
    [
        *(("BatchNormalization", {}, [[1] if n == short else [3] for n in range(4)]) for short in range(4)),
        ("InstanceNormalization", {}, [[1], [3]]),
        ("LayerNormalization", {}, [[4, 1, 1, 5]]),
        ("Conv", {"kernel_shape": [2]}, [[1, 3, 3]]),
        ("ConvTranspose", {"kernel_shape": [2]}, [[3, 1, 3]]),
    ],
)
def test_a_parameter_of_the_wrong_shape_is_refused(name, attrs, shapes):
    weights = {f"w{place}": np.ones(shape, np.float32) for place, shape in enumerate(shapes)}
    proto = make_model(
        [node(name, ["x", *weights], ["y"], **attrs)], [declare("x", "float32", [2, 3, 5])], ["y"], **weights
    )
    with pytest.raises(FuselineError, match=f"{name}.*shape"):
        fuseline.load(proto.SerializeToString())(floats(2, 3, 5))


def test_updates_are_checked_against_a_count_from_data():
    nodes = [node("NonZero", ["x"], ["i"]), node("Transpose", ["i"], ["j"]), node("ScatterND", ["x", "j", "u"], ["y"])]
    proto = make_model(nodes, [declare("x", "float32", [3])], ["y"], u=np.float32([7]))
    model = check_against_onnxruntime(proto, [np.float32([0, 1, 0])])
    with pytest.raises(FuselineError, match="expected shape"):
        model(np.float32([1, 1, 0]))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("index_add", (0, torch.tensor([0, 1]), torch.ones(1, 4))),
        ("index_add", (0, torch.tensor([0, 1]), torch.ones(2, 1))),
        ("index_copy", (0, torch.tensor([0, 1]), torch.ones(4))),
        ("index_copy", (1, torch.tensor([0, 1]), torch.ones(3, 1))),
        ("index_fill", (0, torch.tensor([0]), torch.ones(4))),
        ("masked_fill", (torch.ones(4, dtype=torch.bool), torch.ones(4))),
        ("scatter", (0, torch.zeros(1, 4, dtype=torch.long), torch.ones(1, 1))),
        ("scatter_add", (0, torch.zeros(1, 4, dtype=torch.long), torch.ones(4))),
        ("select_scatter", (torch.ones(1), 0, 0)),
        ("slice_scatter", (torch.ones(1, 4), 0, 0, 2)),
    ],
)
def test_pytorchs_updates_are_not_broadcast(name, arguments, tmp_path):
    tensors = [f"a{place}" for place, x in enumerate(arguments) if torch.is_tensor(x)]
    written = [f"a{place}" if torch.is_tensor(x) else str(x) for place, x in enumerate(arguments)]
    eager = torch.jit.CompilationUnit(f"def f(x, {', '.join(tensors)}):\n return x.{name}({', '.join(written)})\n").f
    eager.save(str(tmp_path / "f.pt"))
    call = torch.zeros(3, 4), *filter(torch.is_tensor, arguments)
    with pytest.raises(RuntimeError):
        eager(*call)
    with pytest.raises(FuselineError):
        fuseline.load(tmp_path / "f.pt", strict=True)(*call)


X = declare("x", "float32", [1, 2, 1, 2])


@pytest.mark.parametrize(
    "operator",
    [
        node("PRelu", ["x", "w"], ["y"]),
        node("Dropout", ["x"], ["y"]),
        node("BatchNormalization", ["x", "w", "w", "w", "w"], ["y"]),
        node("Add", ["x", "w"], ["y"], broadcast=1, axis=1),
    ],
    ids=lambda operator: operator.op_type,
)
def test_operator_with_an_older_meaning_is_refused(operator):
    with pytest.raises(UnsupportedError, match=operator.op_type):
        fuseline.load(make_model([operator], [X], ["y"], 6, w=floats(2)).SerializeToString())(floats(1, 2, 1, 2))


def test_function_is_held_to_its_own_opset():
    body = [node("PRelu", ["a", "b"], ["c"])]
    model = make_model([node("Leak", ["x", "w"], ["y"], domain="local")], [X], ["y"], w=floats(2))
    model.functions.append(helper.make_function("local", "Leak", ["a", "b"], ["c"], body, [helper.make_opsetid("", 6)]))
    with pytest.raises(UnsupportedError, match="from opset 6"):
        fuseline.load(model.SerializeToString())


def test_unchanged_operator_of_an_old_opset_runs():
    check_against_onnxruntime(make_model([node("Relu", ["x"], ["y"])], [X], ["y"], 6), [floats(1, 2, 1, 2)])
