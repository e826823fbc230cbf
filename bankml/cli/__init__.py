"""The `bankml` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

`run` returns the exit status, or None for success.
One with actions gives each its own `run` instead, through `common.add_action`.
One that starts another program also has `split_arguments(words)`, which sets that program's options aside.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from bankml.errors import BankmlError
from bankml.version import __version__

COMMANDS = {
    "bench": "measure a model against the memory floor and ggml, and write a report",
    "ab": "say whether one build of ggml is faster than another, and still right",
    "calibrate": "learn how small a change in speed this machine can resolve",
    "runs": "list, show, import and export the stored runs",
    "compare": "say how fast one run is against another, and check for a regression",
    "sweep": "measure a grid of models, kernels, threads and depths, here or on a Dask cluster",
    "chat": "talk to a model, and swap its kernels between turns",
    "serve": "answer OpenAI and Ollama clients",
    "pull": "import a model from Hugging Face, a URL or an Ollama store",
    "models": "list, verify and remove the imported models",
    "gate": "check every op and the whole model against llama.cpp",
    "gpu": "list the GPUs, and say whether each passes conformance",
    "persona": "make, verify, search, publish and mint a persona, and write its training script",
    "quality": "compare models or kernels by perplexity and KL divergence on a text",
    "lab": "copy the notebooks to a folder, keeping your edits, and open JupyterLab there",
    "export": "write a notebook as one HTML page",
    "inspect": "say whether a GGUF file can be used, and why not",
    "convert": "write a checkpoint or GGUF file in another format",
    "mix": "find the best formats for a size or a speed, and write that model",
}
EXIT_ERROR, EXIT_INTERRUPTED = 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="bankml", description="Low-bit LLM inference on CPUs, measured.")
    parser.add_argument("--version", action="version", version=f"bankml {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported: `inspect` should not wait for Numba and matplotlib.
        if words[:1] == [name]:
            command = import_module(f"bankml.cli.{name}")
            subparser.set_defaults(run=getattr(command, "run", None))
            command.add_arguments(subparser)
            if hasattr(command, "split_arguments"):
                words[1:], passed_on = command.split_arguments(words[1:])
                subparser.set_defaults(passed_on=passed_on)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments) or 0)
    except BankmlError as error:
        print(f"bankml: {error}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return EXIT_ERROR
