"""The generators of kernels."""
