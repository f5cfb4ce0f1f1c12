"""The key and value caches of transformers, as arguments and results of a captured function.

They are plain objects that hold tensors, so each is opened into a dictionary on its way through a capture. Registering
their own classes with PyTorch would change what torch.export does in the rest of the process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

# A sliding window counts its tokens in an int, which a capture would fix. The size of a tensor can vary.
_COUNT = "cumulative_length"


class Opened(dict[str, Any]):
    """An object's attributes that may hold tensors. `rest` has its class, its others, and whether it has a count."""

    def __init__(self, parts: Iterable[tuple[str, Any]], rest: tuple[Any, ...]) -> None:
        super().__init__(parts)
        self.rest = rest


pytree.register_pytree_node(
    Opened,
    lambda opened: (list(opened.values()), (tuple(opened), opened.rest)),
    lambda parts, context: Opened(zip(context[0], parts, strict=True), context[1]),
)


@functools.cache
def _is_cache_class(kind: type) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def _is_cache(value: Any) -> bool:
    return _is_cache_class(type(value))  # type: ignore[arg-type]


def caches_in(tree: Any) -> list[Any]:
    return list(filter(_is_cache, pytree.tree_leaves(tree, _is_cache)))


def opened(tree: Any) -> Any:
    return pytree.tree_map(_open, tree, is_leaf=_is_cache) if caches_in(tree) else tree


def closed(tree: Any) -> Any:
    return pytree.tree_map(_close, tree, is_leaf=lambda value: isinstance(value, Opened))


def _open(value: Any) -> Any:
    if not _is_cache(value):
        return value
    attributes = dict(sorted(vars(value).items()))
    if counts := isinstance(attributes.get(_COUNT), (int, torch.SymInt)):
        attributes[_COUNT] = torch.zeros(attributes[_COUNT], dtype=torch.bool)
    holders = (torch.Tensor, torch.SymInt, list, dict)
    parts = {name: opened(x) for name, x in attributes.items() if isinstance(x, holders) or _is_cache(x)}
    return Opened(
        parts.items(), (type(value), tuple(item for item in attributes.items() if item[0] not in parts), counts)
    )


def _close(value: Any) -> Any:
    if not isinstance(value, Opened):
        return value
    kind, constants, counts = value.rest
    cache = object.__new__(kind)
    vars(cache).update(constants, **{name: closed(part) for name, part in value.items()})
    if counts:
        setattr(cache, _COUNT, value[_COUNT].shape[0])
    return cache


def update(cache: Any, new: Any) -> None:
    """Change a caller's cache as the function changed its copy. The caller may also hold those inside it."""
    for name, value in vars(new).items():
        if _is_cache(value) and _is_cache(getattr(cache, name, None)):
            update(getattr(cache, name), value)
        else:
            vars(cache)[name] = value
