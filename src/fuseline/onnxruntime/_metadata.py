"""How onnxruntime describes a model, its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fuseline.formats.source import Port
from fuseline.ir.types import FLOAT32, DType

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_OWN_FIELDS = ("producer_name", "graph_name", "domain", "description", "graph_description")


def tensor_type(dtype: DType) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @classmethod
    def of(cls, port: Port) -> NodeArg:
        """A file that states no dtype, as TorchScript does not, is described as taking float32."""
        type = tensor_type(next(dtype for dtype in (port.encoding, port.dtype, FLOAT32) if dtype is not None))
        for container in reversed(port.containers):
            if container == "map" and port.key is not None:
                type = f"{_TYPE_NAMES.get(port.key.name, port.key.name)},{type}"
            type = f"{'seq' if container == 'sequence' else container}({type})"
        return cls(port.name, type, () if {"sequence", "map"} & {*port.containers} else port.shape or ())

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since clients write their own sizes into it."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> ModelMetadata:
        custom = dict(metadata)
        fields = {name: custom.pop(f"onnx.{name}", "") for name in _OWN_FIELDS}
        return cls(**fields, version=int(custom.pop("onnx.version", 0)), custom_metadata_map=custom)
