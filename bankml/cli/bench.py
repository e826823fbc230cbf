import argparse
import sys
from pathlib import Path

from bankml import outputs
from bankml.bench.options import SECTIONS
from bankml.bench.records import to_json
from bankml.bench.tuning import tune
from bankml.bench.validity import wrong_contenders
from bankml.cli import requests
from bankml.cli.common import SOURCE_HELP, add_stopping_arguments, options_named, say
from bankml.cli.kernel_choices import add_kv_argument
from bankml.cli.planned import stand_ins
from bankml.cli.runs import add_store_argument, store_measured
from bankml.engine import load
from bankml.matmul.tuned import tuning_output, tuning_path
from bankml.report.document import printable
from bankml.report.provenance import users_code
from bankml.report.run import FILES, PLAN_FILE, benchmark, export_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"{SOURCE_HELP} such as synthetic:bonsai-8b:Q1_0")
    parser.add_argument(
        "--threads",
        type=int,
        nargs="+",
        metavar="N",
        help="thread counts (default: a few, from 1 to all cores)",
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds and tokens, so wider intervals")
    parser.add_argument("--only", nargs="+", metavar="SECTION", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument(
        "--kernels",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="sets, rungs or FILE.py:NAME to race (default: fast, and exact if any)",
    )
    add_kv_argument(parser, "every contender's")
    parser.add_argument("--prompt", type=int, metavar="N", help="tokens in the prompt (default: 512)")
    parser.add_argument(
        "--decode", type=int, metavar="N", help="tokens decoded after it (default: 128, or fewer if large)"
    )
    parser.add_argument(
        "--depth",
        type=int,
        nargs="+",
        metavar="N",
        help="where the sweep ends (default: 4096) and the token's budget is taken (default: after the "
        "prompt); several depths are used as they are",
    )
    add_stopping_arguments(parser, "(default: 4 to 20; 60 with --precision)")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="PATH",
        help="a llama-bench to race too; repeatable. With a name and arguments: 'ik=./llama-bench -rtr 1'",
    )
    parser.add_argument(
        "--ggml",
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="a build of ggml, such as mine=llama.cpp/build/bin, to race in the matmuls too; repeatable",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("bankml-report"), metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="first find and save this machine's best kernels and thread counts",
    )
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="run the kernels and threads of a plan.json"
    )
    requests.add_arguments(parser)
    add_store_argument(parser)
    parser.add_argument("--no-store", action="store_true", help="write the report, and do not store the run")


def run(arguments: argparse.Namespace) -> int:
    requests.refuse_misplaced(arguments)
    folder = arguments.out.expanduser()
    # A report's own plan, run again just as it is, stays where it is.
    rerun = arguments.plan and not (arguments.threads or arguments.kernels)
    kept = [PLAN_FILE] if rerun and outputs.same_file(arguments.plan.expanduser(), folder / PLAN_FILE) else []
    written = FILES.outputs(folder, kept).values() if arguments.jsonl is None else requests.written(arguments)
    outputs.check(
        [*written, *[tuning_output()] * arguments.tune], [arguments.source, arguments.plan, arguments.frozen]
    )
    own, others = stand_ins(arguments.source, arguments.plan, arguments.kernels or [])
    if arguments.tune:
        print(*tune(arguments.source, arguments.quick), printable(f"Saved in {tuning_path()}."), sep="\n")
    if arguments.jsonl is not None:
        return requests.run(arguments, own, others)
    passed_on = "only", "prompt", "decode", "depth", "rounds", "precision", "seconds", "ggml", "kv"
    result = benchmark(
        load(arguments.source, own, plan=arguments.plan) if arguments.plan else arguments.source,
        arguments.threads,
        arguments.quick,
        others or None,
        peers=arguments.peer,
        **options_named(arguments, *passed_on),
    )
    page = export_run(result, folder, to_json(result.record), kept)
    print(result.verdict)
    if code := users_code(result.record):
        say(f"Your kernels: {', '.join(code)}.")
    say(f"Wrote {page}, with report.md, run.json and CSV tables beside it.")
    if not arguments.no_store:
        store_measured(result.record, arguments.store, folder, sys.stdout)
    return 1 if wrong_contenders(result.record) else 0
