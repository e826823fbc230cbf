"""What several commands need, and is quick to import."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from bankml.report.document import printable

SOURCE_HELP = (
    "a GGUF file, a Hugging Face folder or repository with an optional :FORMAT, or a synthetic model"
)

Action = Callable[[argparse.Namespace], int | None]


def add_action(actions: Any, name: str, run: Action, summary: str) -> argparse.ArgumentParser:
    """`actions` is what `add_subparsers` gave."""
    parser: argparse.ArgumentParser = actions.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def add_stopping_arguments(parser: argparse.ArgumentParser, usual_seconds: str = "") -> None:
    """When a race ends."""
    add = parser.add_argument
    add("--rounds", type=int, metavar="N", help="in every race (default: as time allows)")
    add("--precision", metavar="P", help="stop a race once its ratios are known this closely (default: 1%%)")
    add("--seconds", type=float, metavar="S", help=f"a race's time limit {usual_seconds}")


def options_named(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """For a function whose keywords have the names of the command's options."""
    return {name: getattr(arguments, name) for name in names}


def say(*lines: str, file: TextIO | None = None, flush: bool = False) -> None:
    """For lines that hold names from a file or a user, which must not steer the terminal."""
    print(*map(printable, lines), sep="\n", file=file, flush=flush)


def warn(title: str, lines: Iterable[str]) -> None:
    sys.stdout.flush()  # so that they come after the result
    for line in lines:
        say(f"{title} {line}", file=sys.stderr)
