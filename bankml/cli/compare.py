"""`bankml compare A B [--fail-below RATIO]`"""

import argparse
import os

from bankml.cli.common import warn
from bankml.cli.runs import add_store_argument
from bankml.history.comparison import compare
from bankml.history.views import comparison_json
from bankml.report.frames import to_csv
from bankml.report.markdown import to_markdown
from bankml.report.plain import to_text

EXIT_REGRESSION = 3  # 1 is an error, and 2 a mistake in the arguments


def add_limit_argument(parser: argparse.ArgumentParser, failure: str) -> None:
    meaning = f"exit with {EXIT_REGRESSION} if {failure}"
    parser.add_argument("--fail-below", type=float, metavar="RATIO", help=meaning)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    side = "a run's id, a run.json or its folder, or llama-bench's JSON; join repeated runs with commas"
    parser.add_argument("a", metavar="A", help=f"before: {side}")
    parser.add_argument("b", metavar="B", help="after: likewise")
    add_limit_argument(parser, "B is wrong, or under RATIO times as fast as A, such as 0.95")
    parser.add_argument(
        "--relative", action="store_true", help="divide each time by ggml's or llama.cpp's in the same round"
    )
    parser.add_argument("--format", choices=("text", "markdown", "csv", "json"), default="text")
    add_store_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    a, b, limit = _references(arguments.a), _references(arguments.b), arguments.fail_below
    result = compare(a, b, relative=arguments.relative, store=arguments.store)
    failures = [] if limit is None else result.regressions(limit)
    if arguments.format == "csv":
        print(to_csv(result.table).decode(), end="")
        warn("Warning.", result.warnings)
    elif arguments.format == "json":
        print(
            comparison_json(result.table, result._about, result.warnings, None if limit is None else failures)
        )
    elif arguments.format == "markdown":
        print(to_markdown(result._page(limit)), end="")
    else:
        print(to_text(result._page(limit).blocks))
    if failures:
        warn("Regression, on invalid figures:" if result._in_doubt else "Regression:", failures)
        return EXIT_REGRESSION
    if limit is not None:
        warn(f"Passed, but too noisy to rule out a ratio under {limit:g}:", result._undecided(limit))
    return 0


def _references(text: str) -> list[str]:
    return [text] if os.path.exists(text) else [part for part in text.split(",") if part]  # noqa: PTH110
