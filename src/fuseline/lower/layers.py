"""Which submodule of a TorchScript model a node runs in. Its graph cannot say, since like modules share one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fuseline.ir.graph import Node, Origin, Value
from fuseline.ir.objects import Item, ScriptObject


def module_paths(root: ScriptObject) -> dict[int, str]:
    """By identity. A module that is held twice has its shortest path."""
    paths, found = {id(root): ""}, [root]
    for owner in found:
        for name, member in owner.attributes.items():
            if isinstance(member, ScriptObject) and id(member) not in paths:
                paths[id(member)] = f"{paths[id(owner)]}.{name}".removeprefix(".")
                found.append(member)
    return paths


def in_layer(origin: Origin, node: Node, env: Mapping[Value, Item], paths: Mapping[int, str], caller: Origin) -> Origin:
    """A method's nodes are in the layer of its `self`, and a plain function's in that of its caller."""
    graph = node.block
    while graph and graph.owner is not None:
        graph = graph.owner.block
    path = paths.get(id(env.get(graph.inputs[0]))) if graph and graph.inputs else None
    return replace(origin, layer=origin.layer or path or caller.layer)
