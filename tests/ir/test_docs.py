import re
from pathlib import Path

from fuseline import ir

DOCS = Path(__file__).parents[2] / "docs"


def test_the_toolkit_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "graph-toolkit.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_sample_of_ir_text_prints_as_shown():
    sample = re.search(r"```\n(graph.*?)```", (DOCS / "ir-text.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert str(ir.parse(sample)) == sample
