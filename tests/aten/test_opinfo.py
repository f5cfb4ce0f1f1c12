"""PyTorch's own database of operators and sample inputs. Run with `-s` to see the counts."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support.aten import CheckedCalls
from support.refusals import assert_refusals
from torch.utils import _pytree as pytree

import fuseline
from fuseline.errors import InputError, RunError, UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Random, uninitialised, resizing, as_strided, sparse and attention entries, and those that need a GPU.
NOT_COUNTED = re.compile(
    "rand|bernoulli|multinomial|^normal|uniform|^exponential|cauchy|geometric|log_normal|dropout|rrelu|lowrank"
    "|fractional|empty|resize|as_strided|sparse|attention|jiterator"
)


def entries(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if dtype in op.supported_dtypes("cpu") and not NOT_COUNTED.search(op.full_name)]


def samples(op, dtype, count):
    """Spread over what the entry offers, whose first samples are mostly scalars."""
    torch.manual_seed(0)
    offered = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
    return offered[:: max(len(offered) // count, 1)][:count] if len(offered) > count else offered


def tally(name, check, dtype, count, refusal):
    verdicts = defaultdict(list)
    for op in entries(dtype):
        try:
            for sample in samples(op, dtype, count):
                check(op, sample)
        except refusal:
            verdicts["refused"].append(op.full_name)
        except Exception as error:
            verdicts["wrong"].append(f"{op.full_name}: {error!r:.300} {getattr(error, '__notes__', '')}")
        else:
            verdicts["right"].append(op.full_name)
    print({verdict: len(names) for verdict, names in verdicts.items()})
    assert not verdicts["wrong"], "\n".join(verdicts["wrong"])
    assert_refusals(verdicts["refused"], Path(__file__).with_name("refused") / f"{name}.txt")


def check_compiled(op, sample):
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*inputs):
        pending = iter(inputs)
        args, kwargs = structure.unflatten([next(pending) if isinstance(x, torch.Tensor) else x for x in leaves])
        return op(*args, **kwargs)

    expected = function(*map(torch.clone, tensors))
    try:
        actual = fuseline.compile(function, tensors, strict=True)(*tensors)
    except RunError as error:
        # Where the mask broadcasts, torch.export asserts too small a bound, and its own program fails as well.
        if op.name == "masked_select" and "_assert_scalar" in str(error):
            raise UnsupportedError(str(error)) from error
        raise
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_compiled_entries_are_right_or_refused():
    tally("compiled", check_compiled, torch.float32, 3, (UnsupportedError, InputError))


@pytest.mark.parametrize(
    ("dtype", "mode", "options"),
    [
        (torch.float32, torch.inference_mode, {"positional": True, "strides": True}),
        (torch.float32, torch.no_grad, {"symbolic": True}),
        (torch.int64, torch.inference_mode, {}),
        (torch.complex64, torch.inference_mode, {}),
    ],
    ids=["torchscript", "fx-symbolic", "int64", "complex64"],
)
def test_each_aten_call_is_right_or_refused(dtype, mode, options, request):
    def check(op, sample):
        with mode(), CheckedCalls(**options):
            op(sample.input, *sample.args, **sample.kwargs)

    tally(request.node.callspec.id, check, dtype, 6, UnsupportedError)
