"""`bankml convert SOURCE OUT --format Q4_0`"""

import argparse
import sys
from pathlib import Path

from bankml.gguf import inspect, open_model
from bankml.gguf.importance import imatrix_of
from bankml.gguf.mixtures import bits_per_weight
from bankml.hub.sources import DEFAULT_FORMAT, locate_source
from bankml.hub.verify import quantisation_errors
from bankml.hub.writing import check_place, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a GGUF file, or a Llama, Qwen or LFM2 checkpoint's folder or id"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the GGUF file to write")
    parser.add_argument(
        "--format",
        default=DEFAULT_FORMAT,
        help="a tensor type for every matrix, or a mixture of llama-quantize's, such as Q4_K_M or Q2_K_MIX "
        "(default: %(default)s)",
    )
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix")
    parser.add_argument(
        "--recipe",
        type=Path,
        metavar="FILE",
        help="other types for some matrices: REGEX=TYPE lines, as llama-quantize takes, or a .json file",
    )
    parser.add_argument("--errors", action="store_true", help="list every tensor's quantisation error")


def run(arguments: argparse.Namespace) -> None:
    progress, imatrix = sys.stderr.isatty(), imatrix_of(arguments.imatrix)
    check_place(arguments.source, arguments.out.expanduser(), arguments.imatrix, arguments.recipe)
    options = {"imatrix": imatrix, "recipe": arguments.recipe, "progress": progress}
    for note in convert(arguments.source, arguments.out, arguments.format, **options):
        print(f"note: {note}", file=sys.stderr)
    errors = quantisation_errors(locate_source(arguments.source, False)[0], arguments.out, progress, imatrix)
    for error in errors if arguments.errors else ():
        print(
            f"{error.tensor!r:40} {error.format:5} {error.relative_rms:8.3%} RMS, at most {error.largest:.3g}"
        )
    counts = ", ".join(f"{count} {name}" for name, count in inspect(arguments.out).tensor_types.items())
    size, bits = arguments.out.stat().st_size / 1e6, bits_per_weight(open_model(arguments.out))
    print(f"wrote {arguments.out}: {size:,.1f} MB, {bits:.2f} bits a weight; tensors: {counts}")
    if worst := max(errors, key=lambda error: error.relative_rms, default=None):
        print(
            f"checked {len(errors)} tensors against the source; the largest error is "
            f"{worst.relative_rms:.2%} RMS, in {worst.tensor!r}"
        )
