"""Write a tree ensemble as NAME.onnx and NAME.npz (its input, and onnxruntime's result).

python benchmarks/trees.py NAME FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path

import engines
import numpy as np
import onnx
import onnxmltools
import skl2onnx
from lightgbm import LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestRegressor

TRAINING_ROWS, FEATURES = 20_000, 40


def forest(x: np.ndarray, y: np.ndarray) -> onnx.ModelProto:
    """100 trees of depth 12."""
    fitted = RandomForestRegressor(100, max_depth=12, max_features="sqrt", random_state=0).fit(x, y)
    return skl2onnx.to_onnx(fitted, x[:1])


def boosted(x: np.ndarray, y: np.ndarray) -> onnx.ModelProto:
    """500 trees of 63 leaves."""
    fitted = LGBMRegressor(n_estimators=500, num_leaves=63, verbose=-1, random_state=0).fit(x, y)
    return onnxmltools.convert_lightgbm(fitted, initial_types=[("x", FloatTensorType([None, FEATURES]))])


WORKLOADS = {"forest": (forest, 1000), "boosted": (boosted, 1000), "boosted_row": (boosted, 1)}


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = make_classification(rows, FEATURES, n_informative=FEATURES // 2, random_state=0)
    return x.astype(np.float32), y


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    train, rows = WORKLOADS[name]
    x, y = table(rows + TRAINING_ROWS)
    onnx.save(train(x[rows:], y[rows:]), folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", x[:rows], y=engines.onnxruntime(folder / name, [x[:rows]], 1)()[0])


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
