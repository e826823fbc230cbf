"""Asks llama.cpp what it would make of a model, by having it quantise a copy with two rows in each matrix.

Its rules read names, widths and the header, but never the rows or the weights.
"""

import ctypes
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import ModelFile, open_model
from bankml.gguf.header import ValueType
from bankml.gguf.mixtures import MIXTURES
from bankml.gguf.writer import pending_values, write_gguf
from bankml.reference import library
from bankml.reference.llama import failure, llama_api, recent_errors
from bankml.reference.loading import INSTALL_COMMAND

_ROWS = 2  # with one, it would be no matrix


def _needs_an_imatrix(mixture: str) -> bool:
    return mixture.startswith(("IQ1_", "IQ2_", "IQ3_X", "Q2_K_S"))


def miniature(
    mixture: str,
    metadata: Mapping[str, Any],
    value_types: Mapping[str, ValueType],
    shapes: Mapping[str, tuple[int, ...]],
    has_imatrix: bool,
) -> ModelFile:
    """Its header and order of tensors are llama-quantize's. A tensor that it would copy is F32."""
    if not library.available():
        raise BankmlError(f"{mixture} is llama.cpp's mixture, and needs it; add it with: {INSTALL_COMMAND}")
    api, rng = llama_api(), np.random.default_rng(0)
    cut = {name: (*(min(n, _ROWS) for n in shape[:-1]), shape[-1]) for name, shape in shapes.items()}
    tensors = [pending_values(name, rng.standard_normal(shape, np.float32)) for name, shape in cut.items()]
    parameters = api.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = MIXTURES[mixture], 1
    sizes = {name: int(np.prod(shape[:-2])) * shape[-1] for name, shape in cut.items()}
    ones = np.ones(max(sizes.values()), np.float32)
    if has_imatrix:
        values, entry = ones.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), api.llama_model_imatrix_data
        entries = [entry(name.encode(), values, size) for name, size in sizes.items()]
        parameters.imatrix = (entry * (len(entries) + 1))(*entries)
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "source.gguf"), Path(folder, "out.gguf")
        write_gguf(source, metadata, tensors, value_types, mark=False)
        recent_errors.clear()
        if api.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(parameters)):
            if not has_imatrix and _needs_an_imatrix(mixture):
                raise BankmlError(
                    f"llama.cpp makes {mixture} only with an importance matrix; collect one with "
                    "bankml.imatrix or llama-imatrix"
                )
            raise failure(f"make {mixture} of this model")
        return open_model(out)
