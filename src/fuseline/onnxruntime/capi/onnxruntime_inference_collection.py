"""The module in which onnxruntime defines its Python classes."""

from fuseline.onnxruntime._binding import IOBinding, OrtValue
from fuseline.onnxruntime._session import InferenceSession
