import os
import signal
from collections import defaultdict

import numpy as np
import pytest
import torch
from support.scripted import saved
from support.small_models import Dense

import fuseline
from fuseline.runtime.model import session_of

ray = pytest.importorskip("ray")
from fuseline.integrations.ray import Predictor  # noqa: E402

DENSE = Dense()


def test_columns_are_matched_kept_and_added():
    (x, bias), predictor = DENSE.inputs(), Predictor(DENSE.data, columns={"x": "features"})
    lists = np.empty(5, object)
    lists[:] = list(x)
    scored = predictor({"id": np.arange(5), "features": lists, "bias": bias})
    assert list(scored) == ["id", "features", "bias", "y"]
    np.testing.assert_allclose(scored["y"], DENSE.expected(x, bias), atol=1e-5)
    with pytest.raises(fuseline.FuselineError, match="no column 'features'"):
        predictor({"x": x, "bias": bias})
    lists[0] = x[0, :3]
    with pytest.raises(fuseline.FuselineError, match="differ in shape"):
        predictor({"features": lists, "bias": bias})


def test_an_output_never_overwrites_a_column():
    x, bias = DENSE.inputs()
    batch = {"x": x, "bias": bias, "y": np.arange(5)}
    with pytest.raises(fuseline.FuselineError, match=r"'y' would overwrite column 'y'.*output_columns"):
        Predictor(DENSE.data)(batch)
    scored = Predictor(DENSE.data, output_columns={"y": "predicted"})(batch)
    assert list(scored) == ["x", "bias", "y", "predicted"] and scored["y"] is batch["y"]
    np.testing.assert_allclose(scored["predicted"], DENSE.expected(x, bias), atol=1e-5)
    for renamed, problem in ({"y": "x"}, "overwrite column 'x'"), ({"z": "predicted"}, "names 'z'"):
        with pytest.raises(fuseline.FuselineError, match=problem):
            Predictor(DENSE.data, output_columns=renamed)(batch)


class Scale(torch.nn.Module):
    def forward(self, x, shift: torch.Tensor | None = None, gain: float = 2.0):
        return x * gain if shift is None else x * gain + shift


def test_a_parameter_with_a_default_needs_no_column():
    x, predictor = DENSE.inputs()[0], Predictor(saved(Scale()))
    np.testing.assert_allclose(predictor({"x": x})["output0"], x * 2)
    np.testing.assert_allclose(predictor({"x": x, "shift": x})["output0"], x * 3)
    with pytest.raises(fuseline.FuselineError, match="no column 'offset'"):
        Predictor(saved(Scale()), columns={"shift": "offset"})({"x": x})


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    yield
    ray.shutdown()


@pytest.mark.slow
def test_no_row_is_lost_when_a_worker_is_killed(cluster, tmp_path):
    rows, marker = 400, tmp_path / "killed"

    class Doomed(Predictor):
        def __call__(self, batch):
            if 200 in batch["id"] and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            scored = super().__call__(batch)
            facts = os.getpid(), session_of(self.model).threads, self.model.stats.compilations
            return {**scored, "facts": np.tile(facts, (len(batch["id"]), 1))}

    x, bias = DENSE.inputs(rows)
    items = [{"id": n, "x": x[n], "bias": bias[n]} for n in range(rows)]
    scored = ray.data.from_items(items, override_num_blocks=8).map_batches(
        Doomed,
        fn_constructor_args=[fuseline.load(DENSE.data)],
        batch_size=25,
        num_cpus=3,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    results = sorted(scored.take_all(), key=lambda row: row["id"])
    assert marker.exists() and [row["id"] for row in results] == list(range(rows))
    np.testing.assert_allclose([row["y"] for row in results], DENSE.expected(x, bias), atol=1e-5)
    workers = defaultdict(set)
    for pid, threads, compilations in (row["facts"] for row in results):
        workers[pid].add((threads, compilations))
    assert len(workers) == 2 and all(facts in ({(3, 0)}, {(3, 1)}) for facts in workers.values())
