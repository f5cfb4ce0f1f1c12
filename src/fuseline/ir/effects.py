"""What a node does besides computing: the registry's answer, and the meaning of TorchScript's structural operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fuseline.ir.custom import is_assumed_pure
from fuseline.ir.graph import PRIMITIVE, Node
from fuseline.ir.registry import PURE, Effects, operator_of
from fuseline.ir.types import DictType, ListType

IF, LOOP, GUARD, GRAD_OF = "prim::If", "prim::Loop", "prim::Guard", "prim::GradOf"


def _kinds(prim: str, aten: str = "") -> frozenset[str]:
    return frozenset(
        f"{domain}::{name}" for domain, names in (("prim", prim), ("aten", aten)) for name in names.split()
    )


_CONTROL = frozenset((IF, LOOP, GRAD_OF, "fsl::if", "fsl::loop", "onnx::If", "onnx::Loop", "onnx::Scan"))

# These pack, unpack or rename their inputs, and look at no tensor that a container holds.
PACKING = _kinds(
    "ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex TupleSlice DictConstruct GetAttr "
    "unchecked_cast unchecked_unwrap_optional",
    "__getitem__ _unwrap_optional keys values items get list dict",
)
RESIZING = _kinds("", "resize_ resize_as_ set_ t_ transpose_ swapaxes_ squeeze_ unsqueeze_ as_strided_")
_ALIASING = PACKING | _kinds(
    "Guard BailOut TypeCheck profile profile_ivalue data ConstantChunk AutogradAdd", "_grad_sum_to_size"
)
_QUERIES = _kinds(
    "Constant Uninitialized CreateObject NumToTensor AutogradZero AutogradAnyNonZero AutogradAllZero "
    "AutogradAllNonZero BroadcastSizes isinstance device dtype layout shape type is_cpu is_cuda is_nested "
    "requires_grad min max abs tolist EnumName EnumValue",
    "len size dim numel stride is_contiguous is_floating_point item Int Float Bool IntImplicit FloatImplicit "
    "ScalarImplicit __is__ __isnot__ __not__ __contains__ __range_length __derive_index _size_if_not_equal format str",
)
_ORDERED = _kinds("Print RaiseException", "warn")
_CONTAINER_UPDATES = _kinds(
    "", "append extend insert pop popitem remove clear reverse sort update setdefault _set_item Delete add_ mul_"
)


def known_effects(node: Node) -> Effects | None:
    """The effects of the operator itself, its blocks and subgraph aside, or None for an unknown operator."""
    kind = node.kind
    if kind.startswith(PRIMITIVE) and node.attrs.get("symbols"):
        return Effects(ordered=True)  # It binds those symbols, so it must stay before their uses.
    if kind in _QUERIES or kind in _CONTROL or node.subgraph or is_assumed_pure(node):
        return PURE
    if kind in _ALIASING:
        return Effects(aliases=tuple(range(len(node.inputs))))
    if kind in _ORDERED:
        return Effects(ordered=True)
    updates = kind in _CONTAINER_UPDATES and node.inputs and isinstance(node.inputs[0].type, (ListType, DictType))
    if updates or kind == "prim::SetAttr":
        return Effects(aliases=tuple(range(len(node.inputs))), stores=(0,))
    operator = operator_of(node)
    if operator is None:
        return None
    if operator.host and not operator.lower:
        is_in_place = kind.endswith("_") and not kind.endswith("__")
        if is_in_place or any(overload.mutates or overload.host_only for overload in operator.host):
            return None
        return Effects(aliases=tuple(range(len(node.inputs))), ordered=not node.outputs)
    return operator.refine(node) if operator.refine else operator.effects


def assumed_effects(node: Node) -> Effects:
    """As `known_effects`, but assuming the worst of an unknown operator."""
    if effects := known_effects(node):
        return effects
    every = tuple(range(len(node.inputs)))
    return Effects(ordered=True) if node.kind.startswith(PRIMITIVE) else Effects(every, every, ordered=True)


def all_within(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each of `nodes`, with its contents."""
    return (inner for node in nodes for inner in with_contents(node))


def with_contents(node: Node) -> Iterator[Node]:
    """A node, and every node in its blocks and subgraph."""
    yield node
    for body in node.bodies:
        for inner in body.nodes:
            yield from with_contents(inner)


def may_write(node: Node) -> bool:
    return any(effects.writes or effects.stores for effects in map(assumed_effects, with_contents(node)))


def is_pure(node: Node) -> bool:
    """Whether a node, with all that it contains, writes nothing and is not ordered. It may return views."""
    for effects in map(assumed_effects, with_contents(node) if node.bodies else (node,)):
        if effects.writes or effects.stores or effects.ordered:
            return False
    return True
