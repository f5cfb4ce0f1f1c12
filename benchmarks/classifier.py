"""Time scikit-learn's default exports, whose probabilities come as a dictionary for each row, through both sessions.

python benchmarks/classifier.py
"""

from __future__ import annotations

import functools
import time
import timeit

import numpy as np
import onnxruntime
import skl2onnx
from race import SETTLE_SECONDS
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from trees import table

import fuseline.onnxruntime

ROUNDS = 3
CLASSIFIERS = {"logistic": LogisticRegression(), "forest": RandomForestClassifier(100, random_state=0)}


def microseconds(session: onnxruntime.InferenceSession, x: np.ndarray) -> float:
    call = functools.partial(session.run, None, {"X": x})
    call()
    time.sleep(SETTLE_SECONDS)
    calls, seconds = timeit.Timer(call).autorange()
    return seconds / calls * 1e6


def main() -> None:
    x, y = table(4000)
    for name, classifier in CLASSIFIERS.items():
        for kind, labels in ("integers", y), ("strings", np.array(["no", "yes"])[y]):
            model = skl2onnx.to_onnx(classifier.fit(x[1000:], labels[1000:]), x[:1]).SerializeToString()
            sessions = [runtime.InferenceSession(model) for runtime in (onnxruntime, fuseline.onnxruntime)]
            for rows in 1, 1000:
                theirs, ours = np.median([[microseconds(s, x[:rows]) for s in sessions] for _ in range(ROUNDS)], axis=0)
                times = f"onnxruntime {theirs:8.1f} µs  fuseline {ours:8.1f} µs"
                print(f"{name:9} {kind:9} {rows:5} rows  {times}  {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
