"""Benchmarks of whole models. They assert structure, work done and logits, never a speed."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml import BankmlError, reference
from bankml.bench import machine, measure, whole, whole_contenders, whole_run
from bankml.bench.options import lengths_of, options_of
from bankml.bench.validity import wrong_contenders
from bankml.engine import Session
from bankml.matmul.threads import Threads
from bankml.reference.llama import LlamaCpp
from bankml_kernels.runtime import program
from support.bench import write_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]
TINY = "synthetic:tiny-qwen3:Q8_0"
KV_BYTES = 2 * 2 * 2 * 128 * 2  # layers, keys and values, KV heads, head size, f16


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=1)


def bench(source, only, **options):
    return bankml.benchmark(source, only=only, **{"quick": True, "rounds": 2, "progress": False} | options)


@pytest.fixture(scope="module")
def run():
    only = ["end-to-end", "token", "depth"]
    return bench(TINY, only, threads=[2, 1], prompt=20, decode=3, depth=[0, 70], rounds=5)


def test_each_contender_meets_llama_cpp_at_each_thread_count(run):
    rows = run.end_to_end
    assert list(rows[["threads", "section", "depth", "tokens", "contender"]].itertuples(index=False)) == [
        (threads, *work, contender)
        for threads in (1, 2)
        for work in (("end-to-end prefill", 0, 20), ("end-to-end decode", 20, 3))
        for contender in ("fast", "exact", "llama.cpp")
    ]
    assert list(rows["tokens_per_s"]) == pytest.approx(list(1e3 * rows["tokens"] / rows["ms"]))
    assert list(rows["speedup_low"].notna()) == list(rows["role"] == "ours")
    assert list(rows["share_of_floor"].notna()) == list(rows["section"] == "end-to-end decode")
    assert not rows["synthetic_cache"].any()
    assert "Decode at depth 20  Tokens/s" in run.verdict


def test_the_prompts_logits_are_compared_with_llama_cpps(run):
    prefill = run.end_to_end.query("section == 'end-to-end prefill' and role == 'ours'")
    assert set(prefill["compared_rows"]) == {1003}
    assert (prefill["worst_difference"] < 0.2).all()


@pytest.mark.parametrize("prompt", [64, 513])
def test_nothing_is_compiled_while_a_prompt_is_timed(monkeypatch, prompt):
    """`exact` has another attention kernel from 64 tokens on, and a last batch may be a lone token."""
    race, address, first_uses, during = whole.run_refereed, program._address, [], []

    def watched(*arguments, **options):
        before = len(first_uses)
        result = race(*arguments, **options)
        during.append(first_uses[before:])
        return result

    monkeypatch.setattr(program, "_addresses", weakref.WeakKeyDictionary())
    monkeypatch.setattr(program, "_address", lambda f, kinds: first_uses.append(f) or address(f, kinds))
    monkeypatch.setattr(whole, "run_refereed", watched)
    options = {"only": "end-to-end", "prompt": prompt, "decode": 1, "rounds": 1}
    bankml.benchmark("synthetic:tiny-qwen3:Q8_0", threads=1, kernels="exact", **options)
    assert first_uses
    assert during == [[], []]


def test_a_wrong_op_gets_no_speed(engine):
    def silence(x, weight, epsilon, out):
        out[:] = 0

    run = bench(engine.with_kernels(norm=silence), "end-to-end", kernels=[engine], prompt=4, decode=1)
    assert set(run.end_to_end["contender"]) == {"fast", "llama.cpp"}
    assert "silence for norm failed its check" in wrong_contenders(run.record)["custom"]


def test_the_remainder_hides_no_part_of_a_token(run):
    rows = run.token[run.token["part"] != "(remainder)"]
    totals = rows.groupby(["threads", "depth", "contender"])[["ms", "bytes"]].sum()
    weights = sum(matmul.nbytes for matmul in run.record.model.matmuls)
    assert len(totals) == 8
    for race in run.record.section("token"):
        for entry in race.with_role("ours"):
            each = np.sum([part.ns for part in entry.parts], axis=0)
            assert each == pytest.approx(entry.pass_ns, abs=len(entry.parts))
            assert min(min(part.ns) for part in entry.parts) > 0
            ms, nbytes = totals.loc[race.threads, race.depth, entry.label]
            assert ms == pytest.approx(sum(np.median(part.ns) for part in entry.parts) / 1e6)
            assert nbytes == weights + KV_BYTES * (race.depth + 1)


def test_the_ops_account_for_a_token_that_another_clock_timed():
    """Python's part is whatever they leave. Slow kernels make it small, in an uninterrupted round."""
    run = bench(TINY, "token", threads=1, kernels="reference", depth=2000, rounds=9)
    (entry,) = run.record.section("token")[0].with_role("ours")
    (python,) = (np.array(part.ns) for part in entry.parts if part.group == "Python")
    assert 0 < min(python / entry.pass_ns) < 0.2


def test_every_part_names_its_kernel_and_those_that_read_memory_have_a_floor(run):
    rows = run.token.query("threads == 1 and depth == 70 and contender == 'exact'").set_index("part")
    ran = bankml.load(TINY, "exact", threads=1).kernels.set_index("site")["kernel"]
    assert list(rows["group"].unique()) == [
        "matmuls", "activation preparation", "attention", "other ops", "sampler", "Python", "(remainder)",
    ]  # fmt: skip
    assert rows.loc["ffn_down", "kernel"] == f"Q8_0 {ran['blk.0.ffn_down.weight']}"
    assert rows.loc["attention", "kernel"] == ran["blk.0.attention"]
    assert list(rows["share_of_floor"].notna()) == list(rows["group"].isin(["matmuls", "attention"]))


def test_every_sample_is_in_one_table(run):
    samples = run.table("samples").query("role != 'floor'")
    counts = samples.groupby(["section", "contender", "threads", "depth", "tokens"]).size()
    assert set(counts) == {5}
    assert list(counts["depth"].index) == [
        (contender, 2, depth, 4) for contender in ("exact", "fast", "llama.cpp") for depth in (0, 70)
    ]
    assert list(run.depth.groupby("depth")["synthetic_cache"].all()) == [False, True]


def test_both_sides_are_fed_the_same_tokens_at_the_same_positions(engine, monkeypatch):
    fed = {Session: [], LlamaCpp: []}

    def spy(kind, method, position):
        feed = getattr(kind, method)

        def noted(session, ids, *rest):
            fed[kind].append((position(session), ids))
            return feed(session, ids, *rest)

        monkeypatch.setattr(kind, method, noted)

    for method in "feed", "feed_in_blocks":
        spy(Session, method, lambda session: len(session.tokens))
    spy(LlamaCpp, "feed", lambda llama: llama.position)  # which its feed_in_blocks calls
    monkeypatch.setattr(whole, "_CACHE_MATTERS", 0)  # as for a large model, whose warm-up feeds nothing
    bench(engine, "end-to-end", prompt=20, decode=3)
    assert fed[Session] == fed[LlamaCpp]
    work = [(position, len(ids)) for position, ids in fed[Session]]
    assert work == [(0, 16), *[(0, 20)] * 3, (20, 1), *[(20, 1), (21, 1), (22, 1)] * 3]


def test_both_sides_attend_to_all_of_a_synthetic_cache(engine, monkeypatch):
    """With one value everywhere, the layouts do not matter, and so the logits must agree."""
    monkeypatch.setattr(whole_contenders, "_noise", lambda: np.float16([0.25]).view(np.uint16))
    ours, logits = whole_contenders.our_model("ours", engine.model, 301, Threads(1, 1), []), {}
    with LlamaCpp(engine.file.path, context=301) as llama:
        for side in ours, whole_contenders.llama_model(llama, Threads(1, 1)):
            for depth in 300, 2:
                side.fill(depth)
                logits[side.label, depth] = side.session.feed([7])
    errors = [np.std(logits["ours", 300] - logits["llama.cpp", depth]) for depth in (300, 2)]
    assert errors[0] < 0.1 * np.std(logits["ours", 300]) < errors[1]


def test_an_engine_is_measured_with_its_own_kernels_and_threads(engine):
    swapped = bankml.load(TINY, {"blk.0.ffn_down": "reference"}, threads=1, prefill_threads=2)
    run = bench(swapped, ["end-to-end", "token", "matmuls"], kernels=[engine], prompt=4, decode=1)
    fast = engine.kernels.set_index("site")["kernel"]["blk.0.ffn_down.weight"]
    assert list(run.end_to_end["threads"]) == [2, 2, 2, 1, 1, 1]
    assert list(run.token.query("part == 'ffn_down'")[["contender", "kernel"]].itertuples(index=False)) == [
        ("custom", f"Q8_0 reference and Q8_0 {fast}"),
        ("fast", f"Q8_0 {fast}"),
    ]
    assert run.ab["kernels"].iloc[0] == f"Q8_0 {fast} and reference"
    assert {check.kernel for check in run.record.checks} == {fast, "reference"}


def test_the_token_alone_needs_no_llama_cpp_and_leaves_the_engine_as_it_was(engine, monkeypatch, tmp_path):
    before = engine.complete([1, 2, 3], max_tokens=4, temperature=0).tokens
    monkeypatch.setattr(whole_run, "LlamaCpp", None)
    run = bench(engine, "Token", depth=100)
    assert [(race.section, race.depth) for race in run.record.races] == [("token", 100)]
    assert "Where a token goes" in run.plot().texts[0].get_text()
    assert "That is a whole token" in run._repr_html_()
    assert bankml.Run.load(run.export(tmp_path).parent) == run
    assert engine.complete([1, 2, 3], max_tokens=4, temperature=0).tokens == before


@pytest.mark.parametrize("only", ["end-to-end", "depth", "ladder"])
def test_a_section_alone_and_without_llama_cpp_makes_a_report(engine, monkeypatch, tmp_path, only):
    monkeypatch.setattr(reference, "available", lambda: False)
    run = bench(engine, only, prompt=4, decode=2, depth=8, rounds=1)
    assert all(race.section.startswith(only) for race in run.record.races)
    assert "nan" not in run.verdict.lower().split()
    assert "pip install" in run.export(tmp_path).read_text(encoding="utf-8")


def test_a_listener_follows_progress_and_cancels_by_raising(engine, monkeypatch):
    heard, opened = [], []
    bench(engine, ["token", "depth"], depth=8, progress=lambda stage, share: heard.append((stage, share)))
    shares = [share for _, share in heard]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert len(set(shares)) > 10

    def cancel(stage, share):
        if stage.startswith("Timing"):
            raise InterruptedError

    def remembered(*arguments, **options):
        opened.append(weakref.ref(llama := LlamaCpp(*arguments, **options)))
        return llama

    monkeypatch.setattr(whole_run, "LlamaCpp", remembered)
    with pytest.raises(InterruptedError):
        bench(engine, "depth", depth=8, progress=cancel)
    gc.collect()
    assert [llama() for llama in opened] == [None]


def test_whole_models_are_freed_before_the_matmuls_are_copied(monkeypatch):
    models, bound_models, alive = [], whole_run.bound_models, []

    def remembered(*arguments):
        bound = bound_models(*arguments)
        models.extend(weakref.ref(layer.weights) for model in bound for layer in model.layers.values())
        return bound

    def listen(stage, share):
        if stage == "Preparing decode matmuls":
            alive.extend(model() is not None for model in models)
            raise InterruptedError

    monkeypatch.setattr(whole_run, "bound_models", remembered)
    with pytest.raises(InterruptedError):
        bench(TINY, None, threads=1, prompt=4, decode=1, depth=2, rounds=1, progress=listen)
    assert set(alive) == {False}


def test_the_default_exact_gives_way_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(measure, "_OVERHEAD", 10_000)  # a copy of this model's 1.7 MB now counts as 17 GB
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 45 * 10**9)
    run = bench(TINY, "matmuls", threads=1)
    assert set(run.ab["contender"]) == {"fast", "ggml"}
    assert "exact: its copy of the weights does not fit" in run.verdict
    with pytest.raises(BankmlError, match="GB of memory"):
        bench(TINY, "matmuls", threads=1, kernels=["fast", "exact"])


def test_an_architecture_that_the_engine_refuses_keeps_its_matmuls(tmp_path):
    path = write_model(tmp_path / "novel.gguf", {"blk.0.attn_q.weight": ((64, 64), "Q8_0")})
    run = bench(path, ["token", "matmuls"], threads=1, kernels="fast")
    assert run.token.empty
    assert not run.budget.empty
    assert "token: cannot run the architecture 'novel'" in run.verdict
    assert "can still measure" not in run.verdict
    with pytest.raises(BankmlError, match="nothing was measured: cannot run the architecture 'novel'"):
        bench(path, "token", kernels="fast")


def test_an_engine_on_another_file_cannot_join(engine):
    with pytest.raises(BankmlError, match="another file"):
        bench("synthetic:tiny-llama:Q8_0", "token", kernels=engine)


def test_default_lengths_follow_the_models_size_and_context():
    options = options_of(None, False, None, None, None, None)
    small, large = (lengths_of(options, weights, 32768) for weights in (1.7e9, 7.6e9))
    assert (small.prompt, small.decode, small.token_depths) == (512, 128, (512,))
    assert small.sweep_depths == (0, 512, 1024, 2048, 4096)
    assert (large.prompt, large.decode) == (512, 16)
    assert lengths_of(replace(options, decode=200), 7.6e9, 32768).decode == 200
    for context in range(2, 700, 7):
        assert lengths_of(options, 1e6, context).context <= context


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "everything"}, "no section 'everything'.*end-to-end"),
        ({"only": []}, "only is empty"),
        ({"prompt": 0}, "prompt"),
        ({"decode": 1.5}, "decode"),
        ({"depth": [4, -1]}, "depth"),
        ({"depth": range(100)}, "most is 64"),
        ({"depth": 8192}, "context is 8,192"),
        ({"rounds": True}, "rounds"),
        ({"source": 7}, "source or an Engine"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(BankmlError, match=message):
        bankml.benchmark(**{"source": TINY} | options)
