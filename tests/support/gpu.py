"""The software renderers, which stand in for GPUs."""

import os
from contextlib import contextmanager

import pytest

from bankml import gpu


def renderer(fused=True):
    """conda-forge's lavapipe fuses fma, and Debian 12's does not."""
    found = [device for device in gpu.devices() if device.software and device.fused_fma == fused]
    if not found:
        missing = f"needs a software renderer whose fma is {'fused' if fused else 'not fused'}"
        assert not os.environ.get("BANKML_BOTH_RENDERERS"), missing
        pytest.skip(missing)
    return found[0]


@contextmanager
def restarted(device):
    """What is done to its shaders or its process inside the block is gone afterwards."""
    device._connection().link.give_up("the test restarts it")
    try:
        yield device
    finally:
        device._connection().link.give_up("the test restarts it")
