"""`bankml sweep MODEL... [--kernels ...] [--threads ...] [--depths ...] [--scheduler ADDRESS]`"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path

from bankml import outputs
from bankml.cli.common import say
from bankml.cli.runs import add_store_argument
from bankml.conformance.result import DIGEST_LENGTH
from bankml.errors import BankmlError
from bankml.history.sweep import Sweep, run_sweep, stored_runs
from bankml.history.sweep_table import sweep_blocks, sweep_table
from bankml.history.worklist import grid
from bankml.outputs import Output, text_kind
from bankml.report.document import printable
from bankml.report.frames import to_csv
from bankml.report.plain import to_text
from bankml.store import Store

_TABLE = text_kind("sweep's table", r"host,model,.*,over_llama_cpp,.*,run\n", 1 << 16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="SOURCE", help="models, as `bankml bench` takes them")
    add(
        "--kernels",
        nargs="+",
        default=["fast"],
        metavar="NAME",
        help="sets, rungs or FILE.py:NAME (default: fast)",
    )
    add("--threads", nargs="+", type=int, metavar="N", help="default: each host's cores")
    add("--depths", nargs="+", type=int, metavar="N", help="decode at these depths (default: end to end)")
    add("--quick", action="store_true", help="fewer rounds, and so wider intervals")
    add(
        "--name", default="sweep", help="cells stored under this name are not measured again (default: sweep)"
    )
    add("--redo-invalid", action="store_true", help="measure again the cells whose runs are invalid")
    add(
        "--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://HOST:8786 (default: run here)"
    )
    add("--every-host", action="store_true", help="measure each cell on every host, and not just on one")
    add("--wait", type=float, default=60, metavar="SECONDS", help="for a scheduler or a worker (default: 60)")
    add("--out", type=Path, metavar="FILE", help="write the table as CSV too")
    add_store_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.wait < math.inf:
        raise BankmlError(f"--wait is a number of seconds, not {arguments.wait}")
    cells = grid(arguments.models, arguments.kernels, arguments.threads, arguments.depths, arguments.quick)
    sweep = Sweep(printable(arguments.name), cells, Store(arguments.store), arguments.every_host)
    written = [Output(arguments.out.expanduser(), _TABLE)] if arguments.out else []
    outputs.check(written, [sweep.store.name, *arguments.models])
    tell = partial(say, file=sys.stderr, flush=True)
    failures = run_sweep(sweep, arguments.redo_invalid, arguments.scheduler, arguments.wait, tell)
    table, gaps = sweep_table(stored_runs(sweep))
    if not table.empty:
        print(to_text(sweep_blocks(table, gaps)))
        for choice, name, sha256 in cells[0].own_kernels:
            say(f"{name} (code {sha256[:DIGEST_LENGTH]}) is {choice}.")
        outputs.write(dict.fromkeys(written, to_csv(table)))
    if failures:
        raise BankmlError(f"{failures} of the cells failed; run the same command to try those again")
