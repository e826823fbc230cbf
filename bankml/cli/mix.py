"""`bankml mix SOURCE OUT --size BYTES --text FILE`"""

import argparse
from pathlib import Path

from bankml import outputs
from bankml.cli.common import options_named
from bankml.errors import BankmlError
from bankml.gguf.importance import IMATRIX
from bankml.hub.recipes import TENSOR_TYPES
from bankml.hub.replacing import converted_kind
from bankml.hub.writing import check_place
from bankml.outputs import Output
from bankml.quantising.mixing import CHECK_WINDOWS, TRIAL_WINDOWS
from bankml.report.kinds import PLOT
from bankml.report.mix import mix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="an F16 or BF16 model, or a checkpoint")
    add("out", metavar="OUT", type=Path, help="the GGUF file; its recipe and importance matrix go beside it")
    add(
        "--size",
        metavar="BYTES",
        help="the most that the file may be: 270000000, 270MB, or Q4_K_M for its size",
    )
    add("--tokens-per-s", type=float, metavar="RATE", help="the least decoding speed on this machine")
    add("--text", type=Path, metavar="FILE", help="UTF-8 (default: a built-in text)")
    add("--held-out", type=Path, metavar="FILE", help="for the check (default: the text's last quarter)")
    add("--imatrix", type=Path, metavar="FILE", help="default: collected from the text")
    add("--formats", nargs="+", metavar="TYPE", help="to choose from (default: ggml's, from IQ2_XXS to Q8_0)")
    add("--against", nargs="*", metavar="MIXTURE", help="default: llama.cpp's three nearest in size")
    add("--windows", type=int, default=TRIAL_WINDOWS, help="for each trial (default: %(default)s)")
    add("--check-windows", type=int, default=CHECK_WINDOWS, help="for the check (default: %(default)s)")
    add("--threads", type=int)
    add("--plot", type=Path, metavar="FILE.png", help="draw KL divergence against size and speed")


def run(arguments: argparse.Namespace) -> None:
    out, plot = arguments.out.expanduser(), arguments.plot and arguments.plot.expanduser()
    if plot and plot.suffix.lower() != ".png":
        raise BankmlError("--plot needs a file name that ends in .png")
    check_place(arguments.source, out)
    recipe, imatrix = out.with_name(f"{out.stem}.recipe.txt"), out.with_name(f"{out.stem}.imatrix.gguf")
    written = [Output(out, converted_kind(Path(arguments.source))), Output(recipe, TENSOR_TYPES)]
    # Also a copy of one that was given, or an earlier run's would lie beside this recipe.
    saves_imatrix = not (arguments.imatrix and outputs.same_file(arguments.imatrix.expanduser(), imatrix))
    written += [Output(imatrix, IMATRIX)] * saves_imatrix + [Output(plot, PLOT)] * bool(plot)
    outputs.check(written, [arguments.source, arguments.text, arguments.held_out, arguments.imatrix])
    names = "size tokens_per_s text held_out imatrix formats against windows check_windows threads"
    result = mix(arguments.source, **options_named(arguments, *names.split()))
    print(result)
    result.convert(out)
    result.save_recipe(recipe)
    if saves_imatrix:
        result.imatrix.save(imatrix)
    if plot:
        outputs.write({Output(plot, PLOT): result.plot().png()})
    print(f"wrote {', '.join(str(each.path) for each in written)}")
