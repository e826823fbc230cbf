"""`bankml ab BEFORE AFTER [MODEL]`"""

import argparse
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from bankml.bench.ab.records import ModelCheck
from bankml.bench.options import check_limit
from bankml.cli.common import add_stopping_arguments, options_named, say, warn
from bankml.cli.compare import EXIT_REGRESSION, add_limit_argument
from bankml.cli.runs import add_store_argument, store_measured
from bankml.reference.foreign.build import ANSWER_SECONDS
from bankml.report.ab import tables
from bankml.report.ab.result import FILES, AbRun, ab
from bankml.report.ab.wording import differing_flags

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a folder of ggml's shared libraries: build/bin")
    parser.add_argument("after", metavar="AFTER", help="the same, with your change")
    model = parser.add_argument(
        "model", metavar="[MODEL]", help="a GGUF file, or any source that bench takes"
    )
    model.required = False  # with nargs="?", it could not follow an option
    parser.add_argument("--threads", type=int, metavar="N", help="default: as llama.cpp chooses")
    parser.add_argument("--quick", action="store_true", help="fewer batch sizes, rounds and tokens")
    parser.add_argument("--types", nargs="+", action="extend", metavar="TYPE", help="default: all")
    parser.add_argument(
        "--batches", nargs="+", type=int, metavar="N", help="sizes for prefill (default: 8 64 512; quick: 32)"
    )
    add_stopping_arguments(parser)
    parser.add_argument(
        "--timeout",
        type=float,
        default=ANSWER_SECONDS,
        metavar="S",
        help="a matmul that takes longer has hung (default: %(default)s)",
    )
    add_limit_argument(parser, "AFTER is wrong, or a total is slower and under RATIO")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--out", type=Path, default=Path("bankml-ab"), metavar="DIR", help="default: %(default)s"
    )
    add_store_argument(parser)
    parser.add_argument("--no-store", action="store_true", help="write the report, and do not store the run")


def run(arguments: argparse.Namespace) -> int:
    folder, limit = arguments.out.expanduser(), arguments.fail_below
    if limit is not None:
        check_limit(limit)
    FILES.check(folder, [arguments.model])
    passed_on = "threads", "quick", "types", "batches", "rounds", "precision", "seconds", "timeout"
    result = ab(arguments.before, arguments.after, arguments.model, **options_named(arguments, *passed_on))
    regressions = None if limit is None else result.regressions(limit)
    unresolved = None if limit is None else result.unresolved(limit)
    print(_as_json(result, regressions, unresolved) if arguments.json else result.verdict, flush=True)
    notes = sys.stderr if arguments.json else sys.stdout
    written = result.export(folder)
    say(f"Wrote {written} to paste, with ab.html, speedups.csv and ab.json beside it.", file=notes)
    if not arguments.no_store:
        store_measured(result.record, arguments.store, folder, notes)
    if unresolved:
        warn(f"Too noisy to rule out {limit:g}x:", unresolved)
    warn("Regression:", regressions or ())
    return EXIT_REGRESSION if regressions else int(bool(result.faults))


def _as_json(result: AbRun, regressions: list[str] | None, unresolved: list[str] | None) -> str:
    record = result.record
    total = tables.judged(record, result.speedup)
    ends = {
        name: total[f"speedup{end}"] for name, end in (("speedup", ""), ("low", "_low"), ("high", "_high"))
    }
    found = {
        "version": JSON_VERSION,
        **{name: None if math.isnan(value) else value for name, value in ends.items()},
        "verdict": total["verdict"],
        "same_bits": result.same_bits,
        "wrong": result.wrong,
        "faults": result.faults,
        "losses": [asdict(loss) for loss in record.losses],
        "invalid_reasons": record.invalid_reasons,
        "regressions": regressions,
        "unresolved": unresolved,
        "differing_flags": dict(zip(record.builds, differing_flags(record), strict=True)),
        "builds": {
            name: {k: v for k, v in asdict(facts).items() if k != "types"}
            for name, facts in record.builds.items()
        },
        "logits": _logits(record.model_check) if record.model_check else None,
        "rows": json.loads(result.table.to_json(orient="records")),
    }
    return json.dumps(found, indent=2)


def _logits(check: ModelCheck) -> dict[str, Any]:
    found: dict[str, Any] = {
        f"{each.path}_kl": fmean(each.kl) if each.kl else None for each in check.divergences
    }
    first = check.first_difference
    return found | {"rounding_kl": fmean(check.own_kl), "first_difference": first and asdict(first)}
