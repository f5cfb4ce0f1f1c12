"""Which operators PyTorch's CPU autocast casts the operands of, and to what.

There are two sets of rules. The dispatcher's are for eager code and exported programs, and TorchScript has its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.objects import Item
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from fuseline.ops.aten.dtypes import promote_types
from fuseline.ops.composites.einsum import parse
from fuseline.trace import Tensor
from fuseline.trace.views import tensors_in

Policy = TypeVar("Policy", bound=Callable[..., DType | None])

HALVES = (FLOAT16, BFLOAT16)
ELIGIBLE = (FLOAT32, *HALVES)


def _kinds(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


SCRIPT_LOWER = _kinds(
    "_convolution _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm conv1d conv2d "
    "conv3d conv_tbc conv_transpose1d convolution cudnn_convolution cudnn_convolution_transpose gru_cell linear "
    "lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell"
)
SCRIPT_FLOAT32 = _kinds(
    "acos add addcdiv addcmul asin atan2 bilinear binary_cross_entropy_with_logits cdist cosh "
    "cosine_embedding_loss cosine_similarity cross cumprod cumsum dist div dot equal erfinv exp expm1 frobenius_norm "
    "gelu group_norm hinge_embedding_loss index_put kl_div l1_loss layer_norm log log10 log1p log2 log_softmax "
    "logsumexp margin_ranking_loss mse_loss mul multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss "
    "nll_loss2d nuclear_norm pdist pow prod reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus sub "
    "sum tan tensordot triplet_margin_loss"
)

# For each kind, the dtype that the dispatcher casts its operands to, from the autocast's dtype and the arguments.
DISPATCHER_RULES: dict[str, Callable[..., DType | None]] = {}


def _rule(names: str) -> Callable[[Policy], Policy]:
    def declare(rule: Policy) -> Policy:
        DISPATCHER_RULES.update(dict.fromkeys(_kinds(names), rule))
        return rule

    return declare


@_rule(
    "_addmm_activation _native_multi_head_attention addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc "
    "conv_transpose1d conv_transpose2d conv_transpose3d linalg_vecdot linear matmul mkldnn_rnn_layer mm prelu "
    "scaled_dot_product_attention"
)
def lower_precision(low: DType, /, *args: Item, **kwargs: Item) -> DType:
    return low


@_rule(
    "_grid_sampler_2d_cpu_fallback _lu_with_info adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d "
    "binary_cross_entropy binary_cross_entropy_with_logits cdist cholesky cholesky_inverse cholesky_solve "
    "cosine_embedding_loss cross_entropy_loss ctc_loss fake_quantize_per_tensor_affine fft_fft fft_fft2 fft_fftn "
    "fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn "
    "fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler grid_sampler_2d grid_sampler_3d "
    "hinge_embedding_loss huber_loss inverse kl_div l1_loss linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig "
    "linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq "
    "linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve "
    "margin_ranking_loss max_pool3d max_unpool2d max_unpool3d mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_margin_loss_forward nanquantile nll_loss nll_loss2d orgqr ormqr pinverse poisson_nll_loss polar prod "
    "qr quantile reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d "
    "smooth_l1_loss soft_margin_loss stft svd trace triangular_solve triplet_margin_loss view_as_complex"
)
def full_precision(low: DType, /, *args: Item, **kwargs: Item) -> DType:
    return FLOAT32


@_rule("index_copy")  # `cat` and `stack` have this rule too, but promote their operands anyway.
def widest(low: DType, /, *args: Item, **kwargs: Item) -> DType:
    given = tensors_in([args, list(kwargs.values())])
    return functools.reduce(promote_types, (x.dtype for x in given if x.dtype in ELIGIBLE), low)


# The rest have no rule in PyTorch, which builds them from operators that have. Each runs here in its result's dtype.
_rule("_transformer_encoder_layer_fwd linalg_matmul rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell")(lower_precision)
_rule("chain_matmul linalg_multi_dot")(lower_precision)
_rule("nll_loss_nd")(full_precision)


@_rule("pad")
def pad(low: DType, x: Tensor, pad: Sequence[Item], mode: str = "constant", value: Item = None) -> DType | None:
    return FLOAT32 if mode == "replicate" or (mode == "reflect" and len(pad) < 6) else None


@_rule("tensordot")
def tensordot(low: DType, x: Tensor, other: Tensor, dims_self: Sequence[int], dims_other: Item) -> DType | None:
    return low if x.rank + other.rank > 2 * len(dims_self) else None  # A scalar comes from `dot`, which has no rule.


@_rule("inner")
def inner(low: DType, x: Tensor, other: Tensor) -> DType | None:
    return tensordot(low, x, other, [-1], [-1]) if x.rank and other.rank else None


@_rule("linalg_matrix_power matrix_power")
def matrix_power(low: DType, x: Tensor, n: Item) -> DType | None:
    n = t.specialize(n)
    if n < -1:
        raise OperandError("under autocast, take the inverse first and then a positive power of it")
    return FLOAT32 if n == -1 else low if n > 1 else None


@_rule("einsum")
def einsum(low: DType, equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None = None) -> DType | None:
    """Operands are joined in pairs, and only a pair that sums over an axis of both is a matrix product."""
    given, kept = parse(equation, tensors)
    factors = [(_long_axes(labels, x), x.dtype) for labels, x in zip(given, tensors, strict=True)]
    for step in range(len(factors) - 1):
        first, second = sorted(path[2 * step : 2 * step + 2]) if path else (0, 1)
        (b, b_dtype), (a, a_dtype) = factors.pop(second), factors.pop(first)
        needed = set(kept).union(*(labels for labels, _ in factors))
        dtype = promote_types(a_dtype, b_dtype)
        dtype = low if (a & b) - needed and dtype in ELIGIBLE else dtype
        factors.insert(len(factors) if path else 0, ((a | b) & needed, dtype))
    return factors[0][1] if factors[0][1] in ELIGIBLE else None


def _long_axes(labels: Sequence[str], x: Tensor) -> set[str]:
    return {label for label, size in zip(labels, x.shape, strict=True) if not t.holds(dims.equal(size, 1))}


@_rule("gru gru_cell lstm_cell")
def recurrent(low: DType, x: Tensor, *args: Item, **kwargs: Item) -> DType:
    """The gates have the low precision, and are mixed with a state that keeps its own."""
    state = args[1] if isinstance(args[0], Tensor) and args[0].dtype.kind == "i" else args[0]  # After the batch sizes.
    return widest(low, tensors_in(state)[-1])


@_rule("lstm")
def lstm(low: DType, x: Tensor, *args: Item) -> DType:
    is_packed = not isinstance(args[0], list)
    (hidden, memory), dtype = args[is_packed], recurrent(low, x, *args)
    if hidden.shape[-1] != memory.shape[-1] and dtype != low:
        raise OperandError(f"under autocast, an LSTM with projections needs its input and state in {low}")
    return dtype if is_packed else low  # oneDNN takes the whole layer.
