"""What optimum needs of `onnxruntime.transformers`. Where onnxruntime is installed, `install()` gives its own."""
