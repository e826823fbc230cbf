"""A pass that is cut into slices does the same work as a whole one."""

from contextlib import ExitStack

import numpy as np
import pytest

import bankml
from bankml.bench import calibration, machine, whole, workload
from bankml.bench.options import options_of
from bankml.bench.records import DECODE
from bankml.bench.whole_contenders import llama_model, our_model
from bankml.bench.whole_slices import decoding_in_slices, prompt_in_slices
from bankml.bench.workload import token_workload, total_bytes
from bankml.cli import main
from bankml.matmul.threads import Threads
from bankml.reference.llama import LlamaCpp

TINY = "synthetic:tiny-qwen3:Q4_0"
IDS = np.random.default_rng(0).integers(1000, size=600).tolist()


@pytest.fixture(params=["tiny-qwen3", "tiny-lfm2"])
def sides(request):
    engine, threads = bankml.load(f"synthetic:{request.param}:Q4_0"), Threads(1, 1)
    with LlamaCpp(engine.file.path, 1, 1024, pausable=True) as llama:
        ours = our_model("fast", engine.model, 1024, threads, token_workload(engine.file)[1])
        yield engine, [ours, llama_model(llama, threads)]


def turn(contender):
    contender.warm_up(1)
    return contender.run(1)


@pytest.mark.parametrize("tokens", [3, 40, 600])
def test_a_prompt_that_pauses_after_each_block_gives_the_same_logits(sides, tokens):
    engine, sides = sides
    ids, blocks = IDS[:tokens], engine.model.decoder.config.layers
    with LlamaCpp(engine.file.path, 1, 1024) as plain:
        expected = [sides[0].session.feed(ids), plain.feed(ids)]
    with ExitStack() as stack:
        both = [stack.enter_context(prompt_in_slices(side, ids, blocks, blocks)) for side in sides]
        for _ in range(2):
            for _ in range(blocks - 1):
                assert [turn(each) for each in both] == [None, None]
                assert tokens < 5 or (sides[0].session.tokens, sides[1].session.position) == ((), 0)
            np.testing.assert_array_equal([turn(each) for each in both], expected)


def test_a_prompt_that_is_abandoned_between_blocks_leaves_each_side_usable(sides):
    for side in sides[1]:
        expected = side.session.feed(IDS[:40])
        with pytest.raises(KeyboardInterrupt), prompt_in_slices(side, IDS[:40], 2, 2) as paused:  # noqa: PT012
            turn(paused)
            raise KeyboardInterrupt
        side.session.rewind(0)
        np.testing.assert_array_equal(side.session.feed(IDS[:40]), expected)


def test_decoding_in_slices_gives_the_same_logits(sides):
    engine, sides = sides
    for side in sides:
        side.session.feed(IDS[:20])
        side.session.rewind(20)
        *_, expected = (side.session.feed([token]) for token in IDS[20:27])
        rehearse = engine.model.decoder.config.rewinds_freely
        sliced = decoding_in_slices(
            side, 20, IDS[20:27], 3, rehearse, lambda id_, s=side: s.session.feed([id_])
        )
        for _ in range(2):
            np.testing.assert_array_equal([turn(sliced) for _ in range(3)][-1], expected)


@pytest.fixture
def small_slices(monkeypatch):
    """As if the tiny model were far larger than the cache."""
    monkeypatch.setattr(workload, "_SLICE_BYTES", 100_000)
    monkeypatch.setattr(whole, "_SLICE_BYTES", 100_000)
    monkeypatch.setattr(whole, "_SLICE_PRODUCTS", 1)
    monkeypatch.setattr(machine, "last_level_bytes", lambda host: 100_000)


@pytest.mark.usefixtures("small_slices")
def test_a_run_in_slices_is_checked_and_has_a_time_for_every_matmul():
    only = "end-to-end", "matmuls"
    run = bankml.benchmark(TINY, 2, kernels="fast", only=only, prompt=16, decode=4, rounds=2, progress=False)
    (race,) = run.record.section(DECODE)
    assert len(workload.sliced(token_workload(bankml.load(TINY).file)[1], 1, 2)) > 2
    for entry in race.with_role("ours", "ggml"):
        assert np.shape(entry.matmul_ns) == (2, len(run.record.model.matmuls))
        assert (np.sum(entry.matmul_ns, axis=1) <= entry.pass_ns).all()
    agreements = [each for race in run.record.races for entry in race.entries for each in entry.agreement]
    assert len(agreements) > len(race.matmuls)
    assert all(each.worst_difference < 0.01 for each in agreements)
    assert [race.section for race in run.record.races if race.peak] == ["end-to-end prefill", "prefill"]


@pytest.mark.parametrize(("given", "share"), [(0.02, 0.02), ("0.02", 0.02), ("2%", 0.02), (" 0.5 % ", 0.005)])
def test_a_precision_is_a_share_or_a_percentage_and_buys_a_minute(given, share):
    pace = options_of(precision=given).pace(DECODE)
    assert (pace.precision, pace.seconds) == (pytest.approx(share), 60)
    assert options_of(precision=given, seconds=5).pace(DECODE).seconds == 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"precision": bad}, "precision is a share") for bad in (0, 1, "3", "fine", True, float("nan"))),
        *(({"seconds": bad}, "seconds must be") for bad in (0, -1, "5", float("inf"))),
        ({"rounds": 6, "precision": 0.01}, "rounds fixes"),
    ],
)
def test_a_length_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.benchmark(TINY, **options)


def test_a_planted_slowdown_is_that_much_more_of_the_same_weights():
    jobs = token_workload(bankml.load(TINY).file)[1]
    longer = calibration.lengthened(jobs, 0.1)
    assert 1.09 < total_bytes(longer) / total_bytes(jobs) <= 1.1
    for job, grown in zip(jobs, longer, strict=True):
        assert grown.blocks.nbytes == grown.matmul.nbytes
        np.testing.assert_array_equal(grown.blocks[: len(job.blocks)], job.blocks)


@pytest.mark.slow
@pytest.mark.usefixtures("small_slices")
def test_calibrate_races_and_starts_fresh_processes(capsys):
    code = main(["calibrate", TINY, "--races", "2", "--processes", "2", "--seconds", "0.1", "--threads", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines[1:5]] == ["Race 1", "Race 2", "Process 1", "Process 2"]
    assert len(findings := lines[6:]) == 4
    assert code == any(line.startswith("MISSED") for line in findings)


@pytest.mark.parametrize(
    ("caught", "alarms", "apart", "met"),
    [(18, 3, 1.049, [True] * 4), (17, 4, 1.051, [False, False, False, True])],
)
def test_calibrate_holds_a_machine_to_its_three_figures(monkeypatch, capsys, caught, alarms, apart, met):
    def ratio(median):
        return calibration.Ratio(median, median - 0.01, median + 0.01)

    trials = [
        calibration.Trial(ratio(1 + 0.02 * (n < alarms)), ratio(1 - 0.03 * (n < caught)), 0.03, {}, 1, ())
        for n in range(20)
    ]
    monkeypatch.setattr(calibration, "trials", lambda *_: trials)
    monkeypatch.setattr(
        calibration,
        "headlines",
        lambda *_: [calibration.Headline(ratio(r), ratio(2), 30 * r, ()) for r in (1, apart)],
    )
    assert main(["calibrate", TINY]) == (not all(met))
    findings = capsys.readouterr().out.splitlines()[-4:]
    assert [line.startswith("Met") for line in findings] == met
    assert ("30.0 GB/s for the lowest and 31.5 GB/s for the highest" in findings[2]) == (not met[2])


def test_calibrate_refuses_a_model_that_fits_the_cache(capsys):
    assert main(["calibrate", TINY]) == 1
    assert "too small to stream" in capsys.readouterr().err
