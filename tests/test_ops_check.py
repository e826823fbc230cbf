"""The ops' conformance check passes right kernels, and catches each small fault that is planted in one."""

import numba
import pytest

import bankml
from bankml.conformance.op_check import check_op
from bankml.conformance.ops import SPECS, op_cases
from bankml_kernels.ops import LADDERS
from support import inexact_op_cells, op_cells
from support.lab import Notebook, edited
from support.ops import every_rung

CELLS = op_cells.CELLS | inexact_op_cells.CELLS
HALF = "np.float32(np.int32({} * 2048)) / 2048"  # about as coarse as f16
FAULTS = {
    "norm": {
        "the sum misses the last value": ("for i in range(width)", "for i in range(width - 1)"),
        "the sum misses a ragged end": ("for i in range(width)", "for i in range(max(1, width // 8 * 8))"),
        "the sum stops at 16,384": ("for i in range(width)", "for i in range(min(width, 16384))"),
        "the mean is unbiased": ("np.float32(width) +", "np.float32(max(1, width - 1)) +"),
        "epsilon is a constant": ("+ epsilon)", "+ np.float32(1e-5))"),
        "epsilon is outside the root": ("width) + epsilon)", "width)) / (1 + epsilon * 10)"),
        "the last of a long batch is lost": ("range(rows)", "range(min(rows, 512))"),
        "it normalises its input too": ("* weight[j]", "* weight[j]; x[row, j] *= scale"),
        "rows share a sum": ("total = np.float32(0)", "total = x[0, 0] ** 2 * np.float32(row > 0)"),
    },
    "swiglu": {
        "it writes zeros": ("* up[token, i]", "* 0"),
        "gate and up are exchanged": ("mine(gate, up,", "mine(up, gate,"),
        "a ragged end is lost": ("range(gate.shape[1])", "range(gate.shape[1] // 8 * 8)"),
        "exp overflows": ("g / (np.float32(1) + np.exp(-g))", "g * np.exp(g) / (np.float32(1) + np.exp(g))"),
        "the gate is clamped": ("g = gate[token, i]", "g = min(gate[token, i], np.float32(88))"),
        "exp is coarse": ("np.exp(-g)", f"np.exp(-{HALF.format('g')})"),
        "every token has the first's up": ("up[token, i]", "up[0, i]"),
        "its column wraps at 16,384": ("up[token, i]", "up[token, i % 16384]"),
    },
    "rope": {
        "it knows only neighbours": ("    for token", "    apart = 1\n    for token"),
        "it knows only halves": ("    for token", "    apart = table.shape[2] // 2\n    for token"),
        "the slowest pair is left alone": ("table.shape[2] // 2", "table.shape[2] // 2 - 1"),
        "a ragged end is lost": ("table.shape[2] // 2", "table.shape[2] // 16 * 8"),
        "it reads what it has just turned": (
            "= a * table[token, 0, j]",
            "= x[token, head, i] * table[token, 0, j]",
        ),
        "every token has the first's angles": ("table[token,", "table[0,"),
        "an odd head is lost": ("range(x.shape[1])", "range(x.shape[1] // 2 * 2)"),
        "it clears what does not turn": (
            "            for pair",
            "            x[token, head, table.shape[2]:] = 0\n            for pair",
        ),
    },
    "convolution": {
        "the taps are reversed": ("    for token", "    taps = taps[::-1]\n    for token"),
        "the history is left in the wrong order": (
            "= old, new\n",
            "= (old, new) if token + 1 < len(out) else (new, old)\n",
        ),
        "a lone token leaves no history": (
            "= old, new\n",
            "= (old, new) if len(out) > 1 else (older, old)\n",
        ),
        "the gates are exchanged": ("mine(b, c,", "mine(c, b,"),
        "a ragged end is lost": ("range(out.shape[1])", "range(out.shape[1] // 16 * 16)"),
        "it forgets every 64 tokens": ("older * taps[0, i]", "older * taps[0, i] * (token % 64 != 63)"),
    },
    "attention": {
        "it writes zeros": ("out[row, dim] /= total", "out[row, dim] = 0"),
        "it reads the first 128 cells": ("in range(cells)", "in range(min(cells, 128))"),
        "it reads the last 4,096 cells": ("in range(cells)", "in range(max(0, cells - 4096), cells)"),
        "it counts cells in 16 bits": ("in range(cells)", "in range(np.uint16(cells))"),
        "it misses its own cell when deep": ("in range(cells)", "in range(cells - (cells > 20_000))"),
        "a prompt sees 4,096 cells": (
            "in range(cells)",
            "in range(min(cells, 4096) if len(q) > 32 else cells)",
        ),
        "a deep cell has the first head's key": (
            "key_at(cache, cell, head,",
            "key_at(cache, cell, head * (cell < 8000),",
        ),
        "it sees the next cell": ("places[row, 0] + 1", "places[row, 0] + 2"),
        "a batch is not causal": ("places[row, 0] + 1", "places[-1, 0] + 1"),
        "a long batch's tokens wrap": ("places[row, 0] + 1", "np.uint8(places[row, 0]) + 1"),
        "every head has the first's values": ("value_at(cache, cell, head,", "value_at(cache, cell, 0,"),
        "exp overflows": ("higher = max(top, score)", "higher = np.float32(0)"),
        "the top starts at zero": ("np.float32(-np.inf), np", "np.float32(0), np"),
        "the scale is that of 64": ("np.sqrt(np.float32(size))", "np.float32(8)"),
        "a ragged head is cut": ("for i in range(size)", "for i in range(size // 16 * 16)"),
        "queries are coarse": ("q[row, i] *", HALF.format("q[row, i]") + " *"),
    },
    "sliding_attention": {
        "the window is one short": ("end - window)", "end - window + (window > 64))"),
        "positions have 16 bits": ("position[0] +", "np.uint16(position[0]) +"),
        "no sink is a sink of zero": (
            "= sinks[row],",
            "= sinks[row] if sinks[row] > -np.inf else np.float32(0),",
        ),
    },
    "geglu": {
        "its cubic is rounded": ("0.044715", "0.0447"),
    },
    "swiglu_oai": {
        "up is not clamped below": ("max(u, -7 * one)", "u"),
    },
    "sigmoid_gate": {"exp overflows": ("u / (one + np.exp(-g))", "u * np.exp(g) / (one + np.exp(g))")},
    "softcap": {
        "its column wraps at 65,536": ("x[token, i]", "x[token, i % 65536]"),
    },
    "ssm_conv": {
        "a ragged end is lost": ("range(x.shape[1])", "range(x.shape[1] // 16 * 16)"),
    },
    "gated_delta": {
        "neighbours share a key head": ("head % key_heads", "head // (out.shape[1] // key_heads)"),
        "a slice starts at head 0": ("heads[place]", "place"),
        "a strong decay is limited": (
            "= decay[token, head],",
            "= max(decay[token, head], np.float32(1e-3)),",
        ),
        "the state is coarse": ("column] = new", "column] = " + HALF.format("new")),
    },
    "routing": {
        "keys start at zero": ("best = -np.inf", "best = 0.0"),
        "near ties go to the last": ("key >= best", "key >= best - 1e-4 * score"),
        "exp overflows": ("max(top, logits[token, i])", "np.float32(0)"),
    },
    "hadamard": {
        "every block has the first's signs": ("signs[i]", "signs[i % block]"),
        "it stops at blocks of 512": ("block // 2", "min(block, 512) // 2"),
    },
}


def unguarded(op, cell):
    """The guards would only compile it a second time."""
    function = numba.njit(error_model="numpy")(Notebook(cell)["mine"].function)
    return bankml.OpKernel("mine", op, function)


def test_every_op_that_computes_has_its_faults():
    assert set(FAULTS) == set(SPECS) == set(LADDERS) - {"parallel_linear"}


@pytest.mark.slow
@pytest.mark.parametrize("op", FAULTS)
def test_a_plain_float32_kernel_passes_with_room_to_spare(op):
    result = check_op(unguarded(op, CELLS[op]), op_cases(op, SPECS[op].usual_shapes))
    assert result.passed, result
    assert result.worst_error_share < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("op", "fault"), [(op, fault) for op in FAULTS for fault in FAULTS[op]])
def test_a_planted_fault_is_caught(op, fault):
    kernel = unguarded(op, edited(CELLS[op], *FAULTS[op][fault]))
    assert any(not check_op(kernel, [case]).passed for case in op_cases(op, SPECS[op].usual_shapes))


@pytest.mark.slow
@pytest.mark.parametrize("rung", [rung for op in LADDERS for rung in bankml.ladder(op)], ids=repr)
def test_every_rung_passes(rung):
    result = bankml.check(rung)
    assert result.passed, result
    assert result.cases >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "shape"), [("gated_delta", (2, 4, 48)), ("sliding_attention", (9, 3, 64, 48))]
)
def test_the_rungs_for_other_cpus_pass_here(op, shape):
    for rung in every_rung(op):
        result = check_op(rung, op_cases(op, [shape]))
        assert result.passed, result
