"""A module that is compiled as it is written: an object file for each kernel, and for each function that one calls.

An object file is kept under the digest of its text, so equal code is compiled once, whichever model it comes from.
"""

from __future__ import annotations

import hashlib
import pickle
import re
from collections.abc import Iterable
from typing import Any

from fuseline.codegen.builder import Module
from fuseline.codegen.code_store import CodeStore
from fuseline.codegen.workers import Workers
from fuseline.target import Target

_NAME = re.compile(r"@([\w.]+)")
_LONG_FUNCTION = 1000  # Lines.


class Units(Module):
    def __init__(self, target: Target, store: CodeStore, workers: Workers) -> None:
        super().__init__(target)
        self._store, self._workers, self._salt = store, workers, repr(target)
        self._keys: dict[str, str] = {}  # Of the object file that defines each function.
        self._needs: dict[str, dict[str, str]] = {}  # The same for a function and for all that it calls.
        self._images: dict[str, bytes | None] = {}
        self._notes: dict[str, bytes] = {}

    def recall(self, description: str) -> Any:
        if (stored := self._store.get(self._digest(description))) is None:
            return None
        note, name, needs = pickle.loads(stored)
        images = {key: self._store.get(key) for called, key in needs.items() if called not in self._keys}
        if None in images.values():
            return None
        self._images |= images
        self._keys, self._needs[name] = needs | self._keys, needs
        return note

    def keep(self, description: str, name: str, note: Any) -> None:
        self._notes[self._digest(description)] = pickle.dumps((note, name, self._compile(name)))

    def submit_rest(self) -> None:
        """Start on the functions that no kernel calls."""
        rest = [name for name in self.functions if name not in self._keys]
        # LLVM's good register allocator is slow on a long function even if nothing else is optimised. The quick one
        # makes large frames, which Windows would probe through a library call.
        may_hurry = "windows" not in self.target.triple
        long = [name for name in rest if may_hurry and self._is_plain(name) and self._is_long(name)]
        for names, optimize in ([name for name in rest if name not in long], True), (long, False):
            if names:
                self._submit(names, optimize)

    def finish(self) -> tuple[bytes, ...]:
        """Every object file, once they are all compiled."""
        for key, data in (compiled := self._workers.finish()).items():
            self._store.put(key, data)
        for key, data in self._notes.items():
            self._store.put(key, data)
        return tuple(image or compiled[key] for key, image in self._images.items())

    def _is_plain(self, name: str) -> bool:
        return "optnone" in self.functions[name].partition("\n")[0]

    def _is_long(self, name: str) -> bool:
        return self.functions[name].count("\n") > _LONG_FUNCTION

    def _compile(self, name: str) -> dict[str, str]:
        if name not in self._needs:
            callees = self._uses([name]) if name in self.functions else []
            if name not in self._keys:
                self._submit([name], optimize=not self._is_plain(name))
            needs = self._needs[name] = {name: self._keys[name]}
            for callee in callees:
                if callee in self.functions or callee in self._keys:
                    needs |= self._compile(callee)
        return self._needs[name]

    def _uses(self, names: Iterable[str]) -> list[str]:
        found = (used for name in names for used in _NAME.findall(self.functions[name]))
        return [used for used in dict.fromkeys(found) if used not in names]

    def _submit(self, names: list[str], optimize: bool) -> None:
        declared = [self.declarations.get(used) or f"declare void @{used}()" for used in self._uses(names)]
        key = self._digest(text := "\n".join([*declared, *map(self.functions.__getitem__, names)]))
        self._keys |= dict.fromkeys(names, key)
        self._images[key] = self._store.get(key)
        if self._images[key] is None:
            self._workers.submit(key, text, optimize)

    def _digest(self, text: str) -> str:
        return hashlib.sha256((self._salt + text).encode()).hexdigest()[:32]
