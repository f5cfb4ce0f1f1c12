"""Linear systems and distances in generated code, against PyTorch in float64."""

import pytest
import torch
from torch import linalg

import fuseline
from fuseline.errors import RunError

slow = pytest.mark.slow
BATCHES = [(37, 5), (2, 35)]
BATCHES += [pytest.param(*case, marks=slow) for case in [(1, 1), (1, 3), (40, 12), (1, 16), (1, 200), (0, 4), (3, 0)]]


def compare(function, *inputs, tolerance=1e-4):
    actual = fuseline.compile(function, inputs, strict=True)(*inputs)
    expected = function(*(x.double() for x in inputs))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def well_conditioned(count, size, dtype=torch.float32):
    """Orthogonal but for the scale of each column, so that elimination must exchange rows."""
    return (linalg.qr(torch.randn(count, size, size, dtype=dtype)).Q * (torch.rand(size) * 0.4 + 0.8)).contiguous()


@pytest.mark.parametrize(("count", "size"), BATCHES)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)], ids=str)
def test_systems(count, size, dtype):
    a, b = well_conditioned(count, size, dtype), torch.randn(count, size, 2, dtype=dtype)
    tolerance = 2000 * torch.finfo(dtype).eps
    compare(lambda a, b: (linalg.solve(a, b), linalg.inv(a), linalg.det(a)), a, b, tolerance=tolerance)


@pytest.mark.parametrize(("count", "size"), BATCHES)
@pytest.mark.parametrize("upper", [False, pytest.param(True, marks=slow)])
def test_triangles_ignore_the_other_half(count, size, upper):
    a = well_conditioned(count, size)
    junk = torch.full((size, size), torch.nan)
    a = a @ a.mT + (junk.tril(-1) if upper else junk.triu(1))

    def function(a, b):
        return linalg.cholesky(a, upper=upper), linalg.solve_triangular(a, b, upper=upper)

    compare(function, a, torch.randn(count, size, 3))


def test_one_matrix_serves_a_batch_of_right_hand_sides():
    compare(linalg.solve, well_conditioned(1, 7)[0], torch.randn(3, 2, 7, 4))


@pytest.mark.parametrize(("count", "size"), [(20, 3), (1, 40)])
def test_a_singular_matrix(count, size):
    a = well_conditioned(count, size)
    a[-1, :, 1] = 0
    assert fuseline.compile(lambda a: linalg.det(a), [a], strict=True)(a)[-1] == 0
    for function, message in [(linalg.inv, "singular"), (linalg.cholesky, "positive-definite")]:
        with pytest.raises(RunError, match=message):
            fuseline.compile(lambda a, function=function: function(a), [a], strict=True)(a)


def test_distances():
    x, y = torch.randn(2, 30, 7), torch.randn(41, 7)
    compare(lambda x, y: [torch.cdist(x, y, p) for p in (1, 2, torch.inf)], x, y)
    compare(lambda *sets: [torch.pdist(points) for points in sets], y, torch.randn(64, 3), torch.randn(131, 12))


def test_distances_without_a_product_keep_their_digits():
    x = torch.randn(40, 7) + 1000
    compare(lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"), x, tolerance=1e-6)
    compare(lambda x: torch.cdist(x, x), x[:25], tolerance=1e-6)
