"""Models compiled into C libraries, and the programs and shared libraries that the system's compiler makes of them."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fuseline import cli
from fuseline.target import host_levels

ROOT = Path(__file__).parents[2]
EMBED = ROOT / "examples" / "embed.c"
Model = runpy.run_path(str(ROOT / "examples" / "numpy_only.py"))["Model"]
LEVEL = host_levels()[-1]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def compile_model(model, output, *options, target=LEVEL):
    """`model` is a path, a file's bytes or an ONNX model. Most tests need code for only one level."""
    if not isinstance(model, Path):
        content, model = model if isinstance(model, bytes) else model.SerializeToString(), output.with_suffix(".model")
        model.write_bytes(content)
    targets = ["--target", target] if target else []
    return cli.main(["compile", str(model), "-o", str(output), *map(str, options), *targets])


def shared_library(model, folder, *options, target=LEVEL, sources=()):
    assert compile_model(model, folder / "model.o", *options, target=target) == 0
    run("cc", "-shared", "-fPIC", "-Wl,-z,text,-z,defs", "model.o", *sources, "-lpthread", "-o", "model.so", cwd=folder)
    return folder / "model.so"


def program(model, folder, *options, target=LEVEL, source=EMBED, compiler="cc", flags=()):
    assert compile_model(model, folder / "model.o", *options, target=target) == 0
    run(compiler, *STRICT, "-I.", source, "model.o", "-lpthread", *flags, "-o", "program", cwd=folder)
    return folder / "program"


def call_embed(command, x, **options):
    """The output of `examples/embed.c`, flattened."""
    return np.frombuffer(run(*command, *x.shape, input=x.tobytes(), **options), np.float32)
