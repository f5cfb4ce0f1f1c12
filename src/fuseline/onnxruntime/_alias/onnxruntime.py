"""Imported as `onnxruntime`, this module puts `fuseline.onnxruntime` in its own place."""

import sys

from fuseline.onnxruntime import install

if __name__ == "onnxruntime":
    del sys.modules[__name__]
    install()
