"""The passes that take a primitive graph to kernels for a CPU, in order."""

from __future__ import annotations

from fuseline.cpu.passes.chain import chain_convolutions
from fuseline.cpu.passes.group_norm import split_group_norms
from fuseline.cpu.passes.layout import choose_layouts
from fuseline.cpu.passes.legalize import legalize
from fuseline.cpu.passes.separate_pools import separate_pools
from fuseline.cpu.passes.side_by_side import pair_loops
from fuseline.cpu.passes.split_reductions import split_reductions
from fuseline.cpu.passes.winograd import use_winograd
from fuseline.passes.backend import Pass
from fuseline.passes.cse import merge_duplicates
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.expand import expand_composites
from fuseline.passes.fuse import fuse
from fuseline.passes.hoist import hoist_products
from fuseline.passes.int8 import quantize_products
from fuseline.passes.packed import keep_packed
from fuseline.passes.quantized import keep_bytes
from fuseline.passes.recognize import recognize_composites
from fuseline.passes.scales import pass_scales_as_arguments
from fuseline.passes.simplify import simplify
from fuseline.passes.unify import unify_sizes

_TO_PRIMITIVES = (
    Pass.portable("dead-code", remove_dead_code),  # Lowering leaves much behind, and a dead user blocks a rewrite.
    Pass.portable("unify", unify_sizes),
    Pass.portable("cse", merge_duplicates),
    Pass.portable("simplify", simplify),
    Pass.portable("bytes", keep_bytes),  # Before expansion, which would fold each quantised weight to float32.
    Pass.portable("packed", keep_packed),  # Likewise.
    Pass.portable("recognize", recognize_composites),  # After simplify, which leaves fewer spellings to know.
    Pass.portable("group-norm", split_group_norms),
    Pass("expand", expand_composites),
    Pass.portable("unify", unify_sizes),  # Expansion restates the sizes that its guards equate.
    Pass.portable("layout", choose_layouts),
    Pass.portable("dead-code", remove_dead_code),
    Pass.portable("cse", merge_duplicates),
    Pass.portable("simplify", simplify),  # Cancels the transposes that layout brought together, then folds batch norm.
    Pass.portable("hoist", hoist_products),
)
_TO_INT8 = (
    Pass.portable("int8", quantize_products),  # After batch norm is in the weights, and products have left their loops.
    Pass.portable("cse", merge_duplicates),  # Products that share an input quantise it once.
    Pass.portable("bytes", keep_bytes),
    Pass("expand", expand_composites),
    Pass.portable("simplify", simplify),
)
_TO_KERNELS = (
    Pass("winograd", use_winograd),  # After simplify, which folds scales into the weights as they were.
    Pass("legalize", legalize),  # After simplify, which would put padding back into convolutions.
    Pass("separate-pools", separate_pools),
    Pass.portable("split-reductions", split_reductions),
    Pass.portable("cse", merge_duplicates),  # Products that share an operand have each converted it.
    Pass.portable("dead-code", remove_dead_code),  # Before fusion: a dead user would keep a value in memory.
    Pass("fuse", fuse),
    Pass.portable("dead-code", remove_dead_code),
    Pass("chain", chain_convolutions),  # After fusion, since a stage is a convolution with its epilogue.
    Pass.portable("scales", pass_scales_as_arguments),  # After fusion, which copies single numbers into groups.
    Pass("side-by-side", pair_loops),  # Last, since its loops must stay neighbours.
)

PIPELINES = {None: (*_TO_PRIMITIVES, *_TO_KERNELS), "int8": (*_TO_PRIMITIVES, *_TO_INT8, *_TO_KERNELS)}  # By precision.
