"""Reads the `.pt2` files of `torch.export.save` as data: JSON for the graph, and raw bytes for the weights."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.archive import Archive, tensor_over
from fuseline.formats.fx.builder import ANY, FxBuilder, Subgraph, module_of
from fuseline.formats.fx.conditions import Conditions
from fuseline.formats.program import ModuleSource
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Value
from fuseline.ir.objects import CPU, Item, named_tuple
from fuseline.ir.types import DType, TensorType
from fuseline.ops.aten.dtypes import from_scalar_type
from fuseline.prims.define import Array

Json: TypeAlias = Any

_SCHEMA = 8
_RESAVE = (
    "Load it with torch.export.load, and then pass it to fuseline.compile or save it again with PyTorch 2.9 or newer"
)
_SCALAR_TYPES = {**{code: code - 1 for code in range(1, 13)}, 13: 15, 28: 27, 34: 28, 35: 29}  # To PyTorch's own.
_MEMORY_FORMATS = {1: 0, 2: 2, 3: 3, 4: 1}
_STRIDED, _BY_KEYWORD = 7, 2
_LITERALS = ("as_int", "as_bool", "as_string", "as_ints", "as_bools", "as_strings", "as_int_lists")
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_SMALLEST_TRACED = 2  # torch.export starts every range at 2, though the program also works for 0 and 1.


def read_exported(archive: Archive) -> ModuleSource:
    models = [name for name in archive.records if name.startswith("models/") and name.endswith(".json")]
    if not models and any(name.startswith("data/aotinductor/") for name in archive.records):
        raise FormatError("it is an AOTInductor package, which holds no graph. Use the file from torch.export.save")
    if "serialized_exported_program.json" in archive.records:
        raise UnsupportedError(f"it is a .pt2 file from PyTorch 2.7 or older, whose weights are pickled. {_RESAVE}")
    if "data/weights/model.pt" in archive.records:
        raise UnsupportedError(f"it is a .pt2 file from PyTorch 2.8, whose weights are pickled. {_RESAVE}")
    if "models/model.json" not in models or "data/weights/model_weights_config.json" not in archive.records:
        raise UnsupportedError(
            "it is a .pt2 archive that torch.export.save did not write, such as one of several named programs. "
            "Save the program that you want with torch.export.save"
        )
    try:
        return _ProgramReader(archive, json.loads(archive.read("models/model.json"))).read()
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, StopIteration) as error:
        raise FormatError(f"its exported program is damaged ({type(error).__name__}: {error})") from None


def _tagged(union: Json) -> tuple[str, Json]:
    ((tag, payload),) = union.items()
    return tag, payload


def _name(argument: Json) -> str | None:
    """The name of the value that an argument refers to, if it is not a constant."""
    payload = _tagged(argument)[1]
    return payload.get("name", payload.get("as_name")) if isinstance(payload, dict) else None


def _dtype(code: int) -> DType:
    return from_scalar_type(_SCALAR_TYPES.get(code, -code))


def _size(size: Json) -> Dim | None:
    if "as_int" in size:
        return int(size["as_int"])
    match = _SYMBOL.fullmatch(size["as_expr"]["expr_str"])
    return Symbol(match[1]) if match else None


def _children(spec: Json) -> list[tuple[Item, Json]]:
    """The key or position of each member of a pytree's node, with its own spec."""
    context = json.loads(spec["context"]) if spec["type"] != "collections.namedtuple" else None
    children = spec["children_spec"]
    is_keyed = isinstance(context, list) and len(context) == len(children)
    return list(zip(context if is_keyed else range(len(children)), children, strict=True))  # type: ignore[arg-type]


class _ProgramReader:
    def __init__(self, archive: Archive, program: Json) -> None:
        if program["schema_version"]["major"] != _SCHEMA:
            raise UnsupportedError(f"its program has schema version {program['schema_version']['major']}. {_RESAVE}")
        self._archive, self._program, self._module = archive, program, program["graph_module"]
        self._builder = FxBuilder()
        self._signature = self._module["module_call_graph"][0]["signature"]
        self._payloads = {
            name: (f"data/{folder}/{entry['path_name']}", entry)
            for folder in ("weights", "constants")
            for name, entry in json.loads(archive.read(f"data/{folder}/model_{folder}_config.json"))["config"].items()
        }

    def read(self) -> ModuleSource:
        graph, specs = self._module["graph"], self._module["signature"]
        leaves, operands, by_target = self._parameters(), [], {}
        conditions = Conditions(self._builder, {value.name: value for value in self._builder.graph.inputs})
        given: list[tuple[Value, Json]] = []
        for argument, spec in zip(graph["inputs"], specs["input_specs"], strict=True):
            kind, details = _tagged(spec)
            if kind in ("user_input", "constant_input"):
                operands.append(next(leaves))
                given.append((operands[-1], argument))
                by_target[_name(argument)] = operands[-1]
            elif kind in ("parameter", "buffer", "tensor_constant"):
                target = details[f"{kind}_name"]
                operands.append(by_target.setdefault(target, self._builder.value(self._weight(target))))
            else:
                raise UnsupportedError(f"the program has an input of kind '{kind}', which is not supported")
        self._require_as_exported(conditions, given)
        results, writes = [], []
        for result, spec in zip(self._inline(graph, operands), specs["output_specs"], strict=True):
            kind, details = _tagged(spec)
            if kind.endswith("_mutation"):
                writes.append([by_target[details[f"{kind.removesuffix('_mutation')}_name"]], result])
            else:
                results.append(result)
        for write in writes:
            self._builder.call("torch.ops.aten.copy_.default", write, {})
        result = self._assemble(json.loads(self._signature["out_spec"])[1], iter(results))
        records = self._archive.records
        extra = {name[len("extra/") :]: self._archive.read(name) for name in records if name.startswith("extra/")}
        return ModuleSource.of(module_of(self._builder.finish([result])), extra_files=extra)

    def _weight(self, name: str) -> Array:
        record, entry = self._payloads[name]
        if entry["use_pickle"]:
            raise UnsupportedError(f"its weight '{name}' is a pickled tensor subclass, such as a quantised one")
        meta = entry["tensor_meta"]
        shape, strides = ([size["as_int"] for size in meta[field]] for field in ("sizes", "strides"))
        offset = meta["storage_offset"]["as_int"]
        return tensor_over(self._archive.storage(record), _dtype(meta["dtype"]), offset, shape, strides)

    def _parameters(self) -> Iterator[Value]:
        """Adds an input for each of the call's arguments, and gives the leaves within them."""
        positional, named = json.loads(self._signature["in_spec"])[1]["children_spec"]
        names = self._signature.get("forward_arg_names") or ()
        specs = [(names[place] if place < len(names) else f"input{place}", x) for place, x in _children(positional)]
        inputs = [(self._builder.graph.add_input(ANY, name), spec) for name, spec in specs + _children(named)]
        return iter([leaf for value, spec in inputs for leaf in self._leaves(value, spec)])

    def _leaves(self, value: Value, spec: Json) -> Iterator[Value]:
        if spec["type"] is None:
            yield value
            return
        for key, child in _children(spec):
            yield from self._leaves(self._builder.node("aten::__getitem__", [value, key], [ANY]).output, child)

    def _require_as_exported(self, conditions: Conditions, given: Sequence[tuple[Value, Json]]) -> None:
        expressions = []
        for value, argument in given:
            label = f"'{_name(argument) or value.name}'"
            if "as_tensor" in argument:
                meta = self._module["graph"]["tensor_values"][_name(argument)]
                declared = TensorType(_dtype(meta["dtype"]), tuple(map(_size, meta["sizes"])))
                if value.node is None:
                    value.type = declared
                else:
                    value.name = label.strip("'")
                    self._builder.node("prim::Guard", [value], [declared])
                for axis, size in enumerate(meta["sizes"]):
                    if "as_expr" in size:
                        text, actual = size["as_expr"]["expr_str"], conditions.apply("size", value, axis)
                        expressions.append((text, actual, f"axis {axis} of {label}"))
            elif _name(argument) is None:
                wanted = self._argument(argument, {})
                conditions.require(conditions.apply("eq", wanted, value), f"{label} is {wanted!r}")
        for text, actual, label in sorted(expressions, key=lambda entry: not _SYMBOL.fullmatch(entry[0])):
            match = _SYMBOL.fullmatch(text)
            unknown = set(_SYMBOL.findall(text)) - conditions.symbols.keys()
            if match and unknown:
                conditions.symbols[match[1]] = actual
                self._require_range(conditions, match[1], label)
            elif len(unknown) <= 1:
                for symbol in unknown:  # No axis has this size, only one that is derived from it, such as 2*n + 1.
                    conditions.solve(symbol, text, actual)
                    self._require_range(conditions, symbol, f"the size that {label} is derived from")
                same = conditions.apply("eq", actual, conditions.read(text))
                conditions.require(same, f"{label} agrees with the sizes that it was tied to")
        for guard in self._program.get("guards_code", ()):
            conditions.require(conditions.read(guard), guard)

    def _require_range(self, conditions: Conditions, symbol: str, label: str) -> None:
        limits, size = self._program["range_constraints"].get(symbol, {}), conditions.symbols[symbol]
        low, high = limits.get("min_val"), limits.get("max_val")
        if low is not None and low > _SMALLEST_TRACED:
            conditions.require(conditions.apply("ge", size, low), f"{label} is at least {low}")
        if high is not None:
            conditions.require(conditions.apply("le", size, high), f"{label} is at most {high}")

    def _inline(self, graph: Json, operands: Sequence[Item]) -> list[Item]:
        values = dict(zip(map(_name, graph["inputs"]), operands, strict=True))
        for node in graph["nodes"]:
            args, kwargs = [], {}
            for entry in node["inputs"]:
                operand = self._argument(entry["arg"], values)
                if entry.get("kind") == _BY_KEYWORD:
                    kwargs[entry["name"]] = operand
                else:
                    args.append(operand)
            self._builder.scope = node.get("name") or ""
            modules = node.get("metadata", {}).get("nn_module_stack", "")  # Each is "key,path,class", outermost first.
            self._builder.layer = "".join(modules.rpartition(";")[2].split(",")[1:2])
            self._bind(node["outputs"], self._builder.call(node["target"], args, kwargs), values)
        return [self._argument(output, values) for output in graph["outputs"]]

    def _bind(self, outputs: Sequence[Json], result: Item, values: dict[str | None, Item]) -> None:
        def member(whole: Item, place: int) -> Item:
            return self._builder.call("_operator.getitem", [whole, place], {})

        is_single = len(outputs) == 1 and (isinstance(result, Value) or "as_tensors" in outputs[0])
        for place, output in enumerate(outputs):
            item = result if is_single else member(result, place)
            values.update((x["name"], member(item, index)) for index, x in enumerate(output.get("as_tensors", ())))
            values[_name(output)] = item

    def _argument(self, argument: Json, values: Mapping[str | None, Item]) -> Item:
        tag, payload = _tagged(argument)
        match tag:
            case _ if tag in _LITERALS:
                return payload
            case "as_none":
                return None
            case "as_float" | "as_floats" | "as_float_lists":
                return np.asarray(payload, float).tolist()  # Infinity and NaN are saved as text.
            case "as_complex":
                return complex(float(payload["real"]), float(payload["imag"]))
            case "as_name":
                return values[payload]
            case "as_tensor":
                return values[payload["name"]]
            case "as_tensors":
                return [values[x["name"]] for x in payload]
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                return self._argument(payload, values)
            case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
                return [self._argument(x, values) for x in payload]
            case "as_scalar_type":
                return _SCALAR_TYPES.get(payload, -payload)
            case "as_memory_format":
                return _MEMORY_FORMATS[payload]
            case "as_layout" if payload == _STRIDED:
                return 0
            case "as_device":
                return CPU
            case "as_graph":
                return Subgraph(functools.partial(self._inline, payload["graph"]))
        raise UnsupportedError(f"the program has an argument of kind '{tag}', which is not supported")

    def _assemble(self, spec: Json, leaves: Iterator[Item]) -> Item:
        """A result's structure. A user's class cannot be imported, so it becomes a dictionary or a tuple."""
        if spec["type"] is None:
            return next(leaves)
        items = {key: self._assemble(child, leaves) for key, child in _children(spec)}
        if spec["type"] == "collections.namedtuple":
            with contextlib.suppress(KeyError):
                fields = self._module["treespec_namedtuple_fields"][spec["context"]]["field_names"]
                return named_tuple("Result", tuple(fields))(*items.values())
        if spec["type"] == "builtins.list":
            return list(items.values())
        is_keyed = spec["type"] == "builtins.dict" or list(items) != list(range(len(items)))
        return items if is_keyed else tuple(items.values())
