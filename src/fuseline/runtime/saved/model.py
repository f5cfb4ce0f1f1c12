"""A model whose graph is still on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.runtime.compiler import COMPILING, Version
from fuseline.runtime.inputs import from_torch, is_torch_tensor, row_major, surrounding_autocast, to_torch
from fuseline.runtime.model import Model

if TYPE_CHECKING:
    from fuseline.formats import Source
    from fuseline.runtime.saved.file import SavedFile
    from fuseline.runtime.session import Session
    from fuseline.runtime.shelf import Compiled, Label


class UnreadModel(Model):
    """Answers the calls that stored code answers whole. For anything else it turns into the model that `read` gives."""

    _read: Callable[[], Model]
    _versions: dict[Label, Version]
    _latest: Version | None

    def __init__(self, file: SavedFile, session: Session, read: Callable[[], Model]) -> None:
        vars(self).update(_inputs=file.inputs, _outputs=file.outputs)
        vars(self).update(_session=session, _read=read, _versions={}, _latest=None)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        version = self._latest
        if version is not None and not named_inputs:
            result = version.entry(*inputs)
            if result.__class__ is not bytes:
                return result
            if result:
                version.executable.fail(result)
        return UnreadModel._call(self, inputs, named_inputs)  # Another thread may have changed the class by now.

    def _call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        names = [port.name for port in self._inputs[len(inputs) :]]
        if named_inputs.keys() == set(names) and not surrounding_autocast():
            given = [*inputs, *map(named_inputs.get, names)]
            arrays = [from_torch(value) if is_torch_tensor(value) else value for value in given]
            if all(type(array) is np.ndarray and array.flags.c_contiguous for array in arrays):
                results = UnreadModel._run(self, arrays)
                if results is not None and not any(map(is_torch_tensor, given)):
                    return results
                if results is not None:
                    return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)
        return _awaken(self)(*inputs, **named_inputs)

    def _run(self, arrays: list[Any]) -> Any:
        for version in tuple(self._versions.values()):
            result = version.entry(*arrays)
            if result.__class__ is not bytes:
                vars(self)["_latest"] = version
                return result
            if result:
                version.executable.fail(result)
        with COMPILING:
            compiled = self._session.shelf.whole_call(list(map(row_major, arrays)))
            if compiled is None:
                return None
            if compiled.label not in self._versions:
                self._versions[compiled.label] = Version.load(compiled, self._session)
        vars(self)["_latest"] = version = self._versions[compiled.label]
        return version(*arrays)

    def _to_export(self, examples: Any, dynamic: Any) -> Any:
        return _awaken(self)._to_export(examples, dynamic)

    def _to_save(self) -> tuple[Source, list[Compiled]]:
        model: Model = _awaken(self)
        return model._to_save()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_awaken(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_awaken(self), name, value)

    def __getitem__(self, key: int | str) -> Any:
        return _awaken(self)[key]

    def __dir__(self) -> Iterable[str]:
        return dir(_awaken(self))


def _awaken(model: UnreadModel) -> Any:
    """Changes the object in place, so that its later calls cost what they would have without a file."""
    with COMPILING:
        if type(model) is UnreadModel:
            real = model._read()
            vars(model).update(vars(real), _read=None, _latest=None)
            object.__setattr__(model, "__class__", type(real))
    return model
