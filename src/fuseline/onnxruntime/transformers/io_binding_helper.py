"""Conversions between onnxruntime's names for tensor types and NumPy's, ONNX's and PyTorch's."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuseline.ir.onnx_dtypes import DTYPES, code_of
from fuseline.ir.types import DType
from fuseline.onnxruntime._metadata import NodeArg, tensor_type
from fuseline.onnxruntime._session import InferenceSession

_BY_NAME = {tensor_type(dtype): dtype for dtype in DTYPES.values()}


def _dtype(ort_type: str) -> DType:
    if ort_type not in _BY_NAME:
        raise ValueError(f"{ort_type} is not the type of a tensor")
    return _BY_NAME[ort_type]


def _type_of(name: str, arguments: Iterable[NodeArg], role: str) -> str:
    types = {argument.name: argument.type for argument in arguments}
    if name not in types:
        raise ValueError(f"there is no {role} '{name}': the model has {', '.join(map(repr, types))}")
    return types[name]


def _converted(session: InferenceSession, convert: Callable[[str], Any]) -> dict[str, Any]:
    return {argument.name: convert(argument.type) for argument in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs(), "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs(), "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return code_of(_dtype(ort_type))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        dtype = _dtype(ort_type)
        if dtype.hasobject or dtype.type.__module__ != "numpy":
            raise ValueError(f"NumPy has no type for {ort_type}")
        return bool if dtype == np.bool_ else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(_dtype(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (torch_type := getattr(importlib.import_module("torch"), name, None)) is None:
            raise ValueError(f"PyTorch has no type for {name}")
        return torch_type

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        name = str(torch_type).removeprefix("torch.")
        dtype = next((dtype for dtype in DTYPES.values() if dtype.name == name), None)
        if dtype is None:
            raise ValueError(f"NumPy has no type for {torch_type}")
        return TypeHelper.ort_type_to_numpy_type(tensor_type(dtype))

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _converted(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return _converted(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _converted(ort_session, TypeHelper.ort_type_to_torch_type)
