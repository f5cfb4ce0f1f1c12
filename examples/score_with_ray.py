"""Score a Ray Data dataset on a local cluster. Needs the `ray` extra."""

import os

import numpy as np
import onnx
import ray

import fuseline
from fuseline.integrations.ray import Predictor

ROWS, FEATURES = 10_000, 32
SCORER = f"""
<ir_version: 9, opset_import: ["": 17]>
scorer (float[batch, {FEATURES}] x) => (float[batch] score) {{
    logit = MatMul (x, weights)
    score = Sigmoid (logit)
}}
"""


def main() -> None:
    random = np.random.default_rng(0)
    weights = random.standard_normal(FEATURES, np.float32)
    features = random.standard_normal((ROWS, FEATURES), np.float32)
    proto = onnx.parser.parse_model(SCORER)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))

    model = fuseline.load(proto.SerializeToString())
    model(features[:8])  # Its code travels with it, so a worker on the same kind of CPU compiles nothing.

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # For a cluster that is already running, call `ray.init()` alone.
    ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    scored = ray.data.from_numpy(np.array_split(features, 4)).map_batches(
        Predictor,
        fn_constructor_args=[model],
        fn_constructor_kwargs={"columns": {"x": "data"}},
        batch_size=512,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    count = 0
    for batch in scored.iter_batches():
        np.testing.assert_allclose(batch["score"], 1 / (1 + np.exp(-batch["data"] @ weights)), atol=1e-5)
        count += len(batch["score"])
    print(f"Scored {count} rows")
    ray.shutdown()


if __name__ == "__main__":
    main()
