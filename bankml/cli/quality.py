import argparse
from pathlib import Path

from bankml import outputs
from bankml.cli.common import options_named
from bankml.cli.kernel_choices import add_kernels_argument, add_kv_argument, request_of
from bankml.errors import BankmlError
from bankml.outputs import Output
from bankml.report.kinds import PLOT
from bankml.report.quality import quality
from bankml.scoring.measure import DECODE, DEFAULT_WINDOW, PATHS
from bankml.scoring.sides import split_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="a model; llama.cpp:MODEL or exact:MODEL says what runs it")
    candidates = parser.add_argument(
        "candidates",
        nargs="+",
        default=[],
        metavar="candidate",
        help="models to compare with it (default: itself, on --kernels or --kv)",
    )
    candidates.required = False  # with nargs="*", none could follow an option
    add_kernels_argument(parser, "for the candidates: ")
    add_kv_argument(parser, "the candidates'")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 (default: a built-in sample)")
    parser.add_argument("--window", type=int, default=DEFAULT_WINDOW, help="in tokens (default: %(default)s)")
    parser.add_argument("--windows", type=int, help="the most to use, spread over the text (default: all)")
    parser.add_argument("--path", type=str.lower, choices=PATHS, help="default: both")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw speed against quality")


def run(arguments: argparse.Namespace) -> None:
    paths = [arguments.path] if arguments.path else PATHS
    plot = arguments.plot and arguments.plot.expanduser()
    if not (arguments.candidates or arguments.kernels or arguments.kv):
        raise BankmlError("give a model to compare with the reference, or --kernels, or --kv")
    if plot:
        if plot.suffix.lower() != ".png" or DECODE not in paths:
            raise BankmlError("--plot needs the decode path, and a file name that ends in .png")
        outputs.check([Output(plot, PLOT)], [arguments.text, arguments.reference, *arguments.candidates])
    result = quality(
        arguments.reference,
        arguments.candidates or [split_runner(arguments.reference)[1]],
        arguments.text,
        paths=paths,
        kernels=request_of(arguments.kernels),
        **options_named(arguments, "window", "windows", "threads", "kv"),
    )
    print(result)
    if plot:
        outputs.write({Output(plot, PLOT): result.plot().png()})
