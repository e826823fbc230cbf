"""One decoder for every supported architecture, bound to kernels."""
