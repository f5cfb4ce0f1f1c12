"""Train a scikit-learn pipeline on a table of numbers and strings, convert it to ONNX, and serve it.

Needs `pip install pandas scikit-learn skl2onnx`.
"""

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fuseline


def customers(count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Made-up subscribers, some with no known spending, and whether each stays."""
    random = np.random.default_rng(seed)
    months, spending = random.uniform(0, 60, count), random.gamma(4, 10, count)
    plan = random.choice(["monthly", "yearly", "trial"], count)
    loyalty = months / 20 - spending / 40 + (plan == "yearly") - (plan == "trial") + random.normal(0, 0.3, count)
    spending[random.random(count) < 0.1] = np.nan
    table = pd.DataFrame({"months": months, "spending": spending, "plan": plan})
    table = table.astype({"months": "float32", "spending": "float32", "plan": object})
    return table, np.where(loyalty > 0, "stays", "leaves")


def main() -> None:
    columns = make_column_transformer(
        (SimpleImputer(), ["months", "spending"]), (OneHotEncoder(handle_unknown="ignore"), ["plan"])
    )
    table, outcomes = customers(2000, seed=0)
    pipeline = make_pipeline(columns, RandomForestClassifier(101, max_depth=8, random_state=0)).fit(table, outcomes)
    model = fuseline.load(to_onnx(pipeline, table[:1]).SerializeToString(), strict=True)

    # The converter makes each column an input of shape (rows, 1).
    unseen, _ = customers(500, seed=1)
    labels, _ = model(**{name: unseen[[name]].to_numpy() for name in unseen})
    print(f"Labels agree with scikit-learn on {(labels == pipeline.predict(unseen)).sum()} of {len(unseen)} rows")

    (label,), (chances,) = model(months=[[3]], spending=[[np.nan]], plan=[["trial"]])
    print(f"One customer: {label}, with probability {chances[label]:.2f}")


if __name__ == "__main__":
    main()
