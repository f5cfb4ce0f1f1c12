"""Show the disk cache's folder, size and entries, or clear it.

Models that are running are not affected by clearing it. Other files in the folder are left alone.

example:
  fuseline cache --clear
"""

from __future__ import annotations

import argparse
import time
from contextlib import suppress

from fuseline.cli.report.findings import format_bytes
from fuseline.errors import FuselineError
from fuseline.formats.fsl.container import Reader
from fuseline.runtime.store.folder import Store

# Other files only remember a model's digest.
_KINDS = {
    "fsl": "compiled model",
    "copy": "copy of a .fsl file",
    "kernels": "kernels that models share",
    "recipe": "code for other weights",
}


def _origin(store: Store, key: str) -> str:
    """The name of the file that an entry was compiled from, if it has one. Looking does not count as a use."""
    with suppress(OSError, FuselineError):
        if key.endswith(".fsl") and (path := store.folder / key).is_file():
            with path.open("rb") as file:
                name = Reader.mapping(file, key).index.get("name")
            return f" {name!r}" if name else ""
    return ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every entry")


def run(args: argparse.Namespace) -> None:
    if (store := Store.default()) is None:
        raise FuselineError("there is no cache: FUSELINE_CACHE_MB is 0, or there is no home folder to keep it in")
    if args.clear:
        store.trim(-1)
    files = store.listing()
    entries = {name: _KINDS[suffix] for name in files if (suffix := name.rpartition(".")[2]) in _KINDS}
    print(f"folder   {store.folder}")
    print(f"size     {format_bytes(sum(x.st_size for x in files.values()))} of {format_bytes(store.limit)}")
    print(f"entries  {len(entries)}")
    for name, kind in entries.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(files[name].st_mtime))
        print(f"  {format_bytes(files[name].st_size):>10}  last used {used}  {kind}{_origin(store, name)}")
    if args.clear and files:
        raise FuselineError(f"{len(files)} of its files could not be removed. Are they another user's?")
