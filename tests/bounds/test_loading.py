"""One compilation and one arena for every size up to the bounds."""

import io
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from support.onnx_models import assert_same, declare, floats, make_model, node
from torch import nn

import fuseline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def load_scripted(module, **bounds):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module.eval()), file)
    return fuseline.load(file.getvalue(), bounds=bounds, strict=True)


def check(model, module, *arrays):
    assert_same(model(*arrays), [module(*map(torch.from_numpy, arrays)).detach().numpy()])


def test_a_convolutional_network_that_states_no_shape_compiles_once():
    module = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    model = load_scripted(module, batch=4, seq=2)
    for batch, height, width in (1, 1, 1), (4, 20, 9), (2, 7, 33), (1, 8, 8):
        check(model, module, floats(batch, 3, height, width))
    assert model.stats.compilations == 1


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 4), nn.Linear(40, 4)

    def forward(self, ids, mask, dense):
        return (self.table(ids) * mask.unsqueeze(-1)).sum(1) + self.layer(dense.relu())


def ranker_inputs(batch, length):
    return np.arange(batch * length).reshape(batch, length) % 9, floats(batch, length), floats(batch, 40)


def test_the_width_of_a_layer_is_not_taken_for_a_sequence():
    model = load_scripted(module := Ranker(), batch=4, seq=8)
    for sizes in (1, 1), (4, 8), (2, 5):
        check(model, module, *ranker_inputs(*sizes))
    for sizes, cause in ((2, 9), "'ids'.*seq=8"), ((2, 40), "'ids'.*seq=8"), ((5, 2), "batch=4"):
        with pytest.raises(fuseline.FuselineError, match=cause):
            model(*ranker_inputs(*sizes))
    assert model.stats.compilations == 1


def layers():
    nodes = [node("MatMul", [a, "w"], [b]) for a, b in zip("xpqr", "pqry", strict=True)]
    return make_model(nodes, [declare("x", "f", ["n", 32])], ["y"], w=np.eye(32, dtype="f")).SerializeToString()


def test_the_arena_is_sized_for_the_bounds_at_the_first_call():
    model, largest = fuseline.load(layers(), threads=1, bounds={"batch": 2000}), floats(2000, 32)
    model(floats(1, 32))
    assert model.stats.arena_bytes == 2 * largest.nbytes
    tracemalloc.start()
    try:
        model(largest)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < largest.nbytes


def test_a_bound_that_no_memory_holds_still_serves_a_small_call():
    x = floats(3, 32)
    assert_same(fuseline.load(layers(), bounds={"batch": 2**47})(x), [x])


def test_a_negative_index_into_an_embedding_is_reported_as_it_was_given():
    with pytest.raises(fuseline.FuselineError, match="index -3 is out of range for an axis of size 9"):
        load_scripted(nn.Embedding(9, 4))(np.array([1, -3]))


def test_a_bound_that_names_no_dimension_is_warned_of(tmp_path):
    path, x = tmp_path / "m.fsl", floats(3, 32)
    for bounds in {"bacth": 2}, {"x": 2, "n": 4}, {0: 2, "seq": 4}:
        for _ in "cold", "warm":
            with pytest.warns(UserWarning, match=f"names '{next(iter(bounds))}', which.*'batch', 'seq', 'n'") as caught:
                model = fuseline.load(layers(), bounds=bounds)
            assert_same(model(x), [x])
            assert caught[0].filename == __file__
    model.save(path)
    with warnings.catch_warnings(action="error"):
        fuseline.load(path)
        fuseline.load(layers(), bounds={"batch": 2, "seq": 2, "n": 2})
    with pytest.warns(UserWarning, match="'sequence'"):
        load_scripted(nn.ReLU(), sequence=4)
    with pytest.warns(UserWarning, match="'Batch'"):
        fuseline.compile(nn.ReLU(), torch.ones(2), bounds={"Batch": 4})
