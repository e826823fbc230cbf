"""What the int8 instructions compute, in NumPy."""

import numpy as np

from bankml_kernels.runtime.peak import PRODUCTS_PER_SUM


def expected_totals(product, totals, operands, turns):
    """The totals after a pass, which wrap around, and how many products that takes."""
    a, b = operands.astype(np.int64)
    if product.instruction == "smmla":
        terms, kind = (a.reshape(2, 1, 8) * b.reshape(1, 2, 8)).reshape(4, 8), np.int32
    elif product.instruction == "vpmaddubsw":
        terms, kind = (a * b).reshape(-1, 2), np.int16
    else:
        terms, kind = (a * b).reshape(-1, 4), np.int32
    times = turns * PRODUCTS_PER_SUM
    after = (totals.view(kind) + times * terms.sum(axis=1)).astype(kind).view(np.int32)
    return after, terms.size * times * totals.shape[0] * totals.shape[1]
