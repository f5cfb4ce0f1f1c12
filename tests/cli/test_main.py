import subprocess
import sys
from pathlib import Path

import pytest

from fuseline import cli

ROOT = Path(__file__).parents[2]


def exits(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    return stop.value.code, capsys.readouterr()


def test_no_arguments_lists_the_commands(capsys):
    status, printed = exits([], capsys)
    assert status == 0
    assert "Run a model once" in printed.out


@pytest.mark.parametrize("name", cli.commands())
def test_help_has_an_example(name, capsys):
    status, printed = exits([name, "--help"], capsys)
    assert status == 0
    assert f"  fuseline {name} " in printed.out


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("walk", "invalid choice: 'walk'"),
        ("run", "required: MODEL\n"),
        ("run m --threads 0", "'0' is not a whole number above 0"),
        ("bench m --seconds nan", "'nan' is not a number of seconds"),
    ],
)
def test_bad_usage(line, problem, capsys):
    status, printed = exits(line.split(), capsys)
    assert status == 2
    assert problem in printed.err


def test_an_error_is_one_message_and_no_traceback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "fuseline", "run", tmp_path / "no.onnx"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    (message,) = done.stderr.splitlines()
    assert message.startswith("fuseline: cannot read") and "no.onnx" in message


def test_the_built_in_model_is_checked_and_timed():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "first_model.py"], text=True)
    assert "matches" in printed and "median" in printed
