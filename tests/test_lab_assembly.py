"""Instruction counts, against what a kernel's own arithmetic says they must be."""

import pytest

import bankml
from bankml import lab
from bankml.matmul.generic import generic_kernel
from support.lab import VECTORS, Notebook, edited

pytestmark = pytest.mark.slow

# The first loop is the longest and the deepest, and never runs.
DECOY = edited(
    VECTORS,
    "        total = np.float32(0)\n",
    """        total = np.float32(0)
        for a in range(len(x.d) // 1000):
            for b in range(a):
                for c in range(b):
                    for i in unrolled(20):
                        total = np.sqrt(total + x.d[c])
""",
)


def per_block(assembly, prefix):
    mix = assembly.mix
    return mix.loc[mix["instruction"].str.startswith(prefix), "per_block"].sum()


def test_the_hot_loop_is_the_one_that_runs_and_counts_are_exact():
    assembly = lab.assembly(Notebook(DECOY)["mine"])
    assert "sqrt" in assembly.text
    assert "sqrt" not in assembly.hot_loop
    assert "prefetch" in assembly.hot_loop
    assert per_block(assembly, "prefetch") == 1
    assert per_block(assembly, "vsqrt") == 0
    assert assembly.mix["share"].sum() == pytest.approx(1)
    assert assembly.mix["per_block"].sum() == pytest.approx(assembly.instructions_per_block)


def test_a_shipped_kernel_has_assembly_though_it_comes_from_the_cache():
    lookup = next(rung for rung in bankml.ladder("Q1_0") if rung.name == "lookup_avx2")
    assembly = lab.assembly(lookup)
    # A block's 32 nibbles take a low and a high lookup each, and one lookup serves 32 rows.
    assert per_block(assembly, "vpshufb") == 2
    assert "vpshufb" in assembly.hot_loop
    assert "vpshufb" in assembly._repr_html_()


def test_the_code_for_prompts_shares_work_between_tokens():
    kernel = next(rung for rung in bankml.ladder("Q4_0") if rung.name == "interleaved_avx2")
    assert (
        lab.assembly(kernel, tokens=32).instructions_per_block < lab.assembly(kernel).instructions_per_block
    )


@pytest.mark.parametrize(
    ("kernel", "tokens", "message"),
    [
        ("fast", 1, "expected a kernel"),
        (bankml.ladder("Q8_0")[0], 0, "tokens"),
        (generic_kernel("IQ2_XS"), 1, "NumPy"),
    ],
)
def test_what_has_no_assembly_is_refused(kernel, tokens, message):
    with pytest.raises(bankml.BankmlError, match=message):
        lab.assembly(kernel, tokens)
