"""Fast Fourier transforms."""

KINDS = ("fsl::fft",)
