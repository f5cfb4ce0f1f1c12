import onnx
import pytest

from fuseline import cli

SCORER = """
scorer (float[batch, 3] x, float[1] gain, int64[batch] ids) => (float[batch, 3] scaled, int64[batch] file) {
    scaled = Mul (x, gain)
    file = Add (ids, ids)
}
"""


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    """Saves a graph in ONNX's text form as model.onnx, in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda text=SCORER: onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}'), "model.onnx"
    )


@pytest.fixture
def command(write_model, capsys):
    """Runs a command line beside a model.onnx, checks its exit status, and gives what it printed."""
    write_model()

    def run(line, status=0):
        assert cli.main(line.split()) == status
        return capsys.readouterr()

    return run
