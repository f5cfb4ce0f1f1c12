"""The `fuseline` command.

Each module here is a command, with `add_arguments(parser)` and `run(args)`. The first line of its docstring is its
summary, and the rest holds an example. What commands share is in `support/`.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from fuseline.errors import FuselineError

_INTERRUPTED = 130  # As a shell reports SIGINT.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] not in commands():
        overview = _overview()
        overview.parse_args(arguments or ["--help"])
        overview.error("the command must come first")
    command = _module(arguments[0])
    parser = argparse.ArgumentParser(
        f"fuseline {arguments[0]}",
        description=inspect.getdoc(command),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    try:
        command.run(parser.parse_intermixed_args(arguments[1:]))
        sys.stdout.flush()
    except FuselineError as error:
        print(f"fuseline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def commands() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")


def _overview() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        "fuseline",
        description="Compile tensor graphs to native code, and run them.",
        epilog="`fuseline COMMAND --help` shows a command's options and an example.",
    )
    parser.add_argument("--version", action="version", version=f"fuseline {version('fuseline')}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands():
        choices.add_parser(name, help=(inspect.getdoc(_module(name)) or "").partition("\n")[0])
    return parser
