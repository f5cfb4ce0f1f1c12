"""How many threads a kernel gets."""

from __future__ import annotations

from fuseline.cpu.launch.pool_layout import MOST_THREADS
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Symbol

# The model's threads as it runs. Stored code may have been compiled for another number.
THREADS = Symbol("launch.threads", low=1, high=MOST_THREADS)

PARALLEL_FROM_CYCLES = 8_000  # Less work than this is done before a second core has fetched the data.
CYCLES_PER_THREAD = 4_096


def threads_paid_for(work: Dim) -> Dim:
    """For `work` cycles that are worth sharing at all. Each further thread costs the caller an offer and a wait."""
    return dims.minimum(THREADS, dims.maximum(work // CYCLES_PER_THREAD, 2))
