"""Takes the strings out of operators that also compute, so that the arithmetic is native and the host only looks up.

A classifier with string labels gives its class's number, which a LabelEncoder after it names. An encoder of strings
gets their numbers from a LabelEncoder before it. The result is standard ONNX, and numbering it again changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline.ir.graph import Node, Value
from fuseline.ir.registry import VERSION
from fuseline.ir.types import TENSOR
from fuseline.ops.strings.define import ML

_LABELS = {
    f"{ML}LinearClassifier": "classlabels_ints",
    f"{ML}SVMClassifier": "classlabels_ints",
    f"{ML}TreeEnsembleClassifier": "classlabels_int64s",
}
_VOCABULARIES = {
    f"{ML}OneHotEncoder": ("cats_strings", "cats_int64s"),
    "onnx::TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}


def _encoder(x: Value, user: Node, **attrs: Sequence[Any]) -> Node:
    return Node(f"{ML}LabelEncoder", [x], [TENSOR], {**attrs, VERSION: 2}, user.origin)


def number_strings(node: Node) -> None:
    if node.kind in _LABELS and node.outputs and (labels := node.attrs.pop("classlabels_strings", ())):
        numbers = node.attrs[_LABELS[node.kind]] = tuple(range(len(labels)))
        label = node.outputs[0]
        encoder = _encoder(label, node, keys_int64s=numbers, values_strings=labels).insert_after(node)
        label.replace_uses(encoder.output)
        encoder.set_input(0, label)
        encoder.output.name, label.name = label.name, label.name and f"{label.name}.number"
    elif node.kind in _VOCABULARIES and node.inputs:
        of_strings, of_numbers = _VOCABULARIES[node.kind]
        if strings := node.attrs.pop(of_strings, ()):
            places = {text: place for place, text in enumerate(dict.fromkeys(strings))}
            node.attrs[of_numbers] = tuple(map(places.get, strings))
            encoder = _encoder(node.inputs[0], node, keys_strings=tuple(places), values_int64s=tuple(places.values()))
            node.set_input(0, encoder.insert_before(node).output)
