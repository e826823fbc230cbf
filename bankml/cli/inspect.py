"""`bankml inspect FILE [--json]`"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from bankml.cli.common import say
from bankml.gguf import Inspection, inspect

EXIT_CODES = {"play": 0, "refuse": 2, "need_more": 3}
JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a GGUF file, or any one shard of a set")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "Exit status: 0 for play, 2 for refuse, 3 for need_more."


def run(arguments: argparse.Namespace) -> int:
    inspection = inspect(arguments.file)
    if arguments.json:
        print(json.dumps(_record(inspection), indent=2))
    else:
        say(*_lines(inspection))
    return EXIT_CODES[inspection.verdict]


def _record(inspection: Inspection) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "verdict": inspection.verdict,
        "reasons": inspection.reasons,
        "files": [str(path) for path in inspection.paths],
        "gguf_version": inspection.version,
        "name": inspection.name,
        "architecture": inspection.architecture,
        "synthetic": inspection.synthetic,
        "kv_bytes_per_token": inspection.kv_bytes_per_token,
        "tensor_types": inspection.tensor_types,
        "tensors": [
            {"name": tensor.name, "type": tensor.type_name, "type_id": tensor.type_id, "shape": tensor.shape}
            for tensor in inspection.tensors
        ],
    }


def _lines(inspection: Inspection) -> Iterator[str]:
    """The verdict comes last, where a terminal leaves it in view."""
    width = max((len(tensor.name) for tensor in inspection.tensors), default=0)
    for tensor in inspection.tensors:
        yield f"{tensor.name:<{width}}  {tensor.type_name:<8}  {' x '.join(map(str, tensor.shape))}"
    if inspection.tensors:
        yield ""
    yield from (f"file: {path}" for path in inspection.paths)
    if inspection.version:
        yield f"name: {inspection.name or 'not stated'}" + (
            " (synthetic weights)" if inspection.synthetic else ""
        )
        yield f"architecture: {inspection.architecture or 'not stated'}, in GGUF version {inspection.version}"
        counts = ", ".join(f"{count} {name}" for name, count in inspection.tensor_types.items())
        yield f"tensors: {counts or 'none'}"
    if inspection.kv_bytes_per_token is not None:
        yield f"KV cache: {inspection.kv_bytes_per_token:,} bytes per token, as f16"
    yield f"verdict: {inspection.verdict}"
    yield from (f"reason: {reason}" for reason in inspection.reasons)
