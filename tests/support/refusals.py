"""Holds a conformance suite to a list of what is refused, so that neither a loss nor a gain goes unnoticed."""

import os


def assert_refusals(refused, path):
    """`UPDATE_REFUSALS=1` writes the list instead."""
    if os.environ.get("UPDATE_REFUSALS"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{name}\n" for name in sorted(refused)))
    listed = set(path.read_text().split())
    assert not set(refused) - listed, f"newly refused: {sorted(set(refused) - listed)}"
    assert not listed - set(refused), f"no longer refused, so remove from {path.name}: {sorted(listed - set(refused))}"
