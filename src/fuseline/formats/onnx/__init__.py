"""Reading ONNX files. Only the modules that need the onnx package import it."""
