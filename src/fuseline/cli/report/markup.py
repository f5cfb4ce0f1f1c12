"""HTML as a tree. Text is escaped when the tree is written, so nothing from a model can become markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """An attribute's underscores are hyphens, and a last one is dropped: `class_`, `text_anchor`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): _text(value) for key, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def _text(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)
