"""Build a small image classifier, compile it, check it against ONNX's reference evaluator, and time it."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import fuseline
from fuseline import cli

CLASSIFIER = """
<ir_version: 9, opset_import: ["": 17]>
classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] probabilities) {
    edges = Conv <pads = [1, 1, 1, 1]> (image, filters1, bias1)
    active = Relu (edges)
    shapes = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active, filters2, bias2)
    squashed = Tanh (shapes)
    pooled = GlobalAveragePool (squashed)
    features = Flatten (pooled)
    scores = MatMul (features, classes)
    probabilities = Softmax (scores)
}
"""
WEIGHTS = {"filters1": (32, 3, 3, 3), "bias1": (32,), "filters2": (64, 32, 3, 3), "bias2": (64,), "classes": (64, 10)}


def main() -> int:
    random = np.random.default_rng(0)
    proto = onnx.parser.parse_model(CLASSIFIER)
    for name, shape in WEIGHTS.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "f") / 8, name))

    model = fuseline.load(proto.SerializeToString(), strict=True)
    image = random.standard_normal((2, 3, 32, 32), "f")
    (expected,) = ReferenceEvaluator(proto).run(None, {"image": image})
    np.testing.assert_allclose(model(image), expected, rtol=1e-4)
    print("The compiled model matches ONNX's reference evaluator.\n")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "classifier.onnx"
        onnx.save(proto, path)
        return cli.main(["bench", str(path), "--seconds", "0.5"])


if __name__ == "__main__":
    sys.exit(main())
