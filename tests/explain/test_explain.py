import html.parser
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from support.scripted import saved
from support.small_models import Dense, from_text, random

import fuseline
from fuseline import cli, formats
from fuseline.cli.support import progress
from fuseline.runtime.model import to_bytes

ODD_NAME = '</title></text><b id="bold">&amp; "名前"\x1b[31m'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if attributes.get("class") == name]


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(data, *options):
        (tmp_path / "model").write_bytes(data)
        assert cli.main(["explain", "model", *options]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        return printed.out

    return run


@pytest.fixture
def report(explain, tmp_path):
    """The page of three products in a row, whose input and first node have an odd name."""
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) y = Add(c, a) }"
    proto = from_text(text, w=random(64, 64))
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = ODD_NAME
    assert "\x1b" not in explain(proto.SerializeToString(), "--shape", "n=10", "-o", "report.html")
    return tmp_path / "report.html"


def check_page(text):
    page = Page(text)
    assert not {"b", "script", "link", "img"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert ODD_NAME.partition("\x1b")[0] in page.text
    assert [len(page.of_class(name)) for name in ("kernel", "bar", "edge", "tenant")] == [3, 3, 5, 2]
    first, second = (float(block["width"]) for block in page.of_class("tenant"))
    assert first == pytest.approx(1.5 * second, 0.01)  # The residual stays for three steps, and the other for two.
    assert "5.1 kB" in page.text and "fsl::matmul" in page.text and "fuse " in page.text


def test_the_summary_of_a_model_in_any_state(explain, tmp_path):
    dense = Dense()
    model = fuseline.load(dense.data)
    dense.check(model)
    for data in dense.data, to_bytes(model):
        summary = explain(data, "--shape", "n=4")
        assert re.findall(r"(?m)^\w+", summary) == [
            "model",
            "inputs",
            "outputs",
            "arena",
            "fallbacks",
            "kernels",
            "guards",
        ]
        assert "x: float32[n, 16], here [4, 16]" in summary and "1 in 1 native call" in summary


def test_a_fallback_is_named_with_its_reason(explain):
    def function(x):
        return torch.linalg.eigvals(x + 1).real * 2

    assert "not compiled" in explain(saved(function)) and "aten::linalg_eigvals" in explain(saved(function))
    summary = explain(saved(function), "--shape", "x=3x3", "-o", "report.html")
    assert re.search("fallbacks +aten::linalg_eigvals runs in PyTorch.*not supported", summary)
    assert "2 native calls" in summary


def test_a_loop_is_drawn(explain, tmp_path):
    def function(x):
        while bool(x.sum() < 100):
            x = x * 2
        return x

    explain(saved(function), "--shape", "x=8", "-o", "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert len(page.of_class("control")) == 1 and len(page.of_class("bar")) == len(page.of_class("kernel")) > 1


def test_a_kernel_of_several_convolutions_says_so(explain, tmp_path):
    text = """g (float[1, 8, 96, 96] x) => (float[1, 8, 96, 96] y) {
        a = Conv(x, wide) b = Clip(a, low, high) y = Conv(b, narrow)
    }"""
    weights = {"wide": random(64, 8, 1, 1), "narrow": random(8, 64, 1, 1), "low": random(), "high": random() + 6}
    proto = from_text(text, **weights)
    assert "wide to narrow" in explain(proto.SerializeToString(), "-o", "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert "onnx::Conv (2), onnx::Clip\na to y" in page.text


def test_the_page_stands_alone_and_keeps_names_as_text(report):
    check_page(report.read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(report, tmp_path):
    options = ["--headless", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has no sandbox for root.
    shown = subprocess.run(["chromium", *options, report.as_uri()], capture_output=True, timeout=120, check=True)
    check_page(shown.stdout.decode())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    written, drawn = [], threading.Event()

    class Stream:
        encoding = "utf-8"

        def isatty(self):
            return is_terminal

        def flush(self):
            pass

        def write(self, text):
            written.append(text)
            if "packing" in text:
                drawn.set()

    monkeypatch.setattr(sys, "stderr", Stream())
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("reading") as stage:
        stage("packing")
        assert drawn.wait(30 if is_terminal else 0.5) == is_terminal
    assert bool(written) == is_terminal


@pytest.mark.parametrize("command", [name for name in cli.commands() if name != "cache"])  # It reads no model.
def test_every_command_has_progress_to_show_while_it_reads(command, monkeypatch):
    class Reading(Exception):
        pass

    def read(model, threads=1):
        raise Reading(set(threading.enumerate()) - before)

    before = set(threading.enumerate())
    monkeypatch.setattr(formats, "parse", read)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(Reading, match="draw"):
        cli.main([command, "model", *["-o", "out"] * (command in ("compile", "export"))])
