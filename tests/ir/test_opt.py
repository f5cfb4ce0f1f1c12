import argparse

import pytest

from fuseline.cli import opt
from fuseline.errors import FuselineError

GRAPH = "graph(%x : Float(2)):\n  %y : Float(2) = aten::neg(%x)\n  return (%y)\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments, **files):
        for name, text in {"model": GRAPH, **files}.items():
            (tmp_path / name).write_bytes(text.encode())
        parser = argparse.ArgumentParser()
        opt.add_arguments(parser)
        opt.run(parser.parse_args(["model", *arguments]))
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def swap(old, new):
    return GRAPH.replace("aten::neg", old) + GRAPH.replace("aten::neg", new)


def test_rules_apply_in_turn_however_their_files_were_saved(run):
    first = "\ufeff" + swap("aten::neg", "my::a").replace("\n", "\r\n")
    second = swap("my::a", "my::b") + swap("my::b", "my::c")
    printed = run("--rewrite", "first", "--rewrite", "second", first=first, second=second)
    assert printed == GRAPH.replace("aten::neg", "my::c")


def test_the_compiler_s_passes_run_on_primitives(run):
    model = "graph(%x : Float(2)):\n  %y : Float(2) = fsl::neg(%x)\n  return (%x)\n"
    assert "fsl::neg" not in run("--passes", "guards,dead-code", model=model)


@pytest.mark.parametrize(
    ("arguments", "rule", "reason"),
    [
        (["--rewrite", "missing"], "", "cannot read the rule 'missing'"),
        (["--rewrite", "rule"], GRAPH, "a rule is two graphs"),
        (["--rewrite", "rule"], GRAPH + GRAPH.replace("(%x)", "(%z)"), "rule, line 5, column 29: %z is not defined"),
        (["--rewrite", "rule"], GRAPH + GRAPH.replace("Float(2) =", "Long(2) ="), "rule 'rule': .*Long"),
        (["--passes", "gaurds"], "", "no pass 'gaurds'; choose from guards, "),
        (["--passes", "fuse"], "", "works on primitives"),
    ],
)
def test_a_mistake_is_explained(run, arguments, rule, reason):
    with pytest.raises(FuselineError, match=reason):
        run(*arguments, rule=rule)
