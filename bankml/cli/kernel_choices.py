"""What follows `--kernels` in the commands that run one engine."""

import argparse
import os
from collections.abc import Sequence

from bankml.conformance.kernel_files import names_a_file
from bankml.model.choice import Request
from bankml_kernels.ops.quantised_cache import KV_TYPES

HELP = "a set, TARGET=KERNEL such as q4_0=reference, or a kernel of yours as FILE.py:NAME"


def add_kernels_argument(parser: argparse.ArgumentParser, purpose: str = "") -> None:
    parser.add_argument(
        "--kernels", nargs="+", action="extend", default=[], metavar="CHOICE", help=f"{purpose}{HELP}"
    )


def add_kv_argument(parser: argparse.ArgumentParser, whose: str = "the") -> None:
    parser.add_argument("--kv", type=str.upper, choices=KV_TYPES, help=f"{whose} KV cache (default: F16)")


def request_of(words: Sequence[str]) -> list[Request]:
    """Later words win, but a set never hides a file's kernel, which would then run nowhere."""
    pairs = [split_target(word) for word in words]
    if any(names_a_file(choice) for _, choice in pairs):
        pairs.sort(key=lambda pair: bool(pair[0]) or names_a_file(pair[1]))
    return [
        choice if names_a_file(choice) and not target else {target or "*": choice} for target, choice in pairs
    ]


def split_target(word: str) -> tuple[str, str]:
    """The target may be empty. A path may hold an equals sign of its own."""
    target, equals, choice = word.partition("=")
    is_path = "/" in target or os.path.isfile(word.rpartition(":")[0])  # noqa: PTH113 (never raises)
    return (target, choice) if equals and not is_path else ("", word)
