"""Random data that is the same in every run, whichever tests ran before it on the same worker."""

import contextlib

import numpy as np

SEED = 0
RNG = np.random.default_rng(SEED)


def reseed():
    RNG.bit_generator.state = np.random.default_rng(SEED).bit_generator.state
    # The emulated AArch64 has no PyTorch, and there a plain `import torch` finds the folder tests/torch.
    with contextlib.suppress(ImportError):
        from torch import default_generator

        default_generator.manual_seed(SEED)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)
