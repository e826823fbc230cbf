"""A format that no record describes."""

import numpy as np

from bankml import define_format


def define_bytes(sign=1):
    """By its functions: an f16, and a signed byte for each of 32 weights."""

    def encode(x):
        d = (np.abs(x).max(axis=1, keepdims=True) / 127).astype("<f2")
        codes = np.nan_to_num(sign * x / d).round().clip(-127, 127).astype(np.int8)
        return np.hstack([d.view(np.uint8), codes.view(np.uint8)])

    def decode(blocks):
        return sign * blocks[:, :2].copy().view("<f2").astype(np.float32) * blocks[:, 2:].view(np.int8)

    return define_format("VQ", block=32, block_bytes=34, quantise=encode, dequantise=decode)
