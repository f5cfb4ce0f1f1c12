"""Scoring a Ray Data dataset."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import InputError
from fuseline.runtime.loading import load
from fuseline.runtime.model import Model, inputs_of, outputs_of, ports_of, session_of, to_bytes

if TYPE_CHECKING:
    from fuseline.formats import ModelFile
    from fuseline.prims.define import Array


class Predictor:
    """A class for `Dataset.map_batches`. Each worker loads the model once, on as many threads as Ray gave it CPUs.

        dataset.map_batches(Predictor, fn_constructor_args=[model], num_cpus=2)

    `model` is a `Model`, a model's bytes, or a path that every worker can read. An input comes from the column of its
    name, unless `columns` maps it to another. A batch keeps its columns, and gains one for each output, which has
    the output's name unless `output_columns` maps it to another. A column is never overwritten.
    """

    def __init__(
        self,
        model: Model | ModelFile,
        columns: Mapping[str, str] | None = None,
        bounds: Mapping[str, int] | None = None,
        strict: bool = False,
        output_columns: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(model, Model):
            strict = strict or session_of(model).strict
            model = to_bytes(model)
        self.model = load(model, _granted_threads(), bounds, strict)
        self._columns = {port.name: port.name for port in inputs_of(self.model)} | dict(columns or {})
        self._output_columns = dict(output_columns or {})

    @cached_property
    def _optional(self) -> set[str]:
        """Asked only once a column is missing, since a module's defaults are in its graph, which may be unread."""
        declared = {port.name for port in inputs_of(self.model) if "optional" in port.containers}
        defaulted = (port.name for port in ports_of(self.model) if "optional" in port.containers)
        return declared | {name for name in defaulted if self._columns[name] == name}

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        for name, column in self._columns.items():
            if column not in batch and name not in self._optional:
                raise InputError(
                    f"input '{name}' has no column '{column}': the batch has {', '.join(map(repr, batch))}. "
                    f"Name its column with columns={{'{name}': ...}}"
                )
        inputs = {name: _dense(batch[column], column) for name, column in self._columns.items() if column in batch}
        outputs, rows = self._named(self.model(**inputs)), len(batch[next(iter(batch))])
        if unknown := self._output_columns.keys() - outputs.keys():
            known = ", ".join(map(repr, outputs))
            raise InputError(f"output_columns names '{min(unknown)}', but the model's outputs are {known}")
        scored = dict(batch)
        for name, output in outputs.items():
            if not isinstance(output, np.ndarray) or output.shape[:1] != (rows,):
                found = getattr(output, "shape", type(output).__name__)
                raise InputError(f"output '{name}' is {found}, so it has no row for each of the batch's {rows}")
            column = self._output_columns.get(name, name)
            if column in scored:
                raise InputError(
                    f"output '{name}' would overwrite column '{column}'. "
                    f"Give it a column of its own with output_columns={{'{name}': ...}}"
                )
            scored[column] = output
        return scored

    def _named(self, result: Any) -> dict[str, Any]:
        if isinstance(result, dict):
            return result
        results = result if isinstance(result, (tuple, list)) else (result,)
        names = getattr(result, "_fields", [port.name for port in outputs_of(self.model)])
        if len(names) != len(results):
            names = [f"output{place}" for place in range(len(results))]
        return dict(zip(names, results, strict=True))


def _dense(column: Any, name: str) -> Array:
    """Ray gives a column of lists as an array of arrays."""
    array = np.asarray(column)
    if array.dtype != object or not array.size or isinstance(array.flat[0], (str, bytes)):
        return array
    try:
        return np.array(array.tolist())
    except ValueError:
        raise InputError(f"the rows of column '{name}' differ in shape. Pad them to one size") from None


def _granted_threads() -> int | None:
    import ray

    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
