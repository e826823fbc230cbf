"""The arithmetic of the tables and the verdict, on samples whose answers are known."""

from dataclasses import replace

import pytest
from pytest import approx  # noqa: PT013

from bankml import BankmlError, Run
from bankml.bench.records import KernelCheck
from support.bench import MS, made_up_record, made_up_whole_record


def fast(table):
    return table[table["contender"] == "fast"]


def with_fast(record, **changes):
    decode, *others = record.races
    entries = (replace(decode.entries[0], **changes), *decode.entries[1:])
    return replace(record, races=(replace(decode, entries=entries), *others))


def test_the_floor_is_the_best_pattern_scaled_to_a_token():
    (floor,) = Run(made_up_record()).floor.to_dict("records")
    assert floor["pattern"] == "good read"
    assert [floor["gb_per_s"], floor["token_ms"], floor["tokens_per_s"]] == approx([20, 20, 50])


def test_the_ab_row():
    row = fast(Run(made_up_record()).ab).iloc[0]
    expected = {"ms": 40, "p95_ms": 60, "gb_per_s": 10, "ns_per_block": 2.5, "share_of_floor": 0.5}
    expected |= {"speedup": 2, "speedup_low": 2, "speedup_high": 2, "exact_rows": 21, "compared_rows": 30}
    assert row[list(expected)].to_dict() == approx(expected)
    assert (row["verdict"], row["beats_floor"]) == ("faster", False)


def test_the_budget_charges_preparation_and_shows_the_remainder():
    run = Run(made_up_record())
    kinds = fast(run.budget).set_index("kind")
    assert kinds["ms"].to_dict() == approx({"ffn_up": 20, "output": 19, "(remainder)": 1})
    assert kinds["ggml_ms"].to_dict() == approx({"ffn_up": 40, "output": 39, "(remainder)": 1})
    columns = ["bytes", "preparation_ms", "gb_per_s", "share_of_floor", "share_of_token", "speedup"]
    assert list(kinds.loc["ffn_up", columns]) == approx([2e8, 2, 10, 0.5, 0.5, 2])
    assert list(fast(run.table("layers"))["ms"]) == approx([10, 10, 19, 1])


def test_an_interruption_of_the_median_token_lands_in_the_remainder():
    record = made_up_record()
    entry = record.races[0].entries[0]
    steps = ((9 * MS, 9 * MS, 18 * MS),) * 4
    hit = with_fast(
        record,
        matmul_ns=((9 * MS, 9 * MS, 21 * MS), *steps),
        pass_ns=(43 * MS, *entry.pass_ns[1:]),
    )
    assert list(fast(Run(hit).budget)["ms"]) == approx([20, 19, 4])


@pytest.mark.parametrize(
    ("changes", "bound"),
    [
        ({"in_cache_gb_per_s": 15}, "compute-bound"),
        ({"in_cache_gb_per_s": 60}, "memory-bound"),
        ({"in_cache_gb_per_s": 11, "floor_ms": 18}, "memory-bound"),
    ],
)
def test_the_bound_follows_the_in_cache_rate(changes, bound):
    run = Run(made_up_record(**changes))
    assert set(fast(run.budget)["bound"].dropna()) == set(fast(run.ab)["bound"]) == {bound}
    assert bound in run.verdict


@pytest.mark.parametrize(
    ("fast_ms", "words"),
    [
        ((9, 9, 18), "2.00x (2.00 to 2.00)"),
        ((19, 19, 38), "no difference"),
        ((39, 39, 78), "0.50x (0.50 to 0.50)"),
    ],
)
def test_the_verdict_says_who_won(fast_ms, words):
    assert words in Run(made_up_record(fast_ms=fast_ms)).verdict


def test_beating_the_floor_shows_that_the_floor_is_wrong():
    assert "floor is wrong" not in Run(made_up_record()).verdict
    assert "floor is wrong" in Run(made_up_record(floor_ms=35)).verdict
    disturbed = replace(made_up_record(floor_ms=35), invalid_reasons=("other processes ran",))
    assert "floor is wrong" not in Run(disturbed).verdict


def test_a_partly_timed_matrix_is_scaled_up_and_called_an_estimate():
    record = with_fast(made_up_record(), timed_rows=(10, 10, 5), kernels={"Q8_0": "generic"})
    run = Run(replace(record, checks=(KernelCheck("Q8_0", "generic", True, (), 1),)))
    assert [fast(run.ab)["ms"].item(), fast(run.budget)["ms"].sum()] == approx([58, 58])
    assert "about 58.0" in run.verdict
    assert "slow generic kernel" in run.verdict


def test_end_to_end_rows_pair_each_contender_with_the_rounds_that_it_ran():
    rows = Run(made_up_whole_record()).end_to_end.set_index(["section", "contender"])
    decode, prefill = rows.loc["end-to-end decode"], rows.loc["end-to-end prefill"]
    assert list(decode["tokens_per_s"]) == approx([20, 10, 16 / 1.25])
    assert list(decode.loc["fast", ["speedup_low", "speedup_high", "share_of_floor"]]) == approx([2, 2, 0.4])
    assert list(decode.loc["fork", ["speedup", "lead", "rounds"]]) == approx([1.6, 1.25, 2])
    assert list(prefill.loc["fast", ["tokens_per_s", "speedup"]]) == approx([100, 5])
    assert decode.loc["fork"].filter(regex="_low|_high").isna().all()
    assert prefill.filter(regex="_low|_high").isna().all(axis=None)


def test_the_tokens_budget_sets_the_kv_cache_against_the_floor_too():
    run = Run(made_up_whole_record())
    parts = run.token.set_index("part")
    assert parts["ms"].to_dict() == approx({"ffn_up": 30, "attention": 10, "sampler": 8, "(remainder)": 2})
    assert parts["share_of_floor"].dropna().to_dict() == approx({"ffn_up": 0.5, "attention": 0.5})
    assert list(parts["above_floor_ms"]) == approx([15, 5, 8, 2])


def test_unknown_names_list_the_known_ones():
    run = Run(made_up_record())
    with pytest.raises(BankmlError, match="budget"):
        run.table("budge")
    with pytest.raises(BankmlError, match="speedup"):
        run.plot("speed")
    with pytest.raises(BankmlError, match="nothing for the ladder"):
        run.plot("ladder")
