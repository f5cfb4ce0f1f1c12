"""PyTorch's operators as functions over primitives, a file per family. Importing the package registers them.

Calling an operator, under a `Trace`: `registry.find("aten::add").lower(*args, **kwargs)`.

- The kind names no overload: the arguments choose it. They may be all positional in schema order, as in TorchScript's
  IR, or use the schema's names as keywords and leave defaults out, as in its source and in fx. An `out` tensor goes by
  keyword or last. `UnsupportedError` means that no overload is written for them, and `OperandError` that PyTorch
  would refuse them too.
- A tensor is a `trace.views.TorchTensor`. `views.wrap(tensor, strides)` makes one of an input or a weight, and takes a
  complex one as real pairs in a last axis. `x.content` is its present value as a plain `Tensor`. `x.base.written` says
  whether its memory was written, and `x.base.content` what that now holds. `trace.mutation` has a `cond` and a `loop`
  that carry written bases, and `undoing_writes` to build others with.
- An int is an `int` or a `dims.Expr`. A float, bool or int that is known only at run time is a `views.Number`.
- A dtype is a ScalarType integer (`dtypes.SCALAR_TYPES`) or a NumPy dtype. Memory formats and layouts are PyTorch's
  integers, and a device is a string. Lists and None are Python's.
- Several results come as a tuple, and a `Tensor[]` as a list. An in-place operator returns the tensor that it wrote.

`Operator.infer` traces the same function on a node's input types; `inference.element_types` does so for the members of
a `Tensor[]`. `Operator.refine` adds to the declared effects those of an `out` argument.

Writing an operator: see `define.aten`, and `arguments` for what each annotation accepts.
"""

import importlib
import pkgutil

from fuseline.ops.aten import inference

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
inference.register_all()
