"""Checks every aten call that PyTorch code makes against Fuseline's function for it, on the reference interpreter."""

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims, registry
from fuseline.ir.types import BFLOAT16, INT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.dtypes import SCALAR_TYPES
from fuseline.prims.interpreter import interpret
from fuseline.trace import views

DTYPES = {getattr(torch, dtype.name): code for code, dtype in SCALAR_TYPES.items()}
ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-7, torch.complex128: 1e-7}

# The results that count. The others are scratch for a backward pass, or positions among equal values.
SETTLED_RESULTS = {"embedding_bag": 1, "_embedding_bag": 1, "_embedding_bag_forward_only": 1}
SETTLED_RESULTS |= {"topk": 1, "kthvalue": 1, "median": 1, "nanmedian": 1, "log_sigmoid_forward": 1}


def to_array(x):
    with _resolving(torch._C.DispatchKey.Conjugate), _resolving(torch._C.DispatchKey.Negative):
        x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return np.array(x.float().numpy().astype(BFLOAT16) if x.dtype == torch.bfloat16 else x.numpy())


def assert_matches(actual, expected):
    tolerance, wanted = TOLERANCES.get(expected.dtype, 1e-4), to_array(expected)
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    if expected.is_complex():  # A part that is small beside the other carries the larger one's rounding error.
        size = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max(axis=-1, keepdims=True).clip(min=1)
        np.testing.assert_allclose(actual / size, wanted / size, rtol=0, atol=tolerance)
    elif expected.is_floating_point():
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, wanted)


def call(name, *args, **kwargs):
    return registry.find(name if "::" in name else f"aten::{name}").lower(*args, **kwargs)


def _plain(value):
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        if value not in DTYPES and value not in ENUMS:
            raise UnsupportedError(f"{value} is not supported")
        return DTYPES.get(value, ENUMS.get(value))
    return value.item() if isinstance(value, np.generic) else value


def _as_tensor(result):
    if isinstance(result, views.TorchTensor):
        return result.content
    return t.as_tensor(result, INT64) if isinstance(result, (t.Tensor, dims.Expr)) else t.constant(np.array(result))


def _shares_memory(a, b):
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _resolving(key):
    """A dispatch mode turns off the keys that apply a lazy conjugation or negation, which some kernels rely on."""
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def _states_strides(kind, result):
    is_fixed = all(isinstance(size, int) for size in result.shape)
    return is_fixed and all(layouts.is_certain(overload.layout) for overload in registry.find(kind).lower.overloads)


def check_call(operator, args, kwargs, *, symbolic=False, positional=False, strides=False, run=interpret):
    """Run one call in PyTorch and in Fuseline, compare results, aliasing and writes, and give PyTorch's result."""
    kind, passed = operator._schema.name, (args, kwargs)
    if getattr(registry.find(kind), "lower", None) is None:
        raise UnsupportedError(f"{kind} is not supported")
    if positional:  # As TorchScript's IR has them.
        passed = [*args, *(kwargs.get(p.name, p.default_value) for p in operator._schema.arguments[len(args) :])], {}
    elif operator is torch.ops.aten.prod.dim_int and len(args) == 2:  # As the readers of calls have it.
        passed = args[:1], {"dim": args[1], **kwargs}
    leaves, structure = pytree.tree_flatten(passed)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(x.layout != torch.strided or x.dtype not in DTYPES or x.is_meta for x in tensors):
        raise UnsupportedError("only dense tensors of the common dtypes are supported")
    examples = [
        t.Example(f"x{n}", to_array(x), (*["size" if symbolic else None] * x.dim(), *[None] * x.is_complex()))
        for n, x in enumerate(tensors)
    ]
    wrapped, results = [], []

    def function(inputs):
        for x, tensor in zip(inputs, tensors, strict=True):
            dense = symbolic and tensor.is_contiguous()
            wrapped.append(views.wrap(x, None if dense else tensor.stride(), tensor.is_complex()))
        bases, remaining = [x.base for x in wrapped], iter(wrapped)
        ours = [next(remaining) if isinstance(leaf, torch.Tensor) else _plain(leaf) for leaf in leaves]
        our_args, our_kwargs = pytree.tree_unflatten(ours, structure)
        results.extend(leaf for leaf in pytree.tree_leaves(call(kind, *our_args, **our_kwargs)) if leaf is not None)
        return [*(base.content for base in bases), *map(_as_tensor, results)]

    graph = t.trace_function(function, examples)
    before = [x.detach()[...] if x.dim() else x.detach() for x in tensors]  # These keep their shape through `t_`.
    with _resolving(torch._C.DispatchKey.Conjugate), _resolving(torch._C.DispatchKey.Negative):
        expected = operator(*args, **kwargs)
    arrays = run(graph, [example.array for example in examples])
    wanted = [leaf for leaf in pytree.tree_leaves(expected) if leaf is not None]
    assert len(wanted) == len(results)
    is_drawn = torch.Tag.nondeterministic_seeded in operator.tags and any(
        node.kind == "fsl::entropy" for node in graph.walk()
    )
    settled = SETTLED_RESULTS.get(kind.removeprefix("aten::"))
    for array, result, value in list(zip(arrays[len(tensors) :], results, wanted, strict=True))[:settled]:
        if not isinstance(value, torch.Tensor):
            np.testing.assert_allclose(array, DTYPES.get(value, value), rtol=1e-6)
        elif is_drawn or "empty" in kind:
            assert (array.dtype, array.shape) == (to_array(value).dtype, to_array(value).shape)
        else:
            assert_matches(array, value)
        if isinstance(value, torch.Tensor) and value.numel() and "unsafe" not in kind:
            shared = any(result.base is x.base for x in wrapped)
            assert shared == any(_shares_memory(value, x) for x in tensors), "aliasing differs"
            if strides and _states_strides(kind, result):
                assert views.strides.agree(result.shape, result.strides, value.stride()), "strides differ"
    for n, (array, x) in enumerate(zip(arrays, before, strict=False)):
        if not is_drawn and not any(_shares_memory(x, other) for other in before[:n] + before[n + 1 :]):
            assert_matches(array, x)
    return expected


class CheckedCalls(TorchDispatchMode):
    """Checks each aten call made inside it. Under `inference_mode` those are the calls that TorchScript has.

    A call that Fuseline refuses is decomposed where PyTorch has no kernel for it either.
    """

    def __init__(self, **options):
        super().__init__()
        self.options, self.checked, self.decomposed = options, [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        try:
            with _disable_current_modes():
                result = check_call(operator, args, kwargs or {}, **self.options)
        except UnsupportedError:
            with self:
                result = operator.decompose(*args, **(kwargs or {}))
            if result is NotImplemented:
                raise
            self.decomposed.add(operator._schema.name)
            return result
        except Exception as error:
            error.add_note(f"in {operator}{pytree.tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs))}")
            raise
        self.checked.append(operator._schema.name)
        return result


def check(function, *args, **options):
    """Check the calls of `function` both before and after PyTorch decomposes its composite operators."""
    for mode in (torch.inference_mode, torch.no_grad):
        inputs = pytree.tree_map_only(torch.Tensor, torch.clone, args)
        with mode(), CheckedCalls(**options) as calls:
            function(*inputs)
        assert calls.checked and not calls.decomposed
