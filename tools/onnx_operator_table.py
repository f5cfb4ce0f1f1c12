"""Print docs/operators.md from the registry: `python tools/onnx_operator_table.py > docs/operators.md`."""

import textwrap

from onnx import defs

from fuseline.formats.onnx.functions import define_from_body
from fuseline.ir import registry

HEADER = """\
# ONNX operators

Generated from the operator registry by `python tools/onnx_operator_table.py > docs/operators.md`.
[ONNX](onnx.md) gives the limits on types and attributes. All of `ai.onnx.ml` [runs too](tabular.md).
"""


def group_of(name: str) -> str:
    define_from_body(f"onnx::{name}")
    operator = registry.find(f"onnx::{name}")
    if operator is None:
        return "Not supported"
    if getattr(operator.lower, "__module__", "").startswith("fuseline.ops.strings"):
        return "Run on the host"
    expanded = getattr(operator.lower, "func", operator.lower).__module__ == define_from_body.__module__
    return "Expanded from ONNX's function body" if expanded else "Defined over primitives"


def render() -> str:
    names = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain})
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(group_of(name), []).append(name)
    sections = (
        f"\n## {title} ({len(members)} of {len(names)})\n\n{textwrap.fill(', '.join(members), 120)}\n"
        for title, members in sorted(groups.items())
    )
    return HEADER + "".join(sections)


if __name__ == "__main__":
    print(render(), end="")
