"""The five functions and the header, as C and C++ programs use them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import libraries
from support.libraries import STRICT, call_embed, compile_model, needs, run
from support.onnx_models import declare, floats, make_model, node
from support.scripted import saved

import fuseline
from fuseline.target import host_levels, host_target

pytestmark = needs("cc")

LIFE = Path(__file__).with_name("life.c")
WRAPPED = "-Wl," + ",".join(f"--wrap={x}" for x in ("malloc", "calloc", "free", "mmap", "munmap", "pthread_create"))
WEIGHT = torch.arange(256 * 256).reshape(256, 256).remainder(7).float()


class Picks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", WEIGHT)

    def forward(self, x, ids):
        return (x @ self.weight)[ids], (x[:, 0] > 0).nonzero()


class CountsToo(Picks):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, ids):
        self.calls += 1
        return (x @ self.weight)[ids] + (self.calls - 1), (x[:, 0] > 0).nonzero()


def life(module, folder, *flags, **options):
    shapes = "--shape", "x=batchx256", "--shape", "ids=n:int64", "--max-batch", 64, "--threads", 2
    flags = [*flags, WRAPPED, "-g", *["-DKEEPS_STATE"] * (module is CountsToo)]
    return libraries.program(saved(module()), folder, *shapes, source=LIFE, flags=flags, **options)


def check_life(*command):
    x = (np.add.outer([5, 0, 47], np.arange(256)) % 3 - 1).astype(np.float32)
    np.testing.assert_array_equal(np.frombuffer(run(*command), np.float32), (x @ WEIGHT.numpy()).ravel())


@pytest.mark.parametrize("module", [Picks, CountsToo])
def test_mistakes_shortages_threads_and_a_fork(module, tmp_path):
    check_life(life(module, tmp_path))


@pytest.mark.slow
@needs("valgrind")
@pytest.mark.parametrize("module", [Picks, CountsToo])
def test_valgrind_finds_nothing(module, tmp_path):
    """It has no AVX-512, which the library must find out for itself."""
    options = "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=all", "--fair-sched=yes"
    check_life("valgrind", "-q", *options, life(module, tmp_path, target=None))


def scale(name="x", output="y", factor=2.0):
    ports = [[declare(port, np.float32, [f"{name} rows", 2])] for port in (name, output)]
    return make_model([node("Mul", [name, "w"], [output], name=name)], *ports, w=np.float32(factor))


def test_the_program_in_the_docs(tmp_path):
    text = (libraries.ROOT / "docs" / "deployment.md").read_text(encoding="utf-8")
    (source := tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", text, re.DOTALL)[1])
    model = make_model([node("Exp", ["x"], ["y"])], [declare("x", np.float32, ["batch", 3, 224, 224])], ["y"])
    assert run(libraries.program(model, tmp_path, source=source)) == b"1.000000\n"


TWO_MODELS = """
#include "first.h"
#include "second.h"
#include "first.h"
int main(void) {
  float data[] = {1, 2};
  int64_t shape[] = {1, 2};
  fsl_tensor x = {data, {1, 0}, 2, FSL_FLOAT32, shape, 0, 0}, y, z;
  first_t *first = first_open(0);
  second_t *second = second_open(0);
  return first_run(first, &x, &y) || second_run(second, &y, &z) || ((float *)z.data)[1] != 12;
}
"""


@pytest.mark.parametrize(
    "compiler", ["cc -std=c99", pytest.param("c++ -std=c++11 -x c++", marks=needs("c++"))], ids=["C", "C++"]
)
def test_two_models_link_into_one_program(compiler, tmp_path):
    for name, factor in ("first", 2), ("second", 3):
        assert compile_model(scale(factor=factor), tmp_path / f"{name}.o") == 0
    (tmp_path / "main.c").write_text(TWO_MODELS)
    objects = "-x", "none", "first.o", "second.o", "-lpthread", "-Wl,--fatal-warnings"
    run(*compiler.split(), *STRICT, "-pedantic", "main.c", *objects, "-o", "both", cwd=tmp_path)
    run(tmp_path / "both")


@needs("nm")
def test_it_defines_five_symbols_and_needs_only_the_c_library(tmp_path):
    program = libraries.program(scale(), tmp_path, flags=["-nodefaultlibs", "-lc"])
    np.testing.assert_array_equal(call_embed([program], x := floats(3, 2)), 2 * x.ravel())
    defined = run("nm", "--defined-only", "--extern-only", "--format=just-symbols", tmp_path / "model.o").split()
    assert defined == [f"model_{name}".encode() for name in ("close", "error", "open", "release", "run")]


@pytest.mark.parametrize("name", ["a*/ int x = ; /*b", "*??/\n/ %s%n {0} {", "end\\", '\u202e\u00e9"@main \\00'])
def test_a_name_from_the_model_stays_text(name, tmp_path):
    model = libraries.Model(libraries.shared_library(scale(name, f"{name}2"), tmp_path))
    run("cc", *STRICT, "-trigraphs", "-fsyntax-only", "-I.", libraries.EMBED, cwd=tmp_path)
    header = (tmp_path / "model.h").read_text(encoding="ascii")
    assert "float32[" in header.partition("*/")[0].partition("Outputs:")[2]
    with pytest.raises(ValueError, match=re.escape(f"input '{name}' has size 3 on axis 1")):
        model(floats(2, 3))


def test_the_header_lists_inputs_and_outputs(tmp_path):
    inputs, outputs = [declare("x", np.float16, ["batch", 3])], ["sum", "where"]
    model = make_model([node("Add", ["x", "x"], ["sum"]), node("NonZero", ["x"], ["where"])], inputs, outputs)
    assert compile_model(model, tmp_path / "net.o", "--max-batch", 8) == 0
    header = (tmp_path / "net.h").read_text()
    assert "0  'x'  float16[batch, 3] with batch <= 8\n" in header
    assert re.search(r"0  'sum'  float16\[batch, 3\].*\n \*   1  'where'  int64\[2, \?\]", header)


@pytest.mark.parametrize("name", ["my-net.o", "3d.o", "net.v2.o", "r\u00e9seau.o", "size.o", "sem.o"])
def test_the_files_name_must_make_an_identifier(name, tmp_path, capsys):
    assert compile_model(tmp_path / "unread.onnx", tmp_path / name) == 1
    assert "C identifier" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_target_is_only_for_a_library(tmp_path, capsys):
    assert compile_model(scale(), tmp_path / "net.fsl") == 1
    assert "--target is for a C library" in capsys.readouterr().err


def test_compiling_needs_no_c_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert compile_model(scale(), tmp_path / "net.o") == 0
    assert (tmp_path / "net.o").read_bytes().startswith(b"\x7fELF")


@pytest.mark.skipif(len(host_levels()) < 2, reason="needs two levels")
def test_a_level_that_is_not_allowed_is_a_status(tmp_path):
    program = libraries.program(scale(), tmp_path)
    with pytest.raises(AssertionError, match="CPU that the library has no code for"):
        call_embed([program], floats(1, 2), env=os.environ | {"FUSELINE_CPU": "baseline"})


def convolutions():
    """Floats and bytes, since each level has other instructions for both."""
    nodes = [
        node("Conv", ["x", "w"], ["h"], pads=[1] * 4),
        node("Mul", ["h", "gain"], ["scaled"]),
        node("Cast", ["scaled"], ["whole"], to=6),
        node("Cast", ["whole"], ["bytes"], to=2),
        node("ConvInteger", ["bytes", "v"], ["sums"]),
        node("Cast", ["sums"], ["y"], to=1),
    ]
    weights = {
        "w": floats(16, 8, 3, 3).round(),
        "v": (floats(24, 16, 3, 3) * 30).astype(np.int8),
        "gain": np.float32(2),
    }
    return make_model(nodes, [declare("x", np.float32, ["batch", 8, 20, 20])], ["y"], **weights)


def check_convolutions(*command):
    x = floats(3, 8, 20, 20).round()
    np.testing.assert_array_equal(call_embed(command, x), fuseline.load(convolutions().SerializeToString())(x).ravel())


@pytest.mark.slow
@needs("qemu-x86_64")
@pytest.mark.skipif(not host_target().is_x86, reason="needs an x86-64 compiler")
def test_it_never_dies_of_an_illegal_instruction(tmp_path):
    program = libraries.program(convolutions(), tmp_path, target=None)
    for cpu in "Nehalem", "SandyBridge", "Haswell", "Haswell,-xsave", "Haswell,-fma", "Haswell,-bmi2", "max":
        check_convolutions("qemu-x86_64", "-cpu", cpu, program)
    for cpu in "qemu64", "core2duo":
        with pytest.raises(AssertionError, match="CPU that the library has no code for"):
            check_convolutions("qemu-x86_64", "-cpu", cpu, program)


@pytest.mark.slow
@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_aarch64(tmp_path):
    """The Cortex-A76 has the dot product of bytes, and the A53 does not."""
    options = {"target": "aarch64-linux", "compiler": "aarch64-linux-gnu-gcc"}
    program = libraries.program(convolutions(), tmp_path, flags=["-static"], **options)
    for cpu in "cortex-a53", "cortex-a76":
        check_convolutions("qemu-aarch64", "-cpu", cpu, program)
    check_life("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", life(CountsToo, tmp_path, "-DNO_FORK", **options))
