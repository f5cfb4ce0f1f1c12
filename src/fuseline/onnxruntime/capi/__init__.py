"""The modules under `onnxruntime.capi` that clients import by name."""
