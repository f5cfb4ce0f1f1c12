"""Run a compiled model from a shared library, in a Python that has nothing but NumPy.

fuseline compile net.onnx -o model.o
cc -shared model.o -lpthread -o model.so
python numpy_only.py model.so input.npy
"""

import ctypes
import os
import sys
import weakref
from pathlib import Path

import numpy as np

CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLPack's, for each kind of NumPy's dtypes.
KINDS = {code: kind for kind, code in CODES.items()}


class Tensor(ctypes.Structure):
    """The header's `fsl_tensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        """The array must be row-major, and outlive the result."""
        dtype = CODES[array.dtype.kind], 8 * array.itemsize, 1
        return cls(array.ctypes.data, (1, 0), array.ndim, *dtype, (ctypes.c_int64 * array.ndim)(*array.shape))

    def to_array(self) -> np.ndarray:
        array = np.empty(self.shape[: self.ndim], f"{KINDS[self.code]}{self.bits // 8}")
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class Model:
    """The library's file must have the name that it was compiled under. The header lists its inputs and outputs."""

    def __init__(self, path: str | Path, inputs: int = 1, outputs: int = 1, threads: int = 0) -> None:
        library, name = ctypes.CDLL(os.path.abspath(path), use_errno=True), Path(path).stem

        def function(suffix: str, result: type | None, *parameters: type):
            found = library[f"{name}_{suffix}"]
            found.restype, found.argtypes = result, parameters
            return found

        self._inputs, self._outputs = Tensor * inputs, Tensor * outputs
        self._run = function("run", ctypes.c_int, *[ctypes.c_void_p] * 3)
        self._release = function("release", None, ctypes.c_void_p)
        self._error = function("error", ctypes.c_char_p, ctypes.c_int)
        self._handle = function("open", ctypes.c_void_p, ctypes.c_int)(threads)
        if not self._handle:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, function("close", None, ctypes.c_void_p), self._handle).atexit = False

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        if len(inputs) != self._inputs._length_:
            raise TypeError(f"the model takes {self._inputs._length_} inputs, not {len(inputs)}")
        arrays = [np.asarray(x, x.dtype.newbyteorder("="), order="C") for x in inputs]
        outputs = self._outputs()
        if status := self._run(self._handle, self._inputs(*map(Tensor.of, arrays)), outputs):
            raise ValueError(self._error(status).decode(errors="replace"))
        try:
            return [output.to_array() for output in outputs]
        finally:
            self._release(outputs)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    (result,) = Model(sys.argv[1], inputs=len(sys.argv) - 2)(*map(np.load, sys.argv[2:]))
    print(f"The output has shape {result.shape}, and its largest element is at {result.argmax()}")
