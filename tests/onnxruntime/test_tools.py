"""onnxruntime's tools, and what stands in for them, after `install()`."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime.transformers.io_binding_helper as theirs
import pytest
import torch
from support.onnx_models import declare, floats, make_model, node, session

import fuseline.onnxruntime.transformers.io_binding_helper as ours
from fuseline.onnxruntime import InferenceSession

INSTALL = "import fuseline.onnxruntime; fuseline.onnxruntime.install()\n"
PORTS = [declare("x", "float32", ["n", 32])], [declare("y", "float32", ["n", 8])]
MODEL = make_model([node("MatMul", ["x", "w"], ["y"])], *PORTS, w=floats(32, 8))

QUANTIZE = """
import sys, numpy, onnx, onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
assert quantization.QuantType is QuantType and onnxruntime.__name__ == sys.argv[1]

class Samples(quantization.CalibrationDataReader):
    pending = [{"x": numpy.linspace(-3, 3, 64, dtype="float32").reshape(2, 32)}]
    def get_next(self):
        return self.pending.pop() if self.pending else None

quantization.quant_pre_process("m.onnx", "ready.onnx")
quantization.quantize_dynamic("ready.onnx", "dynamic.onnx")
quantization.quantize_static("ready.onnx", "static.onnx", Samples())
(quantizer := MatMulNBitsQuantizer(onnx.load("m.onnx"), block_size=32)).process()
quantizer.model.save_model_to_file("blocks.onnx")
"""


def run(program, folder, *arguments):
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=folder, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "import onnxruntime\n"])
def test_the_quantisers_write_the_same_models(before, tmp_path):
    def answers(start, engine):
        run(start + QUANTIZE, tmp_path, engine)
        sessions = (session(onnx.load(tmp_path / f"{kind}.onnx")) for kind in ("dynamic", "static", "blocks"))
        return [quantized.run(None, {"x": floats(3, 32)}) for quantized in sessions]

    onnx.save(MODEL, tmp_path / "m.onnx")
    np.testing.assert_allclose(answers(before + INSTALL, "fuseline.onnxruntime"), answers("", "onnxruntime"), 1e-5)


def test_the_tools_are_onnxruntimes_own_where_it_is_installed(tmp_path):
    program = """
from onnxruntime import datasets
import onnxruntime.datasets
assert datasets is onnxruntime.datasets and datasets.__name__ == "onnxruntime.datasets"
assert type(onnxruntime.InferenceSession(datasets.get_example("sigmoid.onnx"))).__module__.startswith("fuseline")
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
"""
    run(INSTALL + program, tmp_path)


def test_without_onnxruntime_there_is_what_optimum_needs(tmp_path):
    program = """
import importlib.metadata, os, sys, onnxruntime
sys.path[:] = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "onnxruntime"))]
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_onnx_type("tensor(int64)") == 7 and "torch" not in sys.modules
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert not hasattr(onnxruntime, "quantization")
"""
    run(INSTALL + program, tmp_path)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError:
        return ValueError


def test_type_helper_gives_the_same_answers():
    names = (
        "float",
        "double",
        "float16",
        "bfloat16",
        "bool",
        "int8",
        "uint16",
        "int64",
        "int4",
        "float8e4m3fn",
        "string",
    )
    types = [(f"tensor({name})",) for name in (*names, "unknown")]
    model = InferenceSession(MODEL.SerializeToString())
    calls = {
        **{f"ort_type_to_{kind}_type": types for kind in ("numpy", "torch", "onnx")},
        **{f"get_io_{kind}_type_map": [(model,)] for kind in ("numpy", "torch", "onnx")},
        **{f"get_{kind}_type": [(model, "x"), (model, "y")] for kind in ("input", "output")},
        "numpy_type_to_torch_type": [(np.float16,), (bool,), (np.int64,), (np.str_,)],
        "torch_type_to_numpy_type": [(torch.bool,), (torch.float32,), (torch.bfloat16,), (torch.qint8,)],
    }
    for name, cases in calls.items():
        for arguments in cases:
            got, expected = (outcome(getattr(module.TypeHelper, name), *arguments) for module in (ours, theirs))
            assert got == expected, (name, arguments)
