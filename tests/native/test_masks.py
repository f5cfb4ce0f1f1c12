import numpy as np
import pytest
from support import native
from support.onnx_models import floats

from fuseline import trace as t
from fuseline.ops.composites.normalization import softmax


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fill", [-np.inf, np.finfo("f").min, -1e9])
def test_a_selecting_mask_hides_scores_that_are_not_finite(fill):
    def layer(query, key, value, keep):
        return [softmax(t.where(keep, query @ t.swap_axes(key, -1, -2) * 0.5, float(fill)), axis=1) @ value]

    query, key, keep = floats(6, 8), floats(19, 8), np.tri(6, 19, -1, dtype=bool)
    key[4], key[10], key[18], query[0] = np.nan, np.inf, 1e38, np.nan
    assert native.check(layer, [query, key, floats(19, 8, seed=1), keep]).kernels <= 2
