"""Composites in IR text, which can state any operands and attributes."""

import numpy as np
import pytest

import fuseline
from fuseline.errors import FuselineError

NAMES = {"float32": "Float", "int64": "Long", "bool": "Bool"}
FFT = "fft[length=8, count={}, inverse=0, to_real=0, from_rows=1, to_rows=1, folded=0]"
ROOTS = np.zeros((2, 8), np.float32)


def run(folder, operator, *arrays):
    names = [f"%x{number}" for number in range(len(arrays))]
    types = [f"{NAMES[x.dtype.name]}({', '.join(map(str, x.shape))})" for x in arrays]
    inputs = ", ".join(map("{} : {}".format, names, types))
    path = folder / "model.ir"
    path.write_text(f"graph({inputs}):\n  %y : Tensor = fsl::{operator}({', '.join(names)})\n  return (%y)\n")
    return fuseline.load(path)(*arrays)


def test_operands_that_fit_are_computed(tmp_path):
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
    y = run(tmp_path, FFT.format(5), ROOTS, x)
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(x), atol=1e-5)
    np.testing.assert_array_equal(run(tmp_path, "compact[count=2]", np.array([False, True, True])), [1, 2])


@pytest.mark.parametrize(
    ("operator", "arrays", "message"),
    [
        ("compact[count=3]", [np.ones((1, 3), bool)], "takes a vector"),
        ("compact[count=-1]", [np.ones(3, bool)], "cannot have shape"),
        ('eliminate[method="qr"]', [np.ones((1, 2, 2), np.float32)], "no method of elimination 'qr'"),
        ('eliminate[method="pivoted"]', [np.ones((1, 2, 3), np.float32)], "cannot take"),
        ('special[function="zeta"]', [np.ones(2, np.float32)], "no special function 'zeta'"),
        ('special[function="erfc"]', [np.ones(2, np.int64)], "of int64"),
        (FFT.format(9), [ROOTS, np.ones((1, 1, 8), np.float32)], "cannot give 9 of 8"),
        (FFT.format(5), [ROOTS, np.ones((1, 1, 5), np.float32)], "needs signals of 8"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, operator, arrays, message):
    with pytest.raises(FuselineError, match=message):
        run(tmp_path, operator, *arrays)
