"""Replace a hand-written pattern with one operator, where a condition allows it, and run the result."""

import numpy as np

import fuseline
from fuseline import ir
from fuseline.ir import op

TEXT = """
graph(%x : Float(4, 8), %w : Float(8, 8)):
  %h : Float(4, 8) = aten::mm(%x, %w)
  %gate : Float(4, 8) = aten::sigmoid(%h)
  %y : Float(4, 8) = aten::mul(%h, %gate)
  %other : Float(4, 8) = aten::sigmoid(%x)
  %z : Float(4, 8) = aten::mul(%y, %other)
  return (%z)
"""

# Both `x` must be the same value, so this matches %y and not %z.
SILU = ir.Rule(
    lambda x: op.aten.mul(x, op.aten.sigmoid(x)),
    lambda x: op.aten.silu(x),
    condition=lambda x: x.type.dtype == "float32",
    name="silu",
)


def main() -> None:
    graph = ir.parse(TEXT)
    count = ir.rewrite(graph, [SILU])
    print(graph)

    random = np.random.default_rng(0)
    x, w = random.standard_normal((4, 8), np.float32), random.standard_normal((8, 8), np.float32)
    before, after = fuseline.load(TEXT.encode()), fuseline.load(str(graph).encode())
    np.testing.assert_allclose(after(x, w), before(x, w), atol=1e-6)
    print(f"Rewrites: {count}. The result is the same.")


if __name__ == "__main__":
    main()
