import argparse
import os
import sys
from pathlib import Path

from bankml.cli.common import SOURCE_HELP, say
from bankml.cli.kernel_choices import add_kernels_argument, request_of
from bankml.gate.records import to_json
from bankml.gate.result import FILES
from bankml.gate.runner import CHECKS, run_gate

EXIT_MISS, EXIT_NOT_RUN = 4, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="SOURCE", help=f"{SOURCE_HELP} (default: SmolLM2-135M at Q8_0)"
    )
    parser.add_argument("--json", action="store_true", help="print the whole record as JSON")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write gate.html, gate.md and gate.json")
    parser.add_argument("--threads", type=int, metavar="N", help="for both sides (default: all cores)")
    rows = ", ".join(name.replace(" ", "-") for name in CHECKS)
    parser.add_argument("--only", nargs="+", action="extend", metavar="ROW", help=f"some of: {rows}")
    add_kernels_argument(parser, "in place of the exact ones: ")
    parser.add_argument("--strict", action="store_true", help="also fail if a row could not run")


def run(arguments: argparse.Namespace) -> int:
    # Nothing here is timed, and on a busy machine ggml's spinning threads would stretch minutes to hours.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if arguments.out:
        FILES.check(arguments.out.expanduser(), [arguments.source])
    result = run_gate(arguments.source, arguments.threads, arguments.only, request_of(arguments.kernels))
    print(to_json(result.record).decode().rstrip() if arguments.json else result)
    if arguments.out:
        say(f"Wrote {result.export(arguments.out)}, with gate.md and gate.json beside it.", file=sys.stderr)
    statuses = {row.status for row in result.record.rows}
    if "FAILED" in statuses:
        return EXIT_MISS
    return 0 if result.passed or ("passed" in statuses and not arguments.strict) else EXIT_NOT_RUN
