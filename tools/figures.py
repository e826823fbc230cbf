"""Measures the headline set into reports/, and writes the manual's and the README's tables from it.

`make figures` runs both commands. Every statistic comes from a `Run`'s tables; this only lays them out.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import bankml
from bankml import GateResult, Run
from bankml.bench.records import END_TO_END_DECODE, END_TO_END_PREFILL, GGML, OURS, PEER, to_json
from bankml.bench.validity import wrong_contenders
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.matmul.catalogue import resolve_kernel
from bankml.report import setting
from bankml.report.frames import figures, share
from bankml.report.wording import Row, ratio_cell, span, unverified

ROOT = Path(__file__).resolve().parents[1]
PAGES = "README.md", "docs/performance.md"
THREADS = 2
DEEP = 4096
RACE_SECONDS = 1.5  # for each of a format's two races


@dataclass(frozen=True)
class Benchmark:
    title: str
    source: str  # with its format
    options: str
    with_peer: bool = True

    @property
    def name(self) -> str:
        """Of its folder in reports/."""
        return self.source.rpartition("/")[2].replace("-Instruct", "").replace(":", "-").lower()


_SMALL_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
# A time limit buys six rounds of a slow race, and many tokens in each round of a fast one.
# With a longer prompt, llama.cpp on AVX2 would get too few rounds for an interval.
_SHORT = f"--prompt 256 --decode 32 --depth 512 {DEEP} --seconds 3"
_MEDIUM = f"--kernels fast --only end-to-end token depth {_SHORT}"
_LARGE = "--kernels fast --only end-to-end token --prompt 64 --decode 8 --rounds 5"
# In the tables' order. A peer adds minutes to a model, so only the trained ones have it.
BENCHMARKS = (
    *(
        Benchmark(f"SmolLM2-1.7B {format}", f"HuggingFaceTB/SmolLM2-1.7B-Instruct:{format}", _MEDIUM)
        for format in ("Q4_0", "Q4_K_M", "Q8_0")
    ),
    Benchmark("SmolLM2-135M Q8_0", _SMALL_SOURCE, f"--kernels fast exact {_SHORT}"),
    Benchmark("Bonsai-1.7B Q1_0", "synthetic:bonsai-1.7b:Q1_0", _MEDIUM, with_peer=False),
    Benchmark("Bonsai-1.7B Q2_0", "synthetic:bonsai-1.7b:Q2_0", _MEDIUM, with_peer=False),
    Benchmark("Bonsai-8B Q1_0", "synthetic:bonsai-8b:Q1_0", _LARGE, with_peer=False),
    Benchmark("Bonsai-8B Q2_0", "synthetic:bonsai-8b:Q2_0", _LARGE, with_peer=False),
)
FORMATS = (
    *("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "F16", "BF16"),
    *("PQ2_0", "PTQ1_0", "NF4", "K2"),
)
ALL_FORMATS, GATE = "formats", "gate"
NAMES = (*(each.name for each in BENCHMARKS), *FORMATS, GATE)


class FiguresError(Exception):
    pass


def record_path(root: Path, name: str) -> Path:
    if name in FORMATS:
        return root / "reports" / ALL_FORMATS / f"{name.lower()}.json"
    return root / "reports" / name / ("gate.json" if name == GATE else "run.json")


def measure(root: Path, asked: Sequence[str], peers: Sequence[str]) -> None:
    """A step that fails leaves its old record alone, and the others still run."""
    names = [name for each in asked for name in (FORMATS if each == ALL_FORMATS else [each])] or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        raise FiguresError(f"there is no record {unknown[0]!r}; choose from {ALL_FORMATS} {' '.join(NAMES)}")
    problems = {}
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", flush=True)
        start = time.perf_counter()
        try:
            _measure_one(root, name, peers)
            _load(root, name)
        except (BankmlError, FiguresError) as error:
            problems[name] = str(error)
        print(f"{name}, {time.perf_counter() - start:.0f} s: {problems.get(name, 'done')}", flush=True)
    _refuse(problems)


def _measure_one(root: Path, name: str, peers: Sequence[str]) -> None:
    path = record_path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if name in FORMATS:
        path.write_bytes(_race(name))
        return
    if name == GATE:
        arguments, page = ["gate", _SMALL_SOURCE], "gate.md"
    else:
        (benchmark,) = (each for each in BENCHMARKS if each.name == name)
        arguments, page = ["bench", benchmark.source, *benchmark.options.split(), "--no-store"], "report.md"
        arguments += [word for peer in peers if benchmark.with_peer for word in ("--peer", peer)]
    # The HTML page and the CSV tables are large, and can be made again from the record.
    whole = root / "build" / "figures" / name
    program = Path(sys.executable).with_name("bankml")
    if status := subprocess.call([str(program), *arguments, "--threads", str(THREADS), "--out", str(whole)]):
        raise FiguresError(f"bankml {arguments[0]} exited with {status}")
    for file in path.name, page:
        shutil.copyfile(whole / file, path.with_name(file))


def _race(format: str) -> bytes:
    # The two examples in docs/formats.md.
    if format == "NF4":
        levels = [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127]
        bankml.define_format(format, block=64, bits=4, levels=levels)
    elif format == "K2":
        bankml.define_format(format, block=256, bits=2, group=32, scale_bits=6, mins=True)
    kernel = resolve_kernel(format_named(format).name, "fast")
    race = bankml.race(kernel, ladder=False, threads=THREADS, seconds=RACE_SECONDS)
    if race.record is None:
        raise FiguresError(race.verdict)
    return to_json(race.record)


def _load(root: Path, name: str) -> Run | GateResult:
    """Refuses a record from which no figure may be quoted."""
    path = record_path(root, name)
    if not path.is_file():
        raise FiguresError(f"{path.relative_to(root)} is missing")
    result: Run | GateResult
    if name == GATE:
        result = GateResult.load(path)
        reasons = [f"its row {row.name!r} failed" for row in result.record.rows if row.status == "FAILED"]
    else:
        result = Run.load(path)
        reasons = [*result.invalid_reasons]
        reasons += [f"{label} is wrong: {why}" for label, why in wrong_contenders(result.record).items()]
        if name not in FORMATS and not any(r.with_role(GGML) for r in result.record.races):
            reasons.append("llama.cpp did not run")
    if reasons:
        raise FiguresError(f"{path.relative_to(root)} is invalid: {'; '.join(reasons)}")
    return result


def _refuse(problems: dict[str, str]) -> None:
    if problems:
        lines = (f"{name}: {problem}" for name, problem in problems.items())
        raise FiguresError("\n".join([*lines, f"Measure again: make figures ONLY='{' '.join(problems)}'"]))


@dataclass(frozen=True)
class Records:
    models: dict[Benchmark, Run]
    formats: dict[str, Run]
    gate: GateResult

    @property
    def runs(self) -> list[Run]:
        return [*self.models.values(), *self.formats.values()]


def read_records(root: Path) -> Records:
    """The whole set, from one CPU and one build of ggml."""
    loaded, problems = {}, {}
    for name in NAMES:
        try:
            loaded[name] = _load(root, name)
        except (BankmlError, FiguresError) as error:
            problems[name] = str(error)
    _refuse(problems)
    places = {name: " and ".join(_machine(result).values()) for name, result in loaded.items()}
    usual = max(places.values(), key=list(places.values()).count)
    _refuse({name: f"it ran on {own}, and most on {usual}" for name, own in places.items() if own != usual})
    runs = {name: result for name, result in loaded.items() if isinstance(result, Run)}
    (gate,) = (result for result in loaded.values() if isinstance(result, GateResult))
    return Records({each: runs[each.name] for each in BENCHMARKS}, {f: runs[f] for f in FORMATS}, gate)


def _machine(result: Run | GateResult) -> dict[str, str]:
    return dict(setting.machine_facts(result.record.machine, result.record.software, [THREADS]))


def _table(rows: Iterable[dict[str, str]], text_columns: int = 1) -> str:
    """A column with no values is left out. Those after `text_columns` are aligned as numbers."""
    frame = pd.DataFrame(list(rows)).fillna("")
    frame = frame.loc[:, (frame != "").any()]
    rule = "".join("---|" if place < text_columns else "--:|" for place in range(frame.shape[1]))
    header, *body = (f"| {' | '.join(cells)} |" for cells in [frame.columns, *frame.to_numpy()])
    return "\n".join([header, f"|{rule}", *body])


def _rows(frame: pd.DataFrame, **wanted: object) -> list[Row]:
    rows = frame.to_dict("records")
    return [row for row in rows if all(row[column] == value for column, value in wanted.items())]


def _ratio(row: Row, column: str = "speedup") -> str:
    return ratio_cell(row, column) or ""


def _limits(run: Run, row: Row) -> dict[str, str]:
    """Memory's floor does not bind weights that fit the cache."""
    in_cache = any(race.in_cache for race in run.record.section(row["section"]))
    floor, roof = None if in_cache else row.get("share_of_floor"), row.get("share_of_roof")
    shares = {"Of floor": floor, "Of int8 roof": roof}
    return {
        header: "" if value is None or pd.isna(value) else share(value) for header, value in shares.items()
    }


def _model(benchmark: Benchmark, run: Run, contender: str = "fast", link: bool = False) -> dict[str, str]:
    title = f"[{benchmark.title}](../reports/{benchmark.name}/report.md)" if link else benchmark.title
    title += "" if contender == "fast" else f", `{contender}`"
    return {"Model": title, "Weights": "synthetic" if run.record.model.synthetic else "trained"}


def _peers(run: Run, ours: Row) -> list[Row]:
    """Those that did the same work. A run pairs its peers with the first contender only."""
    rows = _rows(run.end_to_end, role=PEER, section=ours["section"], depth=ours["depth"], threads=THREADS)
    return rows if ours["contender"] == "fast" else []


def _speeds(run: Run, frame: pd.DataFrame, ours: Row) -> dict[str, str]:
    (theirs,) = _rows(frame, role=GGML, section=ours["section"], depth=ours["depth"], threads=THREADS)
    return {
        "bankml": figures(ours["tokens_per_s"]),
        "llama.cpp": figures(theirs["tokens_per_s"]),
        "Over llama.cpp": _ratio(ours),
        **_limits(run, ours),
    }


def end_to_end(records: Records, section: str) -> str:
    rows = []
    for benchmark, run in records.models.items():
        for ours in _rows(run.end_to_end, role=OURS, section=section, threads=THREADS):
            row = _model(benchmark, run, ours["contender"], link=True)
            row |= {"Depth": f"{ours['depth']:,}"} if section == END_TO_END_DECODE else {}
            row |= {"Tokens": f"{ours['tokens']:,}", **_speeds(run, run.end_to_end, ours)}
            for peer in _peers(run, ours):
                row[peer["contender"]] = figures(peer["tokens_per_s"])
                row[f"Over {peer['contender']}"] = _ratio(peer, "lead")
            rows.append(row)
    notes = [note for benchmark, run in records.models.items() for note in _notes(benchmark, run)]
    return "\n\n".join([_table(rows, 2), *(notes if section == END_TO_END_DECODE else [])])


def _notes(benchmark: Benchmark, run: Run) -> Iterator[str]:
    if sentence := unverified(run.record):
        yield f"{benchmark.title}:{sentence}"
    yield from (f"{benchmark.title} leaves out {s.subject}: {s.reason}." for s in run.record.skipped)


def headline(records: Records) -> str:
    rows = []
    for benchmark, run in records.models.items():
        decode, prefill = (
            _rows(run.end_to_end, contender="fast", section=section, threads=THREADS)[0]
            for section in (END_TO_END_DECODE, END_TO_END_PREFILL)
        )
        row = {"Model": benchmark.title, "Prompt": f"{prefill['tokens']:,}"} | _model(benchmark, run)
        row |= {
            "Decode (95% interval)": _ratio(decode),
            "Of memory floor": _limits(run, decode)["Of floor"],
            "Prefill (95% interval)": _ratio(prefill),
        }
        rows.append(row)
    cpu = _machine(records.gate)["CPU"]
    return f"Tokens/s as a multiple of llama.cpp's, on {cpu}:\n\n{_table(rows, 3)}"


_TOKEN_COLUMNS = {
    "matmuls": "Matmuls",
    "activation preparation": "Matmuls",
    "attention": "Attention",
    "sampler": "Sampler and Python",
    "Python": "Sampler and Python",
    "(remainder)": "Remainder",
}


def token(records: Records) -> str:
    rows = []
    for benchmark, run in records.models.items():
        parts = run.token
        parts = pd.DataFrame(_rows(parts, contender="fast", threads=THREADS, depth=parts["depth"].min()))
        columns = parts["group"].map(_TOKEN_COLUMNS).fillna("Other ops")
        above = (parts["ms"] - parts["floor_ms"].fillna(0)).groupby(columns).sum()
        times = {"Token": parts["ms"].sum(), "Floor": parts["floor_ms"].sum()}
        times |= {
            c: above[c] for c in ("Matmuls", "Attention", "Other ops", "Sampler and Python", "Remainder")
        }
        row = _model(benchmark, run) | {"Depth": f"{parts['depth'].iloc[0]:,}"}
        rows.append(row | {header: f"{ms:z.2f}" for header, ms in times.items()})
    return _table(rows, 2)


def depth(records: Records) -> str:
    rows = []
    for benchmark, run in records.models.items():
        wanted = {"contender": "fast", "threads": THREADS, "depth": DEEP}
        for ours in _rows(run.depth, **wanted):
            row = _model(benchmark, run) | _speeds(run, run.depth, ours)
            for part in _rows(run.token, part="attention", **wanted):
                row["Attention, of token"] = share(part["share_of_token"])
                row["Attention, of its floor"] = share(part["share_of_floor"])
            rows.append(row)
    return _table(rows, 2)


def formats(records: Records) -> str:
    rows = []
    for format, run in records.formats.items():
        decode = _rows(run.ladder, role=OURS)[0]
        row = {"Format": format, "Kernel": f"`{decode['contender']}`", "One token": _ratio(decode)}
        row |= {"GB/s": figures(decode["gb_per_s"]), "Of floor": _limits(run, decode)["Of floor"]}
        for prefill in _rows(run.ab, role=OURS, section="prefill")[:1]:
            row[f"{prefill['tokens']} tokens"] = _ratio(prefill)
            row["Of int8 roof"] = _limits(run, prefill)["Of int8 roof"]
        rows.append(row)
    return _table(rows, 2)


def kernels(records: Records) -> str:
    return _table(
        (
            _model(benchmark, run, row["contender"]) | {"Kernels that ran": row["kernels"]}
            for benchmark, run in records.models.items()
            for row in _rows(run.end_to_end, role=OURS, section=END_TO_END_DECODE, threads=THREADS)
        ),
        3,
    )


def machine(records: Records) -> str:
    software = [result.record.software for result in (*records.runs, records.gate)]
    floors = [run.floor for run in records.models.values()]
    peers = [row for run in records.models.values() for row in _rows(run.end_to_end, role=PEER)]
    facts = _machine(records.gate) | {
        "ggml's build": " ".join(software[0].ggml_flags or ()),
        **{row["contender"]: f"build and arguments: `{row['kernels']}`" for row in peers},
        "Memory in decode": f"{span(r['gb_per_s'] for f in floors for r in _rows(f, threads=THREADS))} GB/s",
        "Kernel source sha256": ", ".join(dict.fromkeys(s.kernel_source_sha256[:8] for s in software)),
        "Measured": ", ".join(sorted({run.record.created[:10] for run in records.runs})),
    }
    return _table(({"Item": item, "Value": value} for item, value in facts.items()), 2)


def gate(records: Records) -> str:
    model = records.gate.record.models[0]
    subject = f"{model.name} at {'+'.join(model.formats)}"
    return f"[The report](../reports/{GATE}/gate.md) is for {subject}. {records.gate.verdict}"


def blocks(records: Records) -> dict[str, str]:
    """By the name in a page's markers."""
    return {
        "headline": headline(records),
        "machine": machine(records),
        "decode": end_to_end(records, END_TO_END_DECODE),
        "prefill": end_to_end(records, END_TO_END_PREFILL),
        "token": token(records),
        "depth": depth(records),
        "kernels": kernels(records),
        "formats": formats(records),
        "gate": gate(records),
    }


_MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages(root: Path) -> dict[Path, str]:
    """Each page's text as the records have it."""
    made = blocks(read_records(root))
    texts = {root / name: (root / name).read_text(encoding="utf-8") for name in PAGES}
    marked = [found[2] for text in texts.values() for found in _MARKED.finditer(text)]
    if sorted(marked) != sorted(made):
        raise FiguresError(f"the pages must mark {', '.join(made)} once each, and mark {', '.join(marked)}")
    return {path: _MARKED.sub(lambda m: f"{m[1]}\n{made[m[2]]}\n\n{m[3]}", t) for path, t in texts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure", help="renew records in reports/")
    measuring.add_argument("names", nargs="*", help=f"default: all of {ALL_FORMATS} {' '.join(NAMES)}")
    measuring.add_argument("--peers", nargs="*", default=[], help="each as for `bankml bench --peer`")
    commands.add_parser("write", help=f"write the tables of {' and '.join(PAGES)}")
    arguments = parser.parse_args()
    try:
        if arguments.command == "measure":
            measure(ROOT, arguments.names, arguments.peers)
        else:
            for path, text in pages(ROOT).items():
                path.write_text(text, encoding="utf-8")
                print(f"Wrote the tables of {path.relative_to(ROOT)}.")
    except FiguresError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
