"""Products of bytes, and with weights of a few bits."""

KINDS = ("fsl::byte_matmul", "fsl::byte_conv", "fsl::block_matmul")
