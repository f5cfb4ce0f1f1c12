import argparse

import onnx
import pytest

from fuseline import ir
from fuseline.cli import opt
from fuseline.errors import FuselineError

GRAPH = "graph(%x : Float(2)):\n  %y : Float(2) = aten::neg(%x)\n  return (%y)\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments, **files):
        for name, text in {"model": GRAPH, **files}.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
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


TWICE = "graph(%x : {}):\n%a = aten::tanh(%x)\n%b = aten::tanh(%x)\n%y = aten::mul(%a, %b)\nreturn (%y)"


def test_a_source_graph_is_lowered_for_the_compiler_s_passes(run):
    model = TWICE.format("Float(n, 3)")
    assert run("--passes", "lower", model=model).count("Float(n, 3) = fsl::tanh(") == 2
    assert run("--passes", "cse", model=model).count("Float(n, 3) = fsl::tanh(") == 1


def test_lowering_sees_what_the_rules_made(run):
    assert "fsl::tanh(" in run("--rewrite", "rule", "--passes", "fuse", rule=swap("aten::neg", "aten::tanh"))


def test_an_onnx_file_is_lowered(run):
    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[n, 3] x) => (float[n, 3] y) {a = Tanh(x) y = Neg(a)}'
    graph = ir.parse(run("--passes", "simplify,fuse", model=onnx.parser.parse_model(text).SerializeToString()))
    graph.verify()
    assert [node.kind for node in graph.nodes[0].subgraph.nodes] == ["fsl::tanh", "fsl::neg"]


def test_an_input_with_no_shape_takes_one_from_the_command_line(run):
    with pytest.raises(FuselineError, match=r"no shape for input 'x'.*--shape"):
        run("--passes", "cse", model=TWICE.format("Tensor"))
    assert "Float(5, 2) = fsl::tanh(" in run("--passes", "cse", "--shape", "x=5x2", model=TWICE.format("Tensor"))


def test_an_elided_weight_verifies_but_stops_the_compiler_s_passes(run):
    model = "graph():\n%w : Float(99) = fsl::constant[value=<Tensor>]()\nreturn (%w)"
    ir.parse(model).verify()
    with pytest.raises(FuselineError, match="needs the value of %w"):
        run("--passes", "simplify", model=model)


@pytest.mark.parametrize(
    ("arguments", "rule", "reason"),
    [
        (["--rewrite", "missing"], "", "cannot read the rule 'missing'"),
        (["--rewrite", "rule"], GRAPH, "a rule is two graphs"),
        (["--rewrite", "rule"], GRAPH + GRAPH.replace("(%x)", "(%z)"), "rule, line 5, column 29: %z is not defined"),
        (["--rewrite", "rule"], GRAPH + GRAPH.replace("Float(2) =", "Long(2) ="), "rule 'rule': .*Long"),
        (["--passes", "gaurds"], "", "no pass 'gaurds'; choose from guards, "),
        (["--rewrite", "rule", "--passes", "cse"], swap("aten::neg", "my::neg"), "cannot run: my::neg"),
    ],
)
def test_a_mistake_is_explained(run, arguments, rule, reason):
    with pytest.raises(FuselineError, match=reason):
        run(*arguments, rule=rule)
