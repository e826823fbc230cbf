"""The rows of one matrix that live on a device."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from bankml.gpu.connection import Matrix
from bankml.gpu.device import Device
from bankml.gpu.layout import ACTIVATIONS, EXACT_ACTIVATIONS
from bankml_kernels.activations import Biased
from bankml_kernels.formats.record import Coded


class ResidentRows:
    """An `Offload`. It remembers its blocks, to upload them again if the device has to be restarted."""

    def __init__(
        self,
        device: Device,
        format: Coded,
        exact: bool,
        blocks: np.ndarray,
        first_row: int,
        takes_prompts: bool,
    ) -> None:
        self.first_row, self.takes_prompts = first_row, takes_prompts
        self.activations = EXACT_ACTIVATIONS if exact else ACTIVATIONS
        self._device, self._format, self._exact = device, format, exact
        # A mapped file costs nothing to keep, but the caller may write to an array of its own.
        self._blocks = blocks[first_row:].copy() if blocks.flags.writeable else blocks[first_row:]
        self._matrix = self._upload()
        self.nbytes = self._matrix.nbytes

    @property
    def matrix(self) -> Matrix:
        if not self._matrix.connection.link.usable:
            self._matrix = self._upload()
        return self._matrix

    def calls(self, x: Biased, out: np.ndarray) -> tuple[Callable[[], None], Callable[[], None]]:
        pending: list[Future[Any]] = []

        def launch() -> None:
            pending[:] = [self.matrix.multiply(x)]  # in the place of one that an interrupt left behind

        def collect() -> None:
            out[:] = pending.pop().result()[:, : out.shape[1]]

        return launch, collect

    def _upload(self) -> Matrix:
        connection = self._device._self_tested(self._format, self._exact)
        return Matrix(connection, self._blocks, self._format, self._exact)
