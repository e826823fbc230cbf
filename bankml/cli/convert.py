"""`bankml convert SOURCE OUT --format Q4_0`"""

import argparse
import sys
from pathlib import Path

from bankml.gguf import inspect
from bankml.gguf.formats import FILE_TYPES
from bankml.gguf.sources import DEFAULT_FORMAT, convert_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a GGUF file, or a Llama or Qwen checkpoint's folder or id"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the GGUF file to write")
    parser.add_argument(
        "--format", default=DEFAULT_FORMAT, help=f"{', '.join(FILE_TYPES)} (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    for note in convert_source(arguments.source, arguments.out, arguments.format, sys.stderr.isatty()):
        print(f"note: {note}", file=sys.stderr)
    counts = ", ".join(f"{count} {name}" for name, count in inspect(arguments.out).tensor_types.items())
    print(f"wrote {arguments.out}: {arguments.out.stat().st_size / 1e6:,.1f} MB; tensors: {counts}")
    return 0
