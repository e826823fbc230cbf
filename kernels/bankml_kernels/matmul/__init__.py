"""Matmul kernels: repacking, the int8 dot product, GEMV and GEMM loops, lookup tables and ggml's orders."""
