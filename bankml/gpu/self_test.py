"""The check that a shader passes on a device before it is given any of a model's rows."""

import numpy as np

from bankml.gpu.connection import Connection, Matrix
from bankml.gpu.layout import ACTIVATIONS, EXACT_ACTIVATIONS, TILE_ROWS
from bankml.matmul.conformance_cases import cases
from bankml.matmul.conformance_oracle import error_shares
from bankml.matmul.linear import Linear, compile_steps
from bankml_kernels.formats.record import Coded


def first_failure(connection: Connection, format: Coded, exact: bool) -> str | None:
    """On the conformance cases. An exact shader must also give the bits of the CPU's exact kernel."""
    activations = EXACT_ACTIVATIONS if exact else ACTIVATIONS
    for case in cases(format.name, TILE_ROWS):
        x = activations.allocate(*case.x.shape)
        compile_steps([activations.step(case.x, x)]).run(1)
        out = Matrix(connection, case.blocks, format, exact).multiply(x).result()[:, : len(case.blocks)]
        if wrong := int((error_shares(out, case.blocks, format.name, case.x, activations) > 1).sum()):
            return f"{case.name}: {wrong} of {out.size} outputs are wrong"
        if exact:
            ours = Linear(case.blocks, format.name, "exact", 1)(case.x)
            if differing := int((out.view(np.uint32) != ours.view(np.uint32)).sum()):
                return f"{case.name}: {differing} of {out.size} outputs differ from the CPU's bits"
    return None
