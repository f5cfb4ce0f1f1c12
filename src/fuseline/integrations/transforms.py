"""Capturing a function that uses `torch.func`, such as `grad` and `vmap`.

torch.export records such a transform as calls of Python. Traced below the dispatcher, it has already become operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.frontend_utils import _detect_attribute_assignment
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from fuseline.integrations.torch_backend import decompositions

_LAZY_ZEROS = torch.ops.aten._efficientzerotensor.default  # Forward mode makes these, and they cannot be traced.


class _FakeWeights(TorchFunctionMode):  # type: ignore[misc]
    """Swaps each real tensor that the function holds for a fake one, before a transform can wrap it."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._mode, self.has_seen_a_transform = mode, False
        self._fakes: dict[int, torch.Tensor] = {}
        self.real: dict[int, torch.Tensor] = {}  # By the identity of its fake.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_a_transform |= function is torch.autograd.grad or torch._C._are_functorch_transforms_active()
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._fake, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _fake(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(x):
            return x
        if id(x) not in self._fakes:
            with temporarily_clear_interpreter_stack(), _disable_current_modes(), torch._C.DisableTorchFunction():
                self._fakes[id(x)] = fake = self._mode.from_tensor(x.detach(), static_shapes=True)
            self.real[id(fake)] = x
        return self._fakes[id(x)]


def trace_transformed(module: Any, examples: Sequence[torch.Tensor], dynamic: Sequence[Any]) -> Any:
    """A graph module that holds its weights, or None if the module turns out to use no transform and take no gradient.

    `dynamic` has each example's axes that are to be symbols, or None.
    """
    mode, stand_ins = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), []
    for x, axes in zip(examples, dynamic, strict=True):
        sizes = [DimDynamic.DYNAMIC if axis in (axes or ()) else DimDynamic.STATIC for axis in range(x.dim())]
        stand_ins.append(mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(sizes)))
    weights = _FakeWeights(mode)

    def function(*tensors: torch.Tensor) -> Any:
        with weights, sdpa_kernel(SDPBackend.MATH):  # The fused attention's gradient has no decomposition.
            return module(tensors)

    try:
        with mode, _detect_attribute_assignment(module):
            traced = make_fx(function, {**decompositions(), _LAZY_ZEROS: torch.zeros})(*stand_ins)
    except Exception:
        if weights.has_seen_a_transform:
            raise
    if not weights.has_seen_a_transform:
        return None
    for node in traced.graph.find_nodes(op="get_attr"):
        held = getattr(traced, node.target)
        setattr(traced, node.target, weights.real.get(id(held), held))
    traced.graph.eliminate_dead_code()
    return traced
