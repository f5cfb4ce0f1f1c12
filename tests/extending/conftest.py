import warnings

import pytest
import torch
from support.extending import Net, frozen


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def net():
    return frozen(Net())


@pytest.fixture(params=["traced", "scripted", "pt2", "onnx", "compile"])
def open_net(request, net):
    """Loads `net` in one of the formats, with the given options. The `.pt2` and ONNX files have a dynamic batch."""
    import fuseline

    x = torch.randn(2, 3, 6, 6)
    with warnings.catch_warnings(action="ignore"):
        match request.param:
            case "traced":
                torch.jit.trace(net, x).save(path := "net.pt")
            case "scripted":
                torch.jit.script(net).save(path := "net.pt")
            case "pt2":
                shapes = ({0: torch.export.Dim("batch", min=1, max=64)},)
                torch.export.save(torch.export.export(net, (x,), dynamic_shapes=shapes), path := "net.pt2")
            case "onnx":
                axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
                torch.onnx.export(net, (x,), path := "net.onnx", dynamo=False, **axes)
            case _:
                copy = frozen(Net())
                copy.load_state_dict(net.state_dict())
                return lambda **options: fuseline.compile(copy, (x,), strict=True, **options)
    return lambda **options: fuseline.load(path, strict=True, **options)
