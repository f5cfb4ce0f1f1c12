"""Runs an ONNX graph that is not one native call: ragged sequences, irregular control flow, unknown operators."""
