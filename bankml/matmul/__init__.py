"""Matmul kernels bound to weights: choosing one, checking its inputs, and running it."""
