"""A model as a C library: one object file with the weights inside, and a header."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from fuseline import files
from fuseline.codegen import linker, object_files
from fuseline.codegen.builder import Module
from fuseline.cpu.launch.pool_code import pool_module
from fuseline.embed.coverage import Coverage, cover
from fuseline.embed.header import header, library_name
from fuseline.embed.linking import Joined
from fuseline.embed.messages import Messages
from fuseline.embed.native import cpu, layout, placing, threads
from fuseline.embed.native.calls import Calls
from fuseline.embed.native.handles import Handles
from fuseline.embed.native.services import IMPORTS, services_module
from fuseline.embed.platforms import Platform, describe
from fuseline.embed.programs import Programs
from fuseline.embed.weights import StoredWeights
from fuseline.embed.whole_calls import whole_call
from fuseline.errors import UnsupportedError
from fuseline.runtime.compiler import compiling
from fuseline.runtime.model import Model, session_of
from fuseline.runtime.session import Session

_FUNCTIONS = ("open", "run", "release", "error", "close")


def write_library(
    model: Model,
    path: Path,
    examples: Mapping[str, Any],
    dynamic: Mapping[str, Mapping[int, str]],
    target: str | None = None,
) -> tuple[list[str], list[str]]:
    """Write the object file at `path` and the header beside it. Gives the levels that it has code for, and warnings.

    `examples` are the arguments of one call. `dynamic` names axes that may vary, besides those that are declared so.
    """
    name, platform, session = library_name(path), Platform.named(target), session_of(model)
    with compiling():
        coverage = cover(whole_call(model, examples, dynamic), platform.tuned, session.precision)
        # The header is replaced last, and only once the object file is whole.
        with files.writing(path.with_suffix(".h")) as header_file, files.writing(path) as file:
            levels, operators = _write_object(file, name, coverage, platform, session)
            header_file.write(header(name, coverage, levels, operators).encode())
    return levels, coverage.warnings


def _write_object(
    file: BinaryIO, name: str, coverage: Coverage, platform: Platform, session: Session
) -> tuple[list[str], dict[str, str]]:
    joined, stored, messages = Joined(platform.any_cpu), StoredWeights(file), Messages()
    services = joined.add(services_module(platform.any_cpu), {})
    services |= joined.add(pool_module(platform.any_cpu), services)
    # Code for one thread cannot use more, so it is not made merely because this machine has one core.
    thread_count = session.requested_threads or max(session.threads, 2)
    programs = Programs(joined, services, stored, messages, coverage.inputs, thread_count, session.precision)
    levels = programs.levels(platform, coverage.versions)

    module = Module(platform.any_cpu)
    placing.define_place(module)
    cpu.define_usable_cores(module, joined)
    threads.define_threads(module, joined)
    Handles(module, joined, coverage, levels, stored).define(name)
    Calls(module, joined, coverage, messages).define(name)
    exports = [f"{name}_{function}" for function in _FUNCTIONS]
    if taken := [symbol for symbol in programs.operators.values() if symbol in (*exports, *IMPORTS)]:
        raise UnsupportedError(f"an operator's function cannot be called {taken[0]}, which the library itself uses")
    joined.add(module, services, exports)

    section = ".lrodata.weights" if platform.any_cpu.is_x86 else ".rodata.weights"  # x86's linkers put the first last.
    joined.define(layout.WEIGHTS, f'internal constant [1 x i8] c"\\01", section "{section}", align 64')
    image = linker.assemble(joined.module)
    if strangers := object_files.undefined_symbols(image) - {*IMPORTS, *programs.operators.values()}:
        raise UnsupportedError(f"generated code would call a runtime library: {', '.join(sorted(strangers))}")
    object_files.write_around(file, image, section)
    return [describe(level.target) for level in levels], programs.operators
