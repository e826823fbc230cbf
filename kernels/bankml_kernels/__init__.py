"""Numba kernels for low-bit inference. This package needs NumPy and Numba, and never imports bankml."""
