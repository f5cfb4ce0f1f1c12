"""What `fuseline.compile` reads as TorchScript instead of capturing it."""

from __future__ import annotations

import io
import warnings
from typing import Any

import torch

from fuseline.errors import UnsupportedError
from fuseline.integrations.mkldnn import without_mkldnn
from fuseline.integrations.tracing import first_line


def as_torchscript(function: Any) -> bytes | None:
    """The archive of a script, or of a quantised module, whose packed weights torch.export cannot read."""
    if isinstance(function, torch.jit.ScriptModule):
        function = without_mkldnn(function)
    elif isinstance(function, torch.nn.Module) and any(map(_is_quantized, function.modules())):
        function = _scripted(function)
    elif not isinstance(function, torch.jit.ScriptFunction):
        return None
    saved = io.BytesIO()
    torch.jit.save(function, saved)
    return saved.getvalue()


def _is_quantized(layer: Any) -> bool:
    is_packed = any(isinstance(value, torch.ScriptObject) for value in vars(layer).values())
    return type(layer).__module__.startswith("torch.ao.nn.") and (is_packed or type(layer).__name__ == "Quantize")


def _scripted(module: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.script(module)
    except Exception as error:  # TorchScript's compiler has many kinds of error.
        raise UnsupportedError(
            "the module has quantised layers, which torch.export cannot capture, and torch.jit.script fails on it "
            f"({first_line(error)}). Pass torch.jit.trace(module, example) to fuseline.compile, or pass the float "
            'module with precision="int8"'
        ) from error
