"""The module in which onnxruntime defines its Python classes."""

from fuseline.onnxruntime._binding import IOBinding
from fuseline.onnxruntime._devices import OrtDevice, OrtDeviceVendorId
from fuseline.onnxruntime._session import InferenceSession
from fuseline.onnxruntime._values import OrtValue, copy_tensors
