"""The host of an ONNX graph, which also runs the operators on strings and maps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from fuseline.formats.source import Port
from fuseline.ir.graph import Node, Value
from fuseline.ir.objects import Item
from fuseline.lower.evaluator import Env
from fuseline.lower.replan import History
from fuseline.ops.strings.define import holds_strings, runs_on_host
from fuseline.runtime.host.interpreter import Host
from fuseline.runtime.host.onnx_fallback import OnnxFallback
from fuseline.runtime.host.string_call import string_call
from fuseline.runtime.session import Session


class OnnxHost(Host):
    def __init__(self, session: Session, ports: Mapping[Value, Port], history: History | None = None) -> None:
        super().__init__(session, ports, OnnxFallback, history=history, is_functional=True)
        self._string_call: Callable[[Node], Callable[..., Sequence[Item]]] = functools.cache(string_call)

    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        if runs_on_host(node, any(map(holds_strings, args))):
            return self._string_call(node)(*args)
        return super().operate(node, args, env)
