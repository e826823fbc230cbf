"""`bankml bench --jsonl`"""

import argparse
import json
from pathlib import Path

from bankml import outputs
from bankml.bench import device
from bankml.bench.options import options_of
from bankml.cli.kernel_choices import request_of
from bankml.conformance.kernel_files import names_a_file
from bankml.engine import Engine, load
from bankml.errors import BankmlError
from bankml.model.choice import Request
from bankml.outputs import Output

EXIT_WRONG_IDS = 4  # as the gate's miss
_WARM_UPS, _SAMPLES = 1, 5
_OWN = "warm_ups", "samples", "frozen", "freeze"
_FOR_RACES = "only", "depth", "rounds", "peer", "ggml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a record for each request, in place of the report").add_argument
    add("--jsonl", nargs="?", const="", metavar="FILE", help="default: requests.jsonl in the --out folder")
    add("--warm-ups", type=int, metavar="N", help=f"default: {_WARM_UPS}")
    add("--samples", type=int, metavar="N", help=f"default: {_SAMPLES}")
    add("--frozen", type=Path, metavar="FILE", help="check the generated ids against this record")
    add("--freeze", type=Path, metavar="FILE", help="write such a record")


def refuse_misplaced(arguments: argparse.Namespace) -> None:
    names, verb = (_OWN, "needs") if arguments.jsonl is None else (_FOR_RACES, "does not go with")
    for name in names:
        if getattr(arguments, name) not in (None, []):
            raise BankmlError(f"--{name.replace('_', '-')} {verb} --jsonl")


def written(arguments: argparse.Namespace) -> list[Output]:
    """The records, and then any frozen one."""
    path = Path(arguments.jsonl or arguments.out / "requests.jsonl").expanduser()
    if path.suffix.lower() == ".gguf" or path.is_dir():
        raise BankmlError(f"--jsonl takes the name of a file to write, and {path} is a model or a folder")
    frozen = [Output(arguments.freeze.expanduser(), device.FROZEN)] if arguments.freeze else []
    return [Output(path, device.REQUESTS), *frozen]


def run(arguments: argparse.Namespace, planned: Request, words: list[str]) -> int:
    """`planned` are the kernels that a plan needs, and `words` the rest of --kernels."""
    output = written(arguments)[0]
    options = options_of(None, arguments.quick, arguments.prompt, arguments.decode)
    frozen = arguments.frozen and device.read_frozen(arguments.frozen.expanduser())
    records = device.requests(
        _engine(arguments, planned, words),
        options.prompt or options.effort.prompt,
        options.decode or options.effort.decode[0],
        _WARM_UPS if arguments.warm_ups is None else arguments.warm_ups,
        _SAMPLES if arguments.samples is None else arguments.samples,
        frozen,
    )
    done = []
    try:
        for record in records:
            done.append(record)
            print(json.dumps(record), flush=True)
    finally:
        if done:  # an interrupt keeps the requests that had ended
            outputs.write({output: "".join(f"{json.dumps(record)}\n" for record in done).encode()})
    if arguments.freeze:
        device.write_frozen(arguments.freeze.expanduser(), done[0])
    return EXIT_WRONG_IDS if any(record["matches_frozen"] is False for record in done) else 0


def _engine(arguments: argparse.Namespace, planned: Request, words: list[str]) -> Engine:
    threads, *more_threads = arguments.threads or [None]
    if more_threads or sum(not names_a_file(word) for word in words) > 1:
        raise BankmlError("--jsonl takes one thread count and one choice of kernels, beside any of your own")
    return load(
        arguments.source, [*request_of(words), planned], threads, plan=arguments.plan, kv=arguments.kv
    )
