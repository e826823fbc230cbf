"""`bankml convert SOURCE OUT --format Q4_0`"""

import argparse
import os
import sys
from pathlib import Path

from bankml import outputs
from bankml.gguf import inspect
from bankml.hub.imported import find_imported
from bankml.hub.replacing import converted_kind
from bankml.hub.sources import DEFAULT_FORMAT, convert_source, locate_source
from bankml.hub.verify import quantisation_errors
from bankml.outputs import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a GGUF file, or a Llama, Qwen or LFM2 checkpoint's folder or id"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the GGUF file to write")
    parser.add_argument(
        "--format", default=DEFAULT_FORMAT, help="the tensor type of every matrix (default: %(default)s)"
    )
    parser.add_argument("--errors", action="store_true", help="list every tensor's quantisation error")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments.source, arguments.out)
    progress = sys.stderr.isatty()
    for note in convert_source(arguments.source, arguments.out, arguments.format, progress):
        print(f"note: {note}", file=sys.stderr)
    errors = quantisation_errors(locate_source(arguments.source, False)[0], arguments.out, progress)
    for error in errors if arguments.errors else ():
        print(
            f"{error.tensor!r:40} {error.format:5} {error.relative_rms:8.3%} RMS, at most {error.largest:.3g}"
        )
    counts = ", ".join(f"{count} {name}" for name, count in inspect(arguments.out).tensor_types.items())
    print(f"wrote {arguments.out}: {arguments.out.stat().st_size / 1e6:,.1f} MB; tensors: {counts}")
    if worst := max(errors, key=lambda error: error.relative_rms, default=None):
        print(
            f"checked {len(errors)} tensors against the source; the largest error is "
            f"{worst.relative_rms:.2%} RMS, in {worst.tensor!r}"
        )
    return 0


def _check(source: str, out: Path) -> None:
    """Before anything is downloaded, so it looks only at what is here."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.path.lexists(path) and (imported := find_imported(source)):
        path = imported.path
    outputs.check([Output(out, converted_kind(path))], inspect(path).paths)
