"""Reports name the model's own layers, and compile no kernel that the cache holds."""

import io
import re

import onnx
import pytest
import torch
from support.small_models import from_text, random
from torch import nn

import fuseline
from fuseline import cli
from fuseline.codegen.workers import Workers
from fuseline.inspect.layers import abbreviate
from fuseline.runtime.model import to_bytes
from fuseline.runtime.store import kernels
from fuseline.runtime.store.cache import finish_writing


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(32), Block(32))

    def forward(self, x):
        return self.blocks(x).cumsum(0)


class Cut(Block):
    def forward(self, x):
        x = self.up(x)
        return self.down(torch.linalg.qr(x)[1])


def written(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


FORMATS = {
    "script": lambda net, x: written(lambda file: torch.jit.save(torch.jit.script(net), file)),
    "trace": lambda net, x: written(lambda file: torch.jit.save(torch.jit.trace(net, x), file)),
    "pt2": lambda net, x: written(lambda file: torch.export.save(torch.export.export(net, (x,)), file)),
    "captured": lambda net, x: to_bytes(fuseline.compile(net, x)),
    "onnx": lambda net, x: torch.onnx.export(net, (x,), dynamo=True, verbose=False).model_proto.SerializeToString(),
}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(data, line):
        if data is not None:
            (tmp_path / "model").write_bytes(data)
        capsys.readouterr()
        assert cli.main(line.split()) == 0
        return capsys.readouterr().out

    return run


def layers_in(summary):
    return set(re.findall(r"\d x fused\w+ +(.*)", summary))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["script", "trace", "pt2", "captured", pytest.param("onnx", marks=pytest.mark.slow)])
def test_module_paths_are_shown_and_saved(format, command):
    data = FORMATS[format](Net().eval(), torch.randn(8, 16))
    for file in data, to_bytes(fuseline.load(data)):
        table = command(file, "bench model --shape x=8x16 --profile --seconds 0")
        assert re.search(r" 8x32 +blocks\.\{0,1\}\.up ", table)
        assert re.search(r" 8x16 +blocks\.\{0,1\}\.down ", table)
        assert re.search(r"(?i)cumsum\w* after blocks\.1\.down ", table)


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_the_host_cuts_keeps_its_path(command):
    summary = command(FORMATS["script"](nn.Sequential(Cut(32)), None), "explain model --shape input=8x16")
    assert "2 native calls" in summary and re.search(r"0\.(up|\{up)", summary) and "down" in summary


def chain(nodes, weights):
    text = "g (float[8, 16] x) => (float[8, 32] y) { t1 = MatMul(x, a) t2 = Add(t1, b) y = CumSum(t2, axis) }"
    proto = from_text(text, a=random(16, 32), b=random(32))
    proto.graph.initializer.append(onnx.helper.make_tensor("axis", onnx.TensorProto.INT64, [], [0]))
    for node, name in zip(proto.graph.node, nodes, strict=True):
        node.name = name
    for node, tensor, name in zip(proto.graph.node, proto.graph.initializer, weights, strict=False):
        node.input[1] = tensor.name = name
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = "17"
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("nodes", "weights", "layers"),
    [
        (["/fc/MatMul", "/fc/Add", "/total/CumSum"], ["other.weight", "b"], {"/fc/MatMul", "/total/CumSum"}),
        (["MatMul_0", "Add_1", "CumSum_2"], ["head.fc.weight", "b"], {"head.fc", "CumSum_2 after head.fc"}),
        (["MatMul_0", "Add_1", "CumSum_2"], ["onnx::MatMul_9", "fc.bias"], {"fc", "CumSum_2 after fc"}),
        (["MatMul.0", "Add.1", "CumSum.2"], ["linear_3.w_0", "b"], {"linear_3", "CumSum.2 after linear_3"}),
        (["MatMul_0", "Add_1", "CumSum_2"], ["5", "6"], {"MatMul_0", "CumSum_2"}),
        (["", "", ""], ["5", "6"], {"MatMul 17", "CumSum y"}),
    ],
)
def test_an_onnx_node_takes_the_name_that_says_most(nodes, weights, layers, command):
    assert layers_in(command(chain(nodes, weights), "explain model")) == layers


def test_a_convolution_is_not_named_after_the_norm_that_was_folded_into_it(command):
    proto = from_text("g (float[1, 8, 1, 1] x) => (float[1, 8, 1, 1] y) { y = Conv(x, w) }", w=random(8, 8, 1, 1))
    proto.graph.node[0].input[1] = proto.graph.initializer[0].name = "stem.conv.weight"
    proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'stem', 'stem.norm', 'bn']")
    assert layers_in(command(proto.SerializeToString(), "explain model")) == {"stem.conv"}
    proto.graph.node[0].metadata_props[0].value = "['', 'head', 'head.tied', 'conv2d']"
    assert layers_in(command(proto.SerializeToString(), "explain model")) == {"head.tied"}


def test_a_name_cannot_drive_the_terminal(command):
    data = chain(["red\x1b[31m", "", ""], ["a", "b"])
    for line in "explain model -o page.html", "bench model --profile --seconds 0":
        assert "red\\x1b[31m" in (printed := command(data, line)) and "\x1b" not in printed


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["fc", "fc"], "fc"),
        ([f"layer.{n}.fc" for n in range(12)], "layer.{0-11}.fc"),
        ([f"l.{n}.{part}.dense" for n in (0, 1) for part in ("query", "key")], "l.{0,1}.{query,key}.dense"),
        (["/a/in/Conv", "/a/out/proj/Conv"], "/a/{in,out/proj}/Conv"),
        (["stem", "stem.pool"], "stem,stem.pool"),
        ([f"Conv_{n}" for n in range(0, 21, 3)], "Conv_{0,3,6,9,12,15,...}"),
        (["a" * 50, "b" * 50, "c"], "a" * 50 + " and 2 more"),
        (["n" + "1" * 5000, "n2", "n3"], "n{2,3," + "1" * 5000 + "}"),
    ],
    ids=range(8),
)
def test_several_names_in_one_line(names, text):
    assert abbreviate(names) == text


def test_reports_read_and_fill_the_cache_of_kernels(command, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "cache"))
    submit, compiled = Workers.submit, []
    monkeypatch.setattr(Workers, "submit", lambda *job: compiled.append(job) or submit(*job))

    def compilations(line):
        """As in a new process, which has only what is on disk."""
        finish_writing()
        kernels._last.clear()
        compiled.clear()
        command(None, line)
        return len(compiled)

    (tmp_path / "model").write_bytes(chain(["", "", ""], ["a", "b"]))
    assert compilations("explain model") > 2
    assert compilations("explain model") == compilations("bench model --seconds 0") == 0
    assert compilations("bench model --profile --seconds 0") == 1  # The calls of the kernels, with timers around them.
    assert compilations("bench model --profile --seconds 0") == compilations("explain model -o page.html") == 0
