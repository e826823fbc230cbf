"""Numba kernels for low-bit inference. This package never imports bankml."""

from bankml_kernels.runtime import sources  # noqa: F401  (it notes the files' state before any other is imported)
