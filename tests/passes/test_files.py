"""Runs each `.ir` file here as its `# RUN: fuseline ... | filecheck ...` lines say."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fuseline import cli

HERE = Path(__file__).parent
CASES = sorted(path for path in HERE.glob("*.ir") if not path.name.endswith(".rule.ir"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_file(path, capsys):
    commands = re.findall(r"# RUN: fuseline (.*)\| filecheck (.*)", path.read_text(encoding="utf-8"))
    assert commands, "a case needs a RUN line"
    for command in commands:
        arguments, checks = (
            [word.replace("%s", str(path)).replace("%S", str(HERE)) for word in shlex.split(part)] for part in command
        )
        assert not cli.main(arguments)
        printed = capsys.readouterr().out
        checked = subprocess.run(
            [sys.executable, "-m", "filecheck", *checks], input=printed, capture_output=True, text=True, check=False
        )
        assert checked.returncode == 0, f"{checked.stdout}{checked.stderr}\n{printed}"
