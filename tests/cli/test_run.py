from pathlib import Path

import numpy as np
import pytest

X, GAIN, IDS = np.arange(6, dtype="f").reshape(2, 3), np.array([0.5], "f"), np.array([3, 4])


@pytest.fixture(autouse=True)
def input_files(command):
    for name, array in {"x": X, "gain": GAIN, "ids": IDS, "lr=1": X, "columns": np.asfortranarray(X)}.items():
        np.save(f"{name}.npy", array)
    np.savez("named.npz", ids=IDS, gain=GAIN, x=X)
    np.savez_compressed("ordered.npz", X, GAIN, IDS)
    np.savez("labelled.npz", X, GAIN, ids=IDS, labels=IDS)
    np.savez("other.npz", image=X, mask=X)
    np.savez("long.npz", X, GAIN, IDS, X)
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:200])
    Path("table.csv").write_text("1,2,3\n")


@pytest.mark.parametrize(
    "inputs",
    [
        "ids=ids.npy x=x.npy gain=gain.npy",
        "x.npy gain.npy ids.npy",
        "gain=0.5 lr=1.npy --threads 1 ids.npy",
        "x=columns.npy gain=.5 ids=[3,4]",
        "x=[[0,1,2],[3,4,5]] gain=named.npz ids=(3,4)",
        "named.npz",
        "ordered.npz",
        "labelled.npz",
    ],
)
def test_ways_to_give_inputs(inputs, command):
    printed = command(f"run model.onnx -o out.npz {inputs}")
    assert printed.out == "scaled: float32[2, 3]\nfile: int64[2]\n"
    assert ("ignoring labels" in printed.err) == (inputs == "labelled.npz")
    with np.load("out.npz") as saved:
        assert saved.files == ["scaled", "file"]
        np.testing.assert_array_equal(saved["scaled"], X / 2, strict=True)
        np.testing.assert_array_equal(saved["file"], IDS * 2, strict=True)


def test_values_are_printed_unless_they_are_saved(command):
    assert command("run model.onnx named.npz").out.endswith("file: int64[2]\n  [6 8]\n")


def test_flags_and_a_dtype_that_numpy_cannot_save(command, write_model):
    write_model(
        "pick (bfloat16[2, 3] x, bool flag) => (bfloat16[2, 3] y) { minus = Neg (x) y = Where (flag, x, minus) }"
    )
    command("run model.onnx x=x.npy flag=false -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), -X, strict=True)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("x=gone.npy", "cannot read 'gone.npy': No such file"),
        ("x=cut.npy", "cannot read 'cut.npy'"),
        ("cut.npz", "cannot read 'cut.npz'"),
        ("x=table.csv", "not a NumPy .npy or .npz file"),
        ("x=objects.npy", "holds Python objects"),
        ("other.npz", "holds image, mask, but the model takes 'x', 'gain', 'ids'"),
        ("long.npz", "arr_3, but the model takes"),
        ("x=other.npz", "no array called 'x'"),
        ("named.npz x=x.npy", "'x' is given twice"),
        ("named.npz x.npy", "too many inputs"),
        ("gain=lots", "neither a file nor a value"),
        ("ids=[1.5]", "holds int64, which [1.5] does not fit"),
        ("x=[[1],[2,3]]", "does not fit"),
        ("x=x.npy gain=1", "ids"),
        ("named.npz y=x.npy", "'y'"),
        ("x=ids.npy gain=1 ids=ids.npy", "'x'"),
        ("named.npz -o nowhere/out.npz", "cannot write"),
        ("named.npz -o out.npy", "holds one array, but the model gave 2"),
    ],
)
def test_a_refusal_names_its_cause(arguments, problem, command):
    printed = command(f"run model.onnx {arguments}", status=1)
    assert problem in printed.err
    assert not printed.out
