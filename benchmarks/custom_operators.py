"""What a custom operator adds to a call, apart from its own work: a chain of them, against the chain without.

python benchmarks/custom_operators.py
"""

from __future__ import annotations

import ctypes
from functools import partial

import llvmlite.binding as llvm
import numpy as np
from engines import median_seconds
from turns import time_ratios

import fuseline

COUNT = 8
# It copies 64 floats. A descriptor starts with the address of its data.
COPY = """
define i32 @copy(ptr %inputs, ptr %outputs) {
  %from = load ptr, ptr %inputs
  %to = load ptr, ptr %outputs
  %x = load <64 x float>, ptr %from, align 4
  store <64 x float> %x, ptr %to, align 4
  ret i32 0
}
"""


def chain(count: int, type: str) -> bytes:
    """So many operators, with one of Fuseline's own before each and after the last."""
    lines = ["graph(%x0 : Float(1, 64)):"]
    for n in range(count):
        lines += [f"  %h{n} : Tensor = aten::neg(%x{n})", f"  %x{n + 1} : {type} = my::copy(%h{n})"]
    return "\n".join([*lines, f"  %y : Tensor = aten::neg(%x{count})", "  return (%y)"]).encode()


def main() -> None:
    x = np.ones((1, 64), np.float32)
    plain = partial(fuseline.load(chain(0, "")), x)
    plain()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(COPY), machine)
    engine.finalize_object()
    in_c = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address("copy"))
    cases = [
        ("C", in_c, "Float(1, 64)"),
        ("Python", lambda x: x, "Float(1, 64)"),
        ("Python, untyped", lambda x: x, "Tensor"),
        ("Python, any size", lambda x: x, "Float(*, 64)"),
    ]
    for name, function, type in cases:
        for count in 1, COUNT:
            model = fuseline.load(chain(count, type), operators={"my::copy": function})
            assert np.array_equal(model(x), x * (-1) ** (count + 1))
            [ratio], base = time_ratios(plain, partial(model, x)), median_seconds(plain, 0.2)
            print(f"{name:16} x {count}: each adds {(ratio - 1) * base / count * 1e6:6.2f} us to {base * 1e6:.2f} us")


if __name__ == "__main__":
    main()
