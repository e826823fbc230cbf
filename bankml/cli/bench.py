import argparse
from pathlib import Path

from bankml.report.document import printable
from bankml.report.run import benchmark, check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a GGUF file, a Hugging Face folder or repository with an optional :FORMAT, "
        "or a synthetic model such as synthetic:bonsai-8b:Q1_0",
    )
    parser.add_argument(
        "--threads",
        type=int,
        nargs="+",
        metavar="N",
        help="thread counts (default: a few, from 1 to all cores)",
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and so wider intervals")
    parser.add_argument(
        "--out", type=Path, default=Path("bankml-report"), metavar="DIR", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.out.expanduser()
    check_writable(folder)
    result = benchmark(arguments.source, arguments.threads, arguments.quick)
    page = printable(str(result.export(folder)))
    print(result.verdict, f"Wrote {page}, with report.md, run.json and CSV tables beside it.", sep="\n")
    return 0
