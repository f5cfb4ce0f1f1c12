"""ONNX's backend API, which its conformance suite runs through: `prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from fuseline.errors import UnsupportedError
from fuseline.formats import Port
from fuseline.formats.onnx.tensors import TensorReader
from fuseline.ir.registry import NEWEST_OPSET
from fuseline.ir.types import UINT8
from fuseline.runtime.arguments import match_arguments
from fuseline.runtime.loading import load
from fuseline.runtime.model import Model, inputs_of, outputs_of

_LOAD_OPTIONS = ("threads", "bounds", "strict", "precision")


class PreparedModel(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` are a list, a dictionary by name, or the only array. The results can be indexed by name too."""
        ports = inputs_of(self.model)
        if isinstance(inputs, Mapping):
            by_name = {port.name: port for port in ports}
            results = self.model(**{name: _encode(value, by_name.get(name)) for name, value in inputs.items()})
        else:
            given = match_arguments(ports, inputs if isinstance(inputs, (list, tuple)) else [inputs], {})
            results = self.model(*map(_encode, given, ports))
        outputs = outputs_of(self.model)
        pairs = zip([results] if len(outputs) == 1 else results, outputs, strict=True)
        decoded = (value if port.encoding is None else value.view(port.encoding) for value, port in pairs)
        return tuple.__new__(namedtupledict("Outputs", [port.name for port in outputs]), decoded)


def _encode(value: Any, port: Port | None) -> Any:
    value = TensorReader().read(value) if isinstance(value, TensorProto) else value
    is_narrow = port is not None and port.encoding is not None and getattr(value, "dtype", None) == port.encoding
    return np.asarray(value).view(UINT8) if is_narrow else value


class FuselineBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """`model` may also be a path or bytes. Of `options`, those of `fuseline.load` are used."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"Fuseline runs on the CPU, not on '{device}'")
        content = model.SerializeToString() if isinstance(model, ModelProto) else model
        return PreparedModel(load(content, **{name: options[name] for name in _LOAD_OPTIONS if name in options}))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        ports = [[ValueInfoProto(name=name) for name in side if name] for side in (feed, node.output)]
        imports = [helper.make_opsetid(node.domain, options.get("opset_version", NEWEST_OPSET))]
        model = helper.make_model(helper.make_graph([node], "node", ports[0], ports[1]), opset_imports=imports)
        return cls.prepare(model, device, **options).run(feed)


is_compatible = FuselineBackend.is_compatible
prepare = FuselineBackend.prepare
run_model = FuselineBackend.run_model
run_node = FuselineBackend.run_node
supports_device = FuselineBackend.supports_device
