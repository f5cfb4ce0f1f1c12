"""The less common parts of the API. Each test that takes `ort` runs on onnxruntime too."""

import enum
import importlib
import inspect

import numpy as np
import onnxruntime
import pytest
import torch
from support.onnx_models import from_text

import fuseline.onnxruntime

X = np.float32([1, 2])
NEGATE = from_text("(float[n] x) => (float[n] y) { y = Neg(x) }")
# Sparse tensors, adapters, packaged and precompiled models, GPU streams, and what only wraps onnxruntime's C++.
ABSENT = (
    *("sparse", "adapter", "modelpackage", "modelcompiler", "compileapi", "epcontext", "ep_context", "epassigned"),
    *("graph_assignment", "externalinitializerinfo", "sync_stream", "syncstream", "sessioniobinding", "valuevector"),
    "import_capi_exception",
)


@pytest.fixture(params=["fuseline.onnxruntime", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.mark.skipif(onnxruntime.__version__ != fuseline.onnxruntime.__version__, reason="another release is followed")
def test_every_public_name_is_there():
    def public(holder):
        names = (name for name in dir(holder) if name[0] != "_" and not inspect.ismodule(getattr(holder, name)))
        return {name for name in names if not any(word in name.lower() for word in ABSENT)}

    assert not public(onnxruntime) - public(fuseline.onnxruntime)
    for name in public(onnxruntime):
        ours, theirs = getattr(fuseline.onnxruntime, name), getattr(onnxruntime, name)
        if isinstance(ours, enum.EnumType):
            assert ours.__members__ == {key: int(value) for key, value in theirs.__members__.items()}
        elif isinstance(ours, type):
            assert not public(theirs) - public(ours) - set(inspect.get_annotations(ours)), name


def test_devices(ort):
    devices = ort.OrtDevice.make("cpu", 0), ort.OrtDevice.make("cuda", 1), ort.OrtDevice.make("npu", 0, 7)
    described = [(x.device_type(), x.device_id(), x.device_vendor_id()) for x in devices]
    assert described == [(0, 0, 0), (1, 1, ort.OrtDeviceVendorId.NVIDIA), (3, 0, 7)]
    assert ort.get_build_info().startswith("ORT Build Info")
    assert ort.OrtValue.ortvalue_from_numpy(X, "cpu", 0, vendor_id=-1).device_name() == "cpu"

    options = ort.SessionOptions()
    options.add_provider_for_devices([x for x in ort.get_ep_devices() if x.ep_name == "CPUExecutionProvider"], {})
    assert options.has_providers()
    session = ort.InferenceSession(NEGATE, options)
    [memory] = session.get_input_memory_infos()
    assert (memory.name, memory.mem_type) == ("Cpu", ort.OrtMemType.DEFAULT)
    assert ort.OrtArenaCfg({"arena_extend_strategy": 1}).arena_extend_strategy == 1


@pytest.mark.parametrize("share", [lambda x: x, lambda x: x.numpy(), torch.utils.dlpack.to_dlpack])
def test_dlpack_shares_memory_both_ways(ort, share):
    x, y, session = torch.tensor(X), torch.zeros(2), ort.InferenceSession(NEGATE)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.from_dlpack(share(x)))
    binding.bind_ortvalue_output("y", value := ort.OrtValue.from_dlpack(share(y)))
    x += 1
    session.run_with_iobinding(binding)
    assert y.tolist() == [-2, -3]
    assert torch.from_dlpack(value).data_ptr() == np.from_dlpack(value).ctypes.data == y.data_ptr()


def test_dlpack_takes_bfloat16_and_refuses_what_it_cannot_share(ort):
    value = ort.OrtValue.from_dlpack(x := torch.tensor(X).bfloat16())
    assert value.data_type() == "tensor(bfloat16)"
    assert torch.equal(torch.from_dlpack(value), x)
    with pytest.raises(RuntimeError, match="contiguous"):
        ort.OrtValue.from_dlpack(np.ones((3, 2)).T)
    with pytest.raises(TypeError, match="capsule"):
        ort.OrtValue.from_dlpack(3)


def test_none_is_an_input_that_is_not_given(ort):
    inputs = "float[n] x, optional(float[2]) maybe, int64[n,3] unused, float[1] w = {2}"
    text = f"({inputs}) => (float[n] y, bool has) {{ y = Mul(x, w)  has = OptionalHasElement(maybe) }}"
    session = ort.InferenceSession(from_text(text))
    for nones in ["maybe", "unused"], ["unused", "w", "unknown"]:
        np.testing.assert_equal(session.run(None, {"x": X} | dict.fromkeys(nones)), [X * 2, False])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="Missing Input: x"):
        ort.InferenceSession(NEGATE).run(None, {"x": None})


def test_a_cancelled_load(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.ModelLoadCanceled):
        ort.InferenceSession(NEGATE, options)


def test_copy_tensors():
    values = [fuseline.onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in (X, np.zeros_like(X))]
    fuseline.onnxruntime.copy_tensors(values[:1], values[1:])
    np.testing.assert_array_equal(values[1].numpy(), X)
